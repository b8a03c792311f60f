"""Training logs: the steady time of a step, and what they say of the job.

Each tool's token rate counts something else, so times are preferred. Patterns start with plain text, which is what
makes a long log quick to search.
"""

from __future__ import annotations

import codecs
import collections
import datetime
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence

from gpumodel.errors import refused_in
from gpumodel.jobs.facts import LOG, JobFile, Unmodelled, checked, parse_facts
from gpumodel.readers.text import as_text

MAX_LOG_BYTES = 128_000_000
_KEPT = 50_000  # of a kind of line, the last
_WINDOWS = 9  # that a run is cut into, so that an evaluation or a save slows only a few
_LEAST_TICKS = 30  # of its clock, that a window lasts
_PLAIN = bytes.maketrans(b"\r\xa0", b"\n ")  # web pages have no-break spaces
_NOT_ASCII = bytes(byte for byte in range(128, 256) if byte != 0xA0)

_N = r"(\d[\d,]{0,18})"
_X = r"(\d{1,12}(?:\.\d{1,20})?(?:e[-+]?\d\d?)?)"
_BAR = rf"\| *(\d{{1,9}})/(\d{{1,9}}) \[([\d:]{{4,11}})<[\d:?]{{1,11}}, +{_X} ?(s/it|it/s)"
_OTHER_BAR = re.compile(r"(?i)^(?!.*(train|epoch|step)).*[a-z)]: *\d+%\|[^|]*$")  # such as "Loading checkpoint shards"
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:[,.](\d{3}))?")
_FIGURE = re.compile(r"""["']([\w/]{1,40})["']: *["']?(\d[\d.:]{0,30}(?:e[-+]?\d\d?)?)""")
_SWIFT_STEP = re.compile(r"""global_step/max_steps["']: *["'](\d{1,9})/""")
_SWIFT_CLOCK = re.compile(r"""elapsed_time["']: *["']([\ddhms ]{2,30})""")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_ROLLOUTS = r"""(completion(?:s/mean)?_length)["']: *["']?([\d.]{1,20})"""
_TOKEN_COUNTS = ("num_input_tokens_seen", "tokens/total", "total_tokens", "num_tokens")  # the last has no padding

_STATEMENTS = {  # a line, and the fact that its number gives, or the facts that it means
    rf"atch size per device = {_N}": "micro_batch",
    rf"Gradient [Aa]ccumulation steps = {_N}": "grad_accum",
    rf"Total (?:train )?batch size[^=:\n]{{0,60}} = {_N}(?![\d,]* */)": "samples_per_step",
    rf"nproc[_-]per[_-]node[= ]{_N}": "gpus_per_node",
    rf"local batch size {_N}": "micro_batch",
    r"Training starts at step \d+, with local batch size": "grad_accum=1",  # before torchtitan could accumulate
    rf"gradient accumulation steps:? {_N}": "grad_accum",
    rf"global batch size:? +{_N}": "samples_per_step",
    rf"sequence length {_N}": "seq_len",
    rf"tokens per iteration will be: {_N}": "tokens_per_step",
    rf"Total batch size {_N} =>": "tokens_per_step",
    rf"Tokens / micro-batch / rank: {_N} x": "micro_batch",
    rf"Tokens / micro-batch / rank: \d+ x {_N}": "seq_len",
    rf"Distributed world size: {_N}": "gpus",
    r"Gradient checkpointing enabled": "checkpointing=full",
    r"Fine-tuning method: LoRA": "finetune=lora",
    r"Quantizing model to 4 bit": "bits=4",
    r"Using torch SDPA": "attention=sdpa",
    r"Using FlashAttention": "attention=flash",
    r"SamplesPerSec=": "framework=deepspeed",
    r"log_dist\] \[Rank": "framework=deepspeed",
    r"elapsed time per iteration": "framework=megatron",
}
_NANOGPT = "model=gpt2 seq_len=1024 micro_batch=12 tokens_per_step=491520 strategy=ddp kernels=compiled"
_NANOGPT_COMMAND = r"(?m) train\.py( +config/train_gpt2\.py)?\s*$"  # that config keeps the defaults
_NANOCHAT = "seq_len=2048 micro_batch=32 tokens_per_step=524288 optimizer=muon kernels=compiled"

