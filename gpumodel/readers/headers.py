"""Which known column a table's header names, and which it merely resembles."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from gpumodel.core.errors import shown

_SHORT = {"sequence": "seq", "length": "len", "gradient": "grad", "accumulation": "accum", "parameters": "params"}
_SHORT |= dict.fromkeys(("sec", "second", "seconds"), "s")
_FILLER = {"n", "num", "number", "of", "size", "count", "steps", "per"}
_VAGUE = {"total", "type", "name"}
# Bookkeeping, and gpumodel's own results: near some setting's name, but no slip of the hand.
_ORDINARY = re.compile(
    r"id|names?|notes?|codes?|link|source|url|grade|assumed|errors?|warnings?|fits|mfu|bottleneck|time|date|loss"
    r"|(steptime|compute|memory|overhead|exposedcomm|bubble|comm)s|commbytesgpu|(allocated|device)gib"
    r"|((tokens|samples)sgpu|(prefill|decode)tokenss)(low|high)?|activeparams|measured(memory(gib|kind)|oom)"
    r"|measured((tokens|samples)sgpu|(prefill|decode)tokenss|steptimes)"
)


# What other tools call a setting, as patterns for a header's words without fillers. The first known name applies.
_OTHER_NAMES = {
    r"(gpu|card)(type|name|model)|card|accelerator": ("gpu", "name"),
    r"(nccl|allreduce)?bus(bw|bandwidth)(gbs)?": ("bus_gb_s",),
    r"(network|net|nic|ethernet|infiniband|ib|internode)(speed|bandwidth|bw)?(gbits|gbps)?": ("inter_gbps_per_node",),
    r"interconnect": ("intra_link",),
    r"nproc(node)?|(cards|devices)node": ("gpus_per_node",),
    r"node|nnodes|machines|servers|hosts": ("nodes",),
    r"(device|gpu|local|mini)?(train)?batch(gpu|device)?|m?bsz?": ("micro_batch", "batch"),
    r"(max)?(context|ctx)(len|window)?|block|(model)?maxlen|cutofflen": ("seq_len", "prompt_tokens"),
    r"(torch|compute)?dtype|amp|bf16|fp16": ("precision", "weight_format"),
    r"quant(i[sz]ation)?": ("weight_format", "finetune"),
    r"(deepspeed|ds)?zero(stage)?|fsdp|ddp|sharding|parallelism": ("strategy",),
    r"tensor(model)?parallel(ism)?(degree)?": ("tp",),
    r"pipeline(model)?parallel(ism)?(degree)?": ("pp",),
    r"lorar": ("lora_rank",),
    r"(use)?(q?lora|peft)": ("finetune",),
    r"(use)?(flash)?attn(implementation)?": ("attention",),
    r"(activation)?recompute": ("checkpointing",),
    r"(torch)?compiled?": ("kernels",),
    r"optim": ("optimizer",),
    r"(gpu)?(vram|memory)(gi?b)?": ("memory_gib",),
}
# Totals, which cannot be renamed to any one setting.
_PRODUCTS = {
    r"(total)?(n?gpus?|cards|devices|ranks|processes)(total)?|world": ("gpus_per_node", "nodes"),
    r"tokens(gpu|device|(micro)?batch)": ("micro_batch", "seq_len"),
    r"(global|effective|total)(train)?batch(tokens)?|trainbatch": ("micro_batch", "grad_accum"),
}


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
            if name is None and (advice := self._advice(header, absent)):
                found.append(f"Column {shown(header)} is not used. {advice}")
            elif name and name.endswith("_gb_s") and "Gb/s" in header:
                found.append(
                    f"Column {shown(header)} is read as gigabytes a second. If it holds gigabits, divide by 8."
                )
        return found

    def _advice(self, header: str, absent: list[str]) -> str | None:
        """What to do about an unknown header, if it may hold a setting that the table lacks."""
        key = _key(header)
        words = [word for word in _words(re.split(r"[(\[]", header)[0]) if word not in _FILLER]
        if not key or _ORDINARY.fullmatch(key):
            return None
        if factors := self._listed(_PRODUCTS, words):
            return f"Give {' and '.join(factors)} instead." if set(factors) & set(absent) else None
        if others := self._listed(_OTHER_NAMES, words):
            meant = [name for name in others[:1] if name in absent]
        else:
            meant = self._mistyped(key) + _sharing_words([word for word in words if word not in _VAGUE], absent)
        return f"If it means {' or '.join(list(dict.fromkeys(meant))[:2])}, rename it." if meant else None

    def _listed(self, table: Mapping[str, Sequence[str]], words: list[str]) -> list[str]:
        found = (names for pattern, names in table.items() if re.fullmatch(pattern, "".join(words)))
        return [name for name in next(found, ()) if name in self.names]

    def _mistyped(self, key: str) -> list[str]:
        swapped = [known for known in self._by_key if sorted(known) == sorted(key)]
        return [self._by_key[known] for known in swapped + difflib.get_close_matches(key, self._by_key, 1, 0.8)]


def _sharing_words(words: list[str], names: list[str]) -> list[str]:
    """The names that a header is part of ('accum'), or that it ends with or spells out ('grad_checkpointing')."""
    if len("".join(words)) < 2:
        return []
    found = []
    for name in names:
        own = set(_words(name)) - _FILLER
        if set(words) <= own or own == {words[-1]} or (len(own) > 1 and own <= set(words)):
            found.append(name)
    return found
