"""A job: what its configs and logs say together."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.errors import InputError, shown
from gpumodel.jobs.facts import TRAINER, Facts, File, checked, is_stated, settings_from
from gpumodel.jobs.tools import spelling
from gpumodel.readers.values import rounded

UNLIKE = 1.5  # step times further apart than this are not of one run
_OF_SHARDING = ("strategy", "offload", "reshard", "overlap", "grad_bits")


class Overruled(NamedTuple):
    """Two files state different values."""

    fact: str
    loser: File
    winner: File


class Job(dict[str, Any]):
    """`settings`, with the tool's defaults; what was `measured`; and the keys that are `ignored`, as not modelled."""

    def __init__(self, files: Sequence[File], missing: Mapping[str, str]) -> None:
        self.files = sorted(files, key=lambda file: (file.rank, file.name))
        self.missing = dict(missing)  # keys that name a file which was not found
        self.overruled: list[Overruled] = []
        self._origin: dict[str, File] = {}
        stated = self._stated()
        by_say = sorted(self.files, key=lambda file: file.rank == TRAINER)  # the trainer's defaults come last, and win
        self.facts = {name: value for file in by_say for name, value in file.defaults.items()} | stated
        if self.missing:  # that file would have said
            self.facts = {
                name: value for name, value in self.facts.items() if name in stated or name not in _OF_SHARDING
            }
        self.timed_by, self.measured = self._measured()
        self.is_timed = not self.measured.keys().isdisjoint(("step_time_s", "samples_per_s", "tokens_per_s_per_gpu"))
        self.capped = self.facts.get("packed") is False  # seq_len only cuts long samples
        self.settings = settings_from(self.facts)
        gpus = self.settings.get("gpus_per_node", 0) * self.settings.get("nodes", 1)
        self.settings |= self.batch(self.settings, gpus // self.settings.get("tp", 1), "seq_len" in self.settings)
        self.assumed = {name for name in self.settings if not is_stated(name, stated)} - {"mean_seq_len"}
        self.ignored = [*dict.fromkeys([*self.missing, *(key for file in self.files for key in file.ignored)])]
        self._as_read = dict(self.settings)
        super().__init__(settings=self.settings, measured=self.measured, ignored=self.ignored)

    def _stated(self) -> Facts:
        stated: Facts = {}
        for file in self.files:
            for name, value in file.stated.items():
                earlier = self._origin.setdefault(name, file)
                if stated.setdefault(name, value) == value:
                    continue
                if earlier.rank == file.rank:
                    both = f"{earlier.name} and {file.name} give {name} as {shown(stated[name])} and {shown(value)}"
                    raise InputError(f"{both}. Give the files of one job.")
                if (stated[name], value) != ("qlora", "lora"):  # a log calls both LoRA
                    self.overruled.append(Overruled(name, earlier, file))
                    stated[name], self._origin[name] = value, file
        if stated.keys() >= {"samples_per_step", "micro_batch", "grad_accum"}:
            replicas, rest = divmod(stated["samples_per_step"], stated["micro_batch"] * stated["grad_accum"])
            if not rest:
                stated["gpus"] = replicas * stated.get("tp", 1)
        return stated

    def _measured(self) -> tuple[File | None, dict[str, float]]:
        """A steady time wins, and then the log that tells the most."""
        logs = sorted(self.files, key=lambda file: (file.steady, len(file.measured)))
        timed = [log for log in logs if "step_time_s" in log.measured]
        for one, other in itertools.combinations(timed, 2):
            times = sorted(log.measured["step_time_s"] for log in (one, other))
            if one.steady == other.steady and times[1] > UNLIKE * times[0]:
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

    def beside(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that the user has not `chosen`. Some choices change what the tool does with the others."""
        leading = [name for name in ("finetune", "strategy", "framework") if name in chosen]
        facts = self.facts | {name: checked(name, chosen[name], name) for name in leading}
        if "finetune" in chosen and facts["finetune"] == "qlora":  # four bits, whatever the file says
            facts.pop("bits", None)
        settings = settings_from(facts)
        guessed = {"nodes"} & self.assumed if "gpus_per_node" in chosen else ()
        return {name: value for name, value in settings.items() if name not in chosen and name not in guessed}

    def batch(self, settings: Mapping[str, Any], replicas: int, has_cap: bool) -> dict[str, Any]:
        """The settings that follow from a whole step's samples or tokens. `replicas` is 0 if it is not known."""
        facts, measured, found = self.facts, self.measured, dict[str, Any]()
        samples = facts.get("samples_per_step", 0)
        if "tokens_per_step" in facts and "seq_len" in settings:
            samples = facts["tokens_per_step"] / settings["seq_len"]
        each = facts.get("samples_per_replica") or (replicas and samples / replicas)
        if each and "grad_accum" not in self._origin and "micro_batch" in settings:
            found["grad_accum"] = max(1, round(each / settings["micro_batch"]))
        tokens = measured.get("mean_seq_len", 0)
        if not tokens and replicas and "micro_batch" in facts:
            rows = (each or facts["micro_batch"] * facts.get("grad_accum", 1)) * replicas
            tokens = measured.get("tokens_per_step", 0) / rows
        if self.capped and tokens:  # a sample of DPO is two sequences, and padding may pass the cap
            mean = round(tokens / (2 if facts.get("objective") == "dpo" else 1), 1)
            found["mean_seq_len"] = float(max(1, min(mean, settings["seq_len"]) if has_cap else mean))
        return found

    def spelled(self, name: str, value: Any) -> str | None:
        """A setting in the keys of the config that decides it, as in 'micro_batch_size: 4'. None if none can."""
        configs = [file for file in self.files if file.tool]
        origin = self._origin.get("strategy" if name in _OF_SHARDING else name)
        configs.sort(key=lambda file: (file is not origin, file.rank != TRAINER))
        # Another file's keys would not undo what this one says of sharding
        for file in [origin] if name in _OF_SHARDING and origin in configs else configs:
            if file and (text := spelling(file.tool, name, value)):
                return text
        return None

    def __repr__(self) -> str:
        from gpumodel.jobs.job_text import job_text

        return job_text(self)