Point = tuple[float, float]  # a step's number, and a figure of that step


def log_text(data: bytes) -> str:
    """Only the ASCII, since one block of a progress bar would make Python hold every character in two bytes."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        data = as_text(data).encode(errors="ignore")
    return data.translate(_PLAIN, _NOT_ASCII).decode("ascii")


def read_log(text: str, name: str) -> JobFile | None:
    """None if it is no log that is known."""
    log = JobFile(name, "", LOG)
    with refused_in(name):
        for line, meaning in _STATEMENTS.items():
            if found := _last(line, text, 1):
                number = {} if "=" in meaning else {meaning: checked(meaning, _number(found[0][1]), meaning)}
                log.stated |= number or parse_facts(meaning)
    readers: dict[str, Callable[[str, JobFile], bool]] = {
        "nanochat log": _nanochat,
        "nanoGPT log": _nanogpt,
        "Megatron log": _megatron,
        "torchtitan log": _torchtitan,
        "Trainer log": _trainer,
        "DeepSpeed log": _deepspeed,
    }
    log.label = next((label for label, read in readers.items() if read(text, log)), "")
    log.unmodelled += [Unmodelled(name, figure[1], figure[2], "rollouts") for figure in _last(_ROLLOUTS, text, 1)]
    log.measured = {name: value for name, value in log.measured.items() if value > 0}
    return log if log.label else None


def _last(pattern: str, text: str, count: int = _KEPT) -> list[re.Match[str]]:
    return list(collections.deque(re.finditer(pattern, text), count))


def _number(text: str) -> float:
    """1,234.5, or seconds from 1:02:03."""
    try:
        return sum(float(part) * 60**place for place, part in enumerate(text.replace(",", "").split(":")[::-1]))
    except ValueError:
        return 0


def _line_before(found: re.Match[str]) -> str:
    return found.string[max(0, found.start() - 400) : found.start()].rpartition("\n")[2]


def _stamped(lines: Iterable[re.Match[str]]) -> list[Point]:
    """The step that each line names, and the clock at its start."""
    points = []
    for line in lines:
        for day, time, ms in _STAMP.findall(_line_before(line))[-1:]:
            try:
                clock = datetime.datetime.fromisoformat(f"{day}T{time}.{ms or 0}Z")
            except ValueError:
                continue
            points.append((_number(line[1] or "0"), clock.timestamp()))
    return points


def _warm(points: Sequence[Point]) -> list[Point]:
    """Those of the last run in the log, once each. Steps 0 and 1 compile kernels and allocate memory."""
    start = max((i for i in range(1, len(points)) if points[i][0] < points[i - 1][0]), default=0)
    first = dict(reversed(points[start:]))
    return sorted(point for point in first.items() if point[0] > 1)


def _median(lines: Iterable[re.Match[str]]) -> float:
    values = [value for _, value in _warm([(_number(line[1]), _number(line[2])) for line in lines])]
    return statistics.median(values) if len(values) > 2 else values[-1] if values else 0


def _pace(points: Sequence[Point], tick_s: float) -> float:
    """The median seconds per step between readings of a clock, or 0 if they span too little time."""
    warm = _warm(points)
    least_s = max(_LEAST_TICKS * tick_s, (warm[-1][1] - warm[0][1]) / _WINDOWS) if warm else 0
    ends = warm[:1]
    for point in warm:
        if point[1] - ends[-1][1] >= least_s:
            ends.append(point)
    paces = [(end[1] - start[1]) / (end[0] - start[0]) for start, end in itertools.pairwise(ends)]
    return statistics.median_low(paces) if paces else 0


def _timed(log: JobFile, seconds: float, steady: bool = True) -> None:
    """The first time that is found counts."""
    if seconds > 0 and "step_time_s" not in log.measured:
        log.measured["step_time_s"], log.steady = seconds, steady


def _nanogpt(text: str, log: JobFile) -> bool:
    lines = _last(rf"iter (\d{{1,9}}): loss \S{{1,20}} time {_X}ms", text)
    _timed(log, _median(lines) / 1e3)
    if lines and re.search(_NANOGPT_COMMAND, text[:10_000]):
        log.defaults |= parse_facts(_NANOGPT)
    return bool(lines)


def _nanochat(text: str, log: JobFile) -> bool:
    lines = _last(rf"step (\d{{1,9}})/\d+ \([^\n]{{0,120}}?dt: {_X}ms \| tok/sec: {_N}", text)
    if not lines:
        return False
    log.defaults |= parse_facts(_NANOCHAT)
    seconds = _median(lines) / 1e3
    _timed(log, seconds)
    # Early versions' rate counts one micro-batch of a step
    counted = round(_number(lines[-1][2]) * _number(lines[-1][3]) / 1e3 / 2048) * 2048
    log.defaults["tokens_per_step"] = max(log.defaults["tokens_per_step"], counted)
    log.measured["tokens_per_s"] = seconds and (log.defaults | log.stated)["tokens_per_step"] / seconds
    return True


def _megatron(text: str, log: JobFile) -> bool:
    lines = _last(rf"iteration +(\d{{1,9}})/[^\n]{{0,200}}?elapsed time per iteration \(ms\): +{_X}", text)
    _timed(log, _median(lines) / 1e3)
    return bool(lines)


def _torchtitan(text: str, log: JobFile) -> bool:
    lines = _last(rf"step: +(\d{{1,9}}) [^\n]{{0,200}}?[tw]ps: +{_N}", text)
    if lines:
        _timed(log, _pace(_stamped(lines), 1e-3))
        log.measured["tokens_per_s_per_gpu"] = _median(lines)
    return bool(lines)


def _deepspeed(text: str, log: JobFile) -> bool:
    """Its timers are of parts of a step: "step:" is the optimizer alone."""
    steps, rates = _last(r"step=(\d{1,9}), skipped", text), _last(rf"(?<!Curr)SamplesPerSec={_X}", text, 1)
    _timed(log, _pace(_stamped(steps), 1e-3))
    if rates:
        log.measured["samples_per_s"] = float(rates[0][1])
    return bool(steps or rates)


def _trainer(text: str, log: JobFile) -> bool:
    bars = _training_bars(text)
    records = [_figures(found) for found in _last(r"\{[^{}]{20,2000}\}", text)]
    totals = {name: value for record in records for name, value in record.items()}
    for name in ("train_runtime", "train_samples_per_second", "train_steps_per_second", "num_input_tokens_seen"):
        for found in _last(rf"{name}(?: +=|[\"']:) *[\"']?([\d.:]{{1,30}})", text, 1):
            totals[name] = _number(found[1])
    clocks = [
        (record.get("step") or record.get("current_steps", 0), seconds)
        for record in records
        if (seconds := record.get("train_runtime") or record.get("elapsed_time"))
    ]
    saves = _stamped(
        _last(r"Running training()", text, 1) + _last(r"checkpoint to \S{0,300}checkpoint-(\d{1,9})", text)
    )
    if not (
        bars
        or clocks
        or saves
        or "train_runtime" in totals
        or "atch size per device" in text
        or '"log_history"' in text
    ):
        return False

    log.defaults |= parse_facts(f"framework={'unsloth' if 'Unsloth' in text else 'hf-trainer'} packed=no")
    for found in _last(rf'"train_batch_size": *"?{_N}', text, 1) if '"log_history"' in text else ():
        log.stated["micro_batch"] = checked("micro_batch", _number(found[1]), f"{log.name}: train_batch_size")
    _timed(log, _pace([(int(bar[1]), _number(bar[3])) for bar in bars], 1))
    _timed(log, _pace(clocks, 1))
    if bars and int(bars[-1][1]) > 1:
        _timed(log, _bar_pace(bars[-1]))
    if clocks and clocks[-1][0]:
        _timed(log, clocks[-1][1] / clocks[-1][0], steady=False)
    if totals.get("train_steps_per_second"):
        _timed(log, 1 / totals["train_steps_per_second"], steady=False)
    if len(saves) > 1 and saves[-1][0] > saves[0][0] and "Continuing training from" not in text:
        _timed(log, (saves[-1][1] - saves[0][1]) / (saves[-1][0] - saves[0][0]), steady=False)
    _count_tokens(log, totals, records)
    if batch := _batch(totals.get("train_samples_per_second", 0), totals.get("train_steps_per_second", 0)):
        log.stated.setdefault("samples_per_step", batch)
    return True


def _batch(samples_per_s: float, steps_per_s: float) -> int:
    """The samples in a step, or 0. Both rates have three decimals, and an epoch's last step may be short or dropped.

    So a few whole numbers may fit, and the one that halves most often is taken.
    """
    if min(samples_per_s, steps_per_s) < 0.01 or samples_per_s / steps_per_s > 1e5:
        return 0
    least, most = (samples_per_s - 5e-4) / (steps_per_s + 5e-4), (samples_per_s + 5e-4) / (steps_per_s - 5e-4)
    fitting = range(math.ceil(0.99 * least), math.floor(1.02 * most) + 1)
    return max(fitting, key=lambda samples: samples & -samples, default=0)


def _training_bars(text: str) -> list[re.Match[str]]:
    """Evaluation has bars too. Training's is the one that has run the longest."""
    bars = [bar for bar in _last(_BAR, text) if not _OTHER_BAR.match(_line_before(bar)[-200:].rpartition("]")[2])]
    total = max(bars, key=lambda bar: _number(bar[3]))[2] if bars else None
    return [bar for bar in bars if bar[2] == total]


