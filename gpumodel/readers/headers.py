"""Which known column a table's header names, and which it merely resembles."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence

from gpumodel.errors import shown
from gpumodel.inputs.other_names import factors_of, main_words, meant_by, synonym, words_of

_VAGUE = {"total", "type", "name"}
# Bookkeeping, and gpumodel's own results: near some setting's name, but no slip of the hand.
_ORDINARY = re.compile(
    r"id|names?|notes?|codes?|link|source|url|grade|assumed|errors?|warnings?|fits|mfu|bottleneck|time|date|loss"
    r"|(steptime|compute|memory|overhead|exposedcomm|bubble|comm)s|commbytesgpu|(allocated|device)gib"
    r"|((tokens|samples)sgpu|(prefill|decode)tokenss)(low|high)?|activeparams|measured(memory(gib|kind)|oom)"
    r"|measured((tokens|samples)sgpu|(prefill|decode)tokenss|steptimes)"
)

_OTHER_UNITS = {  # by the end of a setting's name: how its header would show the wrong unit, and what to do
    "_gb_s": (r"Gb/s", "gigabytes a second. If it holds gigabits, divide by 8"),
    "_gbps_per_node": (r"GBps", "gigabits a second. If it holds gigabytes, multiply by 8"),
}


def _key(header: str) -> str:
    """What 'GPUs per node', 'GPUs/node' and 'gpusPerNode' have in common."""
    return "".join(words_of(header)).replace("per", "")


class Headers:
    """The known columns, by any spelling of their names and aliases."""

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str]) -> None:
        self.names = list(names)
        spellings = {alias: name for alias, name in aliases.items() if name in self.names}
        self._by_key = {_key(text): name for text, name in (spellings | {name: name for name in self.names}).items()}

    def name(self, header: object) -> str | None:
        return self._by_key.get(_key(header)) if isinstance(header, str) else None

    def count(self, row: Sequence[object]) -> int:
        """How many known columns a row would name, if it were the header."""
        return len({self.name(cell) for cell in row} - {None})

    def places(self, row: Sequence[str]) -> dict[int, str]:
        """The known column at each place of a header row. Another tool's name counts where ours is absent."""
        synonyms = {at: name for at, header in enumerate(row) if (name := synonym(header)) in self.names and name}
        own = {at: name for at, header in enumerate(row) if (name := self.name(header))}
        taken = {at: name for at, name in synonyms.items() if name not in own.values()}
        return dict(sorted((own | taken).items()))

    def doubts(self, row: Sequence[str], places: Mapping[int, str]) -> dict[int, str]:
        """A sentence for each header that is probably not read as its writer meant."""
        absent = [name for name in self.names if name not in map(self.name, row)]
        found = {}
        for at, header in enumerate(row):
            name = places.get(at)
            if name is None and (advice := self._advice(header, absent)):
                found[at] = f"Column {shown(header)} is not used. {advice}"
            elif name == "max_seq_len" and "seq_len" in absent:
                found[at] = f"Column {shown(header)} is read as the model's limit. If you train at it, name it seq_len."
            for end, (pattern, advice) in _OTHER_UNITS.items():
                if name and name.endswith(end) and re.search(pattern, header):
                    found[at] = f"Column {shown(header)} is read as {advice}."
        return found

    def _advice(self, header: str, absent: list[str]) -> str | None:
        """What to do about an unknown header, if it may hold a setting that the table lacks."""
        key = _key(header)
        if not key or _ORDINARY.fullmatch(key):
            return None
        if factors := [name for name in factors_of(header) if name in self.names]:
            return f"Give {' and '.join(factors)} instead." if set(factors) & set(absent) else None
        if others := [name for name in meant_by(header) if name in self.names]:
            meant = [name for name in others[:1] if name in absent]
        else:
            meant = self._mistyped(key) + _sharing_words(
                [word for word in main_words(header) if word not in _VAGUE], absent
            )
        return f"If it means {' or '.join(list(dict.fromkeys(meant))[:2])}, rename it." if meant else None

    def _mistyped(self, key: str) -> list[str]:
        swapped = [known for known in self._by_key if sorted(known) == sorted(key)]
        return [self._by_key[known] for known in swapped + difflib.get_close_matches(key, self._by_key, 1, 0.8)]


def _sharing_words(words: list[str], names: list[str]) -> list[str]:
    """The names that a header is part of ('accum'), or that it ends with or spells out ('grad_checkpointing')."""
    if len("".join(words)) < 2:
        return []
    found = []
    for name in names:
        own = set(main_words(name))
        if set(words) <= own or own == {words[-1]} or (len(own) > 1 and own <= set(words)):
            found.append(name)
    return found
