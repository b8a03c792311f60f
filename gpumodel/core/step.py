"""One optimizer step, from its inputs to its named results."""

from __future__ import annotations

import functools

from gpumodel.core.arrays import GIB, Array, anywhere, maximum, minimum, where
from gpumodel.core.communication import Communication, communication_of
from gpumodel.core.constants import Constants, fitted
from gpumodel.core.kernels import KernelTimes, kernel_times
from gpumodel.core.memory import Memory, memory_of
from gpumodel.core.operators import operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.core.schedule import Schedule, schedule_of
from gpumodel.core.step_inputs import StepInputs

BOTTLENECKS = ("communication", "bubble", "overhead", "compute", "memory")


class Step:
    """The terms of one step, each computed when it is first read."""

    def __new__(cls, inputs: StepInputs | None = None, constants: Constants | None = None) -> Step:
        """Unlike machines have a step of their own, made of one of these for each kind of card."""
        if inputs is None or type(inputs) is StepInputs:
            return super().__new__(cls)
        from gpumodel.heterogeneous.step import UnlikeStep

        return super().__new__(UnlikeStep)

    def __init__(self, inputs: StepInputs, constants: Constants | None = None) -> None:
        self.inputs, self.constants, recipe = inputs, constants or fitted(), inputs.recipe
        self.samples_per_gpu = recipe.micro_batch * recipe.grad_accum / recipe.dims.model_parallel

    @property
    def slowest(self) -> Step:
        """The step of the cards that set the pace."""
        return self

    @property
    def fullest(self) -> Step:
        """The step of the cards that have least memory to spare."""
        return self

    @property
    def micro_batches(self) -> Array:
        return self.slowest.inputs.recipe.grad_accum

    @property
    def capacity_bytes(self) -> Array:
        return self.fullest.inputs.device.capacity_bytes

    @property
    def rated_flops_per_s(self) -> Array:
        return self.inputs.device.linear.flops_per_s

    @functools.cached_property
    def kernels(self) -> KernelTimes:
        return kernel_times(self.inputs, self.constants)

    @functools.cached_property
    def communication(self) -> Communication:
        return communication_of(self.inputs, self.constants)

    @functools.cached_property
    def gpu_s(self) -> Array:
        return self.micro_batches * (self.kernels.forward_s + self.kernels.backward_s) + self.kernels.optimizer_s

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self.scaled()

    def scaled(self, gpu: Array = 1.0, link: Array = 1.0) -> Schedule:
        return schedule_of(self.inputs, self.kernels, self.communication, gpu, link)

    @functools.cached_property
    def free(self) -> Schedule:
        """The same step if communication took no time."""
        return self.scaled(link=0.0)

    @functools.cached_property
    def memory(self) -> Memory:
        return memory_of(self.inputs.at_longest, self.constants)

    @functools.cached_property
    def model_flops(self) -> Array:
        """One GPU's share of the step: forward, and twice that backward (once, past frozen weights)."""
        shape, recipe = self.inputs.shape, self.inputs.recipe
        if shape.kind in ("custom", "traced"):  # they know their own backward pass
            ops = operators(shape, Recipe(1, recipe.seq_len, flash=False, dpo=recipe.dpo))
            flops = (runs(op, shape) * ((1 + recipe.dpo) * op.flops + op.backward_flops) for op in ops)
            return self.samples_per_gpu * sum(flops)
        passes = 3 - (recipe.lora_rank > 0) + recipe.dpo  # the reference model's is a forward pass
        own = (op for op in self.inputs.ops if op.in_reference and op.kind != "elementwise")  # not the adapters
        forward = sum(runs(op, shape) * (op.flops + op.masked_flops) for op in own)
        return recipe.grad_accum * passes * forward / recipe.dims.pp

    @property
    def fits(self) -> Array:
        return self.memory.device_bytes <= self.capacity_bytes

    @property
    def has_room(self) -> bool:
        """`fits`, for one point. On unlike machines it is known before the work is dealt."""
        return bool(self.fits)

    @property
    def host_s(self) -> Array:
        """All that the host does, hidden or not. The loader works beside the rest."""
        kernels, count = self.kernels, self.micro_batches
        launches_s = count * maximum(kernels.launch_forward_s + kernels.launch_backward_s, kernels.copies_s)
        return maximum(launches_s + kernels.offload_s, self.slowest.inputs.recipe.loader_s)

    @functools.cached_property
    def comm_s(self) -> Array:
        """All communication in the step, whether it is hidden or not."""
        return self.communication.total(self.micro_batches).seconds

    def comm_over_compute(self, gpu: Array = 1.0, link: Array = 1.0) -> Array:
        """Communication time over all that the GPU and its host do, with those times scaled by `link` and `gpu`."""
        free = self.scaled(gpu, 0.0) if anywhere(gpu != 1) else self.free
        return link * self.comm_s / (free.step_s - free.bubble_s)

    @property
    def communication_bound(self) -> Array:
        """Whether communication takes longer than compute, so that even perfect overlap could not hide it."""
        return self.comm_over_compute() > 1

    def times(self) -> dict[str, Array]:
        """The step's time, its five parts, and all communication."""
        schedule, count = self.schedule, self.micro_batches
        compute_s = count * self.kernels.compute_s + self.kernels.optimizer_compute_s
        exposed_s = minimum(schedule.busy_s - self.free.busy_s, schedule.step_s - self.free.step_s)
        overhead_s = self.free.step_s - self.free.bubble_s - self.gpu_s
        sent = self.communication.total(count)
        return {
            "step_time_s": schedule.step_s,
            "compute_s": compute_s,
            "memory_s": maximum(0.0, self.gpu_s - compute_s),
            "overhead_s": overhead_s * (overhead_s > 1e-12 * self.gpu_s),  # not rounding's dust
            "exposed_comm_s": exposed_s,
            "bubble_s": self.free.bubble_s + (schedule.step_s - self.free.step_s - exposed_s),
            "comm_s": sent.seconds,
            "comm_bytes_per_gpu": sent.bytes,
        }

    def results(self) -> dict[str, Array]:
        """Every named result. `bottleneck` is an index into BOTTLENECKS."""
        inputs, times = self.inputs, self.times()
        step_s = times["step_time_s"]
        on_gpu = where(self.host_s > self.gpu_s, 2, where(times["compute_s"] >= times["memory_s"], 3, 4))
        off_link = where(times["bubble_s"] > step_s / 2, 1, on_gpu)
        samples = self.samples_per_gpu / step_s
        tokens = samples * (1 + inputs.recipe.dpo) * inputs.recipe.seq_len
        return {
            **times,
            "bottleneck": where(self.communication_bound, 0, off_link),
            "tokens_per_s_per_gpu": tokens,
            "samples_per_s_per_gpu": samples,
            "mfu": self.model_flops / self.rated_flops_per_s / step_s,
            "scaling_efficiency": self.free.step_s / step_s,
            "allocated_gib": self.memory.allocated_bytes / GIB,
            "device_gib": self.memory.device_bytes / GIB,
            "fits": self.fits,
        }
