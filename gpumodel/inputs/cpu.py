"""The CPU families of data/cpus.csv, and their names as people type them."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from gpumodel.core.links import HostMemory
from gpumodel.errors import InputError, shown
from gpumodel.inputs.settings import squeezed
from gpumodel.paths import data_rows

_COUNT_WORDS = {"single": 1, "one": 1, "dual": 2, "two": 2, "quad": 4}
_COUNT_FIRST = r"\(?(\d)(?: ?(?:[x×*)]|[ps]\b|-? ?sockets?\b)| )|(single|one|dual|two|quad)(?:[- ]sockets?)?"
_COUNT_LAST = r"(?:(?:[ (]x|[×*]) ?(\d)|[ (](\d|single|dual)[- ]sockets?)\)?"
# What lscpu and shops put around a part's name
_PADDING = (
    r"^model name:|\((?:r|tm)\)|[®™]|@.*|\bwith\b.*|\b\d+th gen\b"
    r"|\b\d{1,3}[- ]?(?:cores?|threads?|c|t|mb|w)\b|\b\d(?:\.\d+)? ?ghz\b"
    r"|\b(?:amd|intel|cpus?|(?:desktop )?processors?|series|server|unlocked|cache|tray|oem|boxed|es|qs|ibrs)\b"
    r"|(?<=\w)[ ,]+(?:socket )?(?:sp[356]|am[45]|s?(?:tr|trx|wrx)[458]|lga ?\d{4})\b"
)
_SHORT_FORMS = {"ryzenthreadripper": "threadripper", r"^r(?=[3579]\d{4})": "ryzen", "^(?=silver|gold|platinum)": "xeon"}
# Parts that are made for one socket, in families that otherwise take more
_ONE_SOCKET = r"(epyc)?[79]\w\w\dp|xeon[a-z]*\d{4}u|xeonw.*|(xeon)?e51.*"


class CpuFamily(NamedTuple):
    name: str
    vendor: str
    pcie_gen: int | None  # None for a brand that spans generations
    x16_slots: int  # the cards that one socket serves at x16, with lanes left for the network and the disks
    most_sockets: int
    host_memory: HostMemory
    borrows_from: str  # if nobody has published a measurement of this family
    pattern: str


class Cpu(NamedTuple):
    family: CpuFamily
    sockets: int | None  # if the name gives a count, as "2x EPYC 7402" does, or the part allows only one
    most_sockets: int


@functools.cache
def cpu_families() -> tuple[CpuFamily, ...]:
    return tuple(
        CpuFamily(
            row["family"],
            row["vendor"],
            int(row["pcie_gen"]) if row["pcie_gen"] else None,
            int(row["x16_slots"]),
            int(row["most_sockets"]),
            HostMemory[row["host_memory"].upper()],
            row["borrows_from"],
            row["names"],
        )
        for row in data_rows("cpus.csv")
    )


@functools.lru_cache(maxsize=256)
def read_cpu(text: str) -> Cpu:
    """The family and the count in a name such as "2x EPYC 7402", "Ryzen 9 7950X" or lscpu's "Model name"."""
    name, sockets = text[:200].lower().strip(), None
    if count := re.match(_COUNT_FIRST, name) or re.search(f"{_COUNT_LAST}$", name):
        word = count[count.lastindex or 1]
        name, sockets = name.replace(count[0], " ", 1), _COUNT_WORDS.get(word) or int(word)
    part = squeezed(re.sub(_PADDING, " ", name))
    for short, whole in _SHORT_FORMS.items():
        part = re.sub(short, whole, part)
    for family in cpu_families():
        if squeezed(family.name) == squeezed(name) or re.fullmatch(family.pattern, part):
            most = 1 if re.fullmatch(_ONE_SOCKET, part) else family.most_sockets
            if sockets is not None and not 1 <= sockets <= most:
                raise InputError(
                    f"cpu: {shown(text)} is not possible, since a board takes at most {most} of this CPU. "
                    "Change the count."
                )
            return Cpu(family, 1 if most < family.most_sockets else sockets, most)
    families = ", ".join(family.name for family in cpu_families())
    raise InputError(f"cpu: {shown(text)} is not known. Give a part such as '2x EPYC 7402', or a family: {families}.")
