"""The one error that users see."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_OTHER_NAMES = {  # what other tools call a setting
    **dict.fromkeys(("gpus", "num_gpus", "n_gpus", "world_size"), ("gpus_per_node",)),
    **dict.fromkeys(("batch", "batch_size", "bs"), ("micro_batch", "batch")),
    **dict.fromkeys(("lora", "qlora"), ("finetune",)),
    **dict.fromkeys(("precision", "dtype"), ("precision", "weight_format")),
    "price": ("card_price_usd",),
}


class InputError(ValueError):
    """Refused input. The message is one line: the field, the value and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython prints this in place of a traceback."""
        return [f"gpumodel: {self}"]


def shown(value: object) -> str:
    """A user's value as a message quotes it: on one line, and short."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    text = repr(value) if isinstance(value, str) else f"{value:.0f}" if whole else " ".join(str(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the names nearest to `word`, or '' if none is near."""
    names = {name.lower(): name for name in known}
    meant = _OTHER_NAMES.get(word.lower().lstrip("-").replace("-", "_"), ())
    near = [name for name in names if name.lstrip("-").replace("-", "_") in meant]
    near = near or difflib.get_close_matches(word.lower()[:80], names, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(names[name] for name in near)}?" if near else ""
