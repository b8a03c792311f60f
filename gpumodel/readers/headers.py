"""Which known column a table's header names, and which it merely resembles."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from gpumodel.errors import shown

_SHORT = {"sequence": "seq", "length": "len", "gradient": "grad", "accumulation": "accum", "parameters": "params"}
_SHORT |= dict.fromkeys(("sec", "second", "seconds"), "s")
_FILLER = {"n", "num", "number", "of", "size", "count", "steps", "per", "total", "type", "name"}
# Bookkeeping, and gpumodel's own results: near some setting's name, but no slip of the hand.
_ORDINARY = re.compile(
    r"id|names?|notes?|codes?|link|source|url|grade|assumed|errors?|warnings?|fits|mfu|bottleneck|time|date"
    r"|(steptime|compute|memory|overhead|exposedcomm|bubble|comm)s|commbytesgpu|(allocated|device)gib|tokensgpu"
    r"|((tokens|samples)sgpu|(prefill|decode)tokenss)(low|high)?|activeparams|measured(memory(gib|kind)|oom)"
    r"|measured((tokens|samples)sgpu|(prefill|decode)tokenss|steptimes)"
)


def _words(header: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", header[:200]))
    return [_SHORT.get(word, word) for word in re.findall(r"[^\W_]+", spaced.casefold())]


def _key(header: str) -> str:
    """What 'GPUs per node', 'GPUs/node' and 'gpusPerNode' have in common."""
    return "".join(_words(header)).replace("per", "")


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

    def warnings(self, headers: Sequence[str]) -> list[str]:
        """A sentence for each header that is probably not read as its writer meant."""
        present = {self.name(header) for header in headers}
        absent = [name for name in self.names if name not in present]
        found = []
        for header in headers:
            name = self.name(header)
            if name is None and (meant := self._resembles(header, absent)):
                found.append(f"Column {shown(header)} is not used. If it means {meant}, rename it.")
            elif name and name.endswith("_gb_s") and "Gb/s" in header:
                found.append(
                    f"Column {shown(header)} is read as gigabytes a second. If it holds gigabits, divide by 8."
                )
        return found

    def _resembles(self, header: str, absent: list[str]) -> str | None:
        key = _key(header)
        if not key or _ORDINARY.fullmatch(key):
            return None
        # Part of a name ('batch size', 'num_gpus'), or a name with a remark ('seq_len (tokens)').
        words = set(_words(re.split(r"[(\[]", header)[0])) - _FILLER
        partial = [name for name in absent if len("".join(words)) > 1 and words <= set(_words(name))]
        swapped = [known for known in self._by_key if sorted(known) == sorted(key)]
        mistyped = [self._by_key[known] for known in swapped + difflib.get_close_matches(key, self._by_key, 1, 0.8)]
        return " or ".join(list(dict.fromkeys(mistyped + partial))[:2]) or None