def _bar_pace(bar: re.Match[str]) -> float:
    """A bar's rate is of the last few steps. Its clock is steadier, unless it holds a warm-up or a resumed run."""
    rate, mean_s = float(bar[4]), _number(bar[3]) / int(bar[1])
    recent_s = rate if bar[5] == "s/it" or not rate else 1 / rate
    return mean_s if _number(bar[3]) > _LEAST_TICKS and 0.8 * recent_s < mean_s < 1.05 * recent_s else recent_s


def _figures(record: re.Match[str]) -> dict[str, float]:
    """The numbers of a dict as Python or JSON prints it. One that names no step follows the bar of its step."""
    figures = {name: _number(value) for name, value in _FIGURE.findall(record[0])}
    if (step := _SWIFT_STEP.search(record[0])) and (clock := _SWIFT_CLOCK.search(record[0])):  # '50/500' and '3m 20s'
        seconds = sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)([dhms])", clock[1]))
        return figures | {"step": float(step[1]), "elapsed_time": seconds}
    if "epoch" not in figures and "current_steps" not in figures:
        return {}
    bars = re.findall(_BAR, record.string[max(0, record.start() - 400) : record.start()])
    return {"step": float(bars[-1][0]), **figures} if bars and "eval_loss" not in figures else figures


def _count_tokens(log: JobFile, totals: dict[str, float], records: list[dict[str, float]]) -> None:
    count = next((name for name in _TOKEN_COUNTS if totals.get(name)), None)
    runtime_s, samples_per_s = totals.get("train_runtime", 0), totals.get("train_samples_per_second", 0)
    log.measured["samples_per_s"] = samples_per_s
    if count is None:
        return
    if runtime_s and samples_per_s:
        log.measured["tokens_per_s"] = totals[count] / runtime_s
        log.measured["mean_seq_len"] = totals[count] / runtime_s / samples_per_s
    for record in records:
        if record.get(count) and (step := record.get("step") or record.get("current_steps")):
            log.measured["tokens_per_step"] = record[count] / step
