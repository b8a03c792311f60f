"""A job: what its configs and logs say together, and that in words."""

from __future__ import annotations

import copy
import difflib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.errors import InputError, printable, shown
from gpumodel.jobs.facts import (
    TRAINER,
    Facts,
    JobFile,
    Unmodelled,
    facts_of,
    gpus_per_sample,
    is_stated,
    parse_facts,
    settings_from,
)
from gpumodel.jobs.tools import holds, reason, shipped_config, tables, tools
from gpumodel.paths import ON_SITE
from gpumodel.readers.models import bits_in_name
from gpumodel.readers.saved import rounded
from gpumodel.reports.notes import flag, settings_words, value_words
from gpumodel.reports.words import duration, listed, number, wrapped

SAME_RUN_RATIO = 1.5  # step times that differ by more than this are not from the same run
SHARDING = ("strategy", "offload", "reshard", "overlap", "grad_bits")
_MOST_KEYS = 12
_RATES = {
    "tokens_per_s": "tokens/s in total",
    "tokens_per_s_per_gpu": "tokens/s per GPU",
    "samples_per_s": "samples/s in total",
    "mean_seq_len": "tokens per sample",
}


class Overruled(NamedTuple):
    """Two files state different values."""

    fact: str
    loser: JobFile
    winner: JobFile


class Job(dict[str, Any]):
    """`settings`, with the tool's defaults; what was `measured`; and the keys that are `ignored`, as not modelled."""

    def __init__(self, files: Sequence[JobFile], forced: Mapping[str, Any] | None = None) -> None:
        """`forced` facts hold whatever the files say."""
        self.sources = list(files)
        self.edited: dict[Any, Job] = {}  # the same job with other settings, as jobs/edits.py has made it
        unread = [(file, key, path) for file in files for key, path in file.names.items() if not is_given(key, files)]
        shipped = {key: shipped_config(path) for _, key, path in unread}
        missing = [Unmodelled(file.name, key, path, "missing_file") for file, key, path in unread if not shipped[key]]
        self.files = sorted([*files, *filter(None, shipped.values())], key=lambda file: (file.rank, file.name))
        self.overruled: list[Overruled] = []
        self.stated = self._stated()
        by_say = sorted(self.files, key=lambda file: file.rank == TRAINER)  # the trainer's defaults come last, and win
        defaults = {name: value for file in by_say for name, value in file.defaults.items()}
        if missing:  # that file would have said
            defaults = {name: value for name, value in defaults.items() if name not in SHARDING}
        self.facts = defaults | self.stated | dict(forced or {})
        self.timed_by, self.measured = self._measured()
        found = [*(one for file in self.files for one in file.unmodelled), *self._implied(), *missing]
        found.sort(key=lambda one: list(tables()["reasons"]).index(one.reason))
        self.unmodelled = [one for one in found if holds(reason(one.reason).when, self.facts, {})]
        self.is_timed = not self.measured.keys().isdisjoint(("step_time_s", "samples_per_s", "tokens_per_s_per_gpu"))
        self.capped = self.facts.get("packed") is False  # seq_len only cuts long samples
        self.settings = settings_from(self.facts)
        gpus = self.settings.get("gpus_per_node", 0) * self.settings.get("nodes", 1)
        self.settings |= self.batch(self.settings, gpus // gpus_per_sample(self.facts), "seq_len" in self.settings)
        self.assumed = {name for name in self.settings if not is_stated(name, self.stated)} - {"mean_seq_len"}
        self._ignored = {one.key: one.value for one in self.unmodelled}
        self._ignored |= {key: value for file in self.files for key, value in file.ignored.items()}
        self.ignored = list(self._ignored)
        self._as_read = dict(self.settings)
        super().__init__(settings=self.settings, measured=self.measured, ignored=self.ignored)

    def _stated(self) -> Facts:
        stated: Facts = {}
        origin: dict[str, JobFile] = {}
        for file in self.files:
            for name, value in file.stated.items():
                earlier = origin.setdefault(name, file)
                if stated.setdefault(name, value) == value:
                    continue
                if earlier.rank == file.rank:
                    both = f"{earlier.name} and {file.name} give {name} as {shown(stated[name])} and {shown(value)}"
                    raise InputError(f"{both}. Give the files of one job.")
                if (stated[name], value) != ("qlora", "lora"):  # a log calls both LoRA
                    self.overruled.append(Overruled(name, earlier, file))
                    stated[name], origin[name] = value, file
        if stated.keys() >= {"samples_per_step", "micro_batch", "grad_accum"}:
            replicas, rest = divmod(stated["samples_per_step"], stated["micro_batch"] * stated["grad_accum"])
            if not rest:
                stated["gpus"] = replicas * gpus_per_sample(stated)
        if bits := stated.get("stored_bits") or bits_in_name(stated.get("model", "")):
            stated["stored_bits"] = bits
        return stated

    def _implied(self) -> list[Unmodelled]:
        """Add to the facts what each tool makes of them together. Some mixes are not modelled."""
        found = []
        for file in self.files:
            for condition, outcome in tools()[file.tool].implies.items() if file.tool else ():
                if not holds(condition, self.facts, file.values):
                    continue
                if outcome.startswith("!"):
                    why, key = outcome[1:].split()
                    found.append(Unmodelled(file.name, key, file.values.get(key, self.facts.get(key)), why))
                else:
                    self.facts |= parse_facts(outcome)
        return found

    def _measured(self) -> tuple[JobFile | None, dict[str, float]]:
        """A steady time wins, and then the log that tells the most."""
        logs = sorted(self.files, key=lambda file: (file.steady, len(file.measured)))
        timed = [log for log in logs if "step_time_s" in log.measured]
        for one, other in itertools.combinations(timed, 2):
            times = sorted(log.measured["step_time_s"] for log in (one, other))
            if one.steady == other.steady and times[1] > SAME_RUN_RATIO * times[0]:
                both = f"{one.name} and {other.name} give steps of {times[0]:.3g} s and {times[1]:.3g} s"
                raise InputError(f"{both}. Give the logs of one run.")
        measured = {name: rounded(value, 6) for log in logs for name, value in log.measured.items()}
        counts = {name: self.facts[name] for name in ("samples_per_step", "tokens_per_step") if name in self.facts}
        measured = counts | measured if measured else {}
        if measured.keys() >= {"samples_per_step", "tokens_per_step"}:
            measured.setdefault("mean_seq_len", round(measured["tokens_per_step"] / measured["samples_per_step"], 1))
        return timed[-1] if timed else None, measured

    def edits(self) -> dict[str, Any]:
        """The settings that the user has changed in this dict since it was read."""
        return {name: value for name, value in self["settings"].items() if self._as_read.get(name) != value}

    def for_other_rigs(self, length_given: bool) -> Job:
        """The same job without its count of GPUs. Its samples stay as long as they were on those."""
        moved = copy.copy(self)
        moved["settings"] = self["settings"] | {"gpus_per_node": None, "nodes": None}
        if mean := self.settings.get("mean_seq_len"):
            sequences = 2 if self.facts.get("objective") == "dpo" else 1
            moved.measured = self.measured | {"mean_seq_len": mean * sequences}
        elif self.capped and "tokens_per_step" in self.measured and not length_given:
            raise InputError(
                "mean_seq_len: the log counts tokens, but no file says how many GPUs shared them. Give it, or the "
                "start of the log."
            )
        return moved

    def batch(self, settings: Mapping[str, Any], replicas: int, has_cap: bool) -> dict[str, Any]:
        """The settings that follow from a whole step's samples or tokens. `replicas` is 0 if it is not known."""
        facts, measured, found = self.facts, self.measured, dict[str, Any]()
        samples = facts.get("samples_per_step", 0)
        if "tokens_per_step" in facts and "seq_len" in settings:
            samples = facts["tokens_per_step"] / settings["seq_len"]
        if facts.get("counts_every_gpu"):
            samples /= gpus_per_sample(dict(settings))
        each = facts.get("samples_per_replica") or (replicas and samples / replicas)
        if each and "grad_accum" not in self.stated and "micro_batch" in settings:
            found["grad_accum"] = max(1, math.ceil(round(each / settings["micro_batch"], 1)))
        tokens = measured.get("mean_seq_len", 0)
        if not tokens and replicas and "micro_batch" in facts:
            rows = (each or facts["micro_batch"] * facts.get("grad_accum", 1)) * replicas
            tokens = measured.get("tokens_per_step", 0) / rows
        if self.capped and tokens:  # a sample of DPO is two sequences, and padding may pass the cap
            mean = round(tokens / (2 if facts.get("objective") == "dpo" else 1), 1)
            found["mean_seq_len"] = float(max(1, min(mean, settings["seq_len"]) if has_cap else mean))
        return found

    def refusal(self, chosen: Iterable[str] = ()) -> str | None:
        """Why the job cannot be timed, unless the `chosen` settings describe another in its place."""
        for file, key, value, name in self.unmodelled:
            why = reason(name)
            parts = (pair.partition("=") for pair in why.flags.split())
            flags = {setting: given or self.settings.get(setting) for setting, _, given in parts}
            if flags and next(iter(flags)) in chosen:
                continue
            remedy = why.remedy or "Remove the key to time the job without it."
            if flags:
                in_terminal = "" if ON_SITE else f" ({settings_words(flags, flag)})"
                remedy = f"For the nearest job that is, give {settings_words(flags)}{in_terminal}."
            return f"{file}: {key_words(key, value)} {why.says}. Such a job is not modelled. {remedy}"
        return None

    def key_of(self, name: str) -> str | None:
        """The key whose value a setting or a fact is, with that value and its file."""
        for file in reversed(self.files):
            for key, rule in tools()[file.tool].keys.items() if file.tool else ():
                if rule in facts_of(name) and key in file.values and self.stated.get(rule) == file.stated.get(rule):
                    return f"{key_words(key, file.values[key])} in {printable(file.name)}"
        return None

    def file_words(self) -> str:
        return listed(dict.fromkeys(f"{printable(file.name)} ({file.label})" for file in self.files))

    def _meant(self, key: str) -> str:
        """For a key that looks like a misspelling of one that is read. The tool passes over it too."""
        known = {name for file in self.files if file.tool for name in tools()[file.tool].keys}
        near = [] if key in known else difflib.get_close_matches(key[:80], sorted(known), n=1, cutoff=0.92)
        return f" (did you mean {near[0]}?)" if near else ""

    def warnings(self) -> list[str]:
        named = [key_words(key, value) + self._meant(key) for key, value in list(self._ignored.items())[:_MOST_KEYS]]
        named += [f"{len(self._ignored) - _MOST_KEYS} more"] * (len(self._ignored) > _MOST_KEYS)
        lines = [f"Not modelled: {'; '.join(named)}."] if named else []
        for fact, loser, winner in self.overruled:
            first, second = (f"{pairs(file.stated, [fact])} in {file.name}" for file in (winner, loser))
            lines.append(f"Warning: {first} is used, and not {second}.")
        return lines

    def _measurement(self) -> str:
        measured, log = self.measured, self.timed_by
        figures = [f"{number(measured[name])} {unit}" for name, unit in _RATES.items() if name in measured]
        if log is not None:
            kind = "without the warm-up" if log.steady else "the whole run's mean, with warm-up, evaluations and saves"
            figures.insert(0, f"{duration(measured['step_time_s'])} per step ({kind})")
        return ", ".join(figures)

    def __repr__(self) -> str:
        settings = self.settings
        rows = {
            "files": self.file_words(),
            "read": pairs(settings, (name for name in settings if name not in self.assumed)),
            "assumed": pairs(settings, (name for name in settings if name in self.assumed)),
            "measured": self._measurement(),
            "refused": self.refusal(),
        }
        lines = [wrapped(f"{title:<10}{text}", " " * 10) for title, text in rows.items() if text]
        if self.timed_by is None and any(not file.tool for file in self.sources):
            lines.append("The log gives no time of a step after the warm-up.")
        if self.capped and "seq_len" in settings and "mean_seq_len" not in settings:
            lines.append("Samples are not packed, so seq_len is only a cap.")
        return "\n".join([*lines, *(wrapped(line, "  ") for line in self.warnings())])


def tool_named_by(key: str) -> str:
    """The tool of the file that such a key names."""
    return "deepspeed" if "deepspeed" in key else "accelerate" if key == "config_file" else "fsdp"


def is_given(key: str, files: Iterable[JobFile]) -> bool:
    return any(file.tool == tool_named_by(key) for file in files)


def pairs(settings: Mapping[str, Any], names: Iterable[str]) -> str:
    return ", ".join(f"{name}={printable(value_words(settings[name]))}" for name in names)


def key_words(key: str, value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else shown(value).strip("'")
    return f"{printable(key[:60])}: {text}"
