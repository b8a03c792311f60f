"""One optimizer step, from its inputs to its named results."""

from __future__ import annotations

import enum
from functools import cached_property

from gpumodel.core.collectives import Transfer
from gpumodel.core.constants import Constants
from gpumodel.core.kernels import KernelTimes, kernel_times
from gpumodel.core.memory import Memory, memory_of
from gpumodel.core.operators import operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.core.schedule import Schedule, schedule_of
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.strategies import Communication, communication_of
from gpumodel.vectorized.arrays import GIB, Array, Number, anywhere, maximum, minimum, where


class Bottleneck(enum.IntEnum):
    COMMUNICATION = 0
    BUBBLE = 1
    OVERHEAD = 2
    COMPUTE = 3
    MEMORY = 4


BOTTLENECKS = tuple(bottleneck.name.lower() for bottleneck in Bottleneck)


class Step:
    """The terms of one step on identical GPUs. Each is computed when it is first read."""

    def __init__(self, inputs: StepInputs, constants: Constants) -> None:
        assert type(inputs) is StepInputs or type(self) is not Step, "Mixed GPUs need heterogeneous.step.step_of."
        self.inputs, self.constants, recipe = inputs, constants, inputs.recipe
        self.samples_per_gpu = recipe.micro_batch * recipe.grad_accum / recipe.dims.gpus_per_sample

    @cached_property
    def kernels(self) -> KernelTimes:
        return kernel_times(self.inputs, self.constants)

    @cached_property
    def communication(self) -> Communication:
        return communication_of(self.inputs, self.constants)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.inputs.at_longest, self.constants)

    def scaled(self, gpu_scale: Number = 1.0, comm_scale: Number = 1.0) -> Schedule:
        """The schedule with GPU and host times multiplied by `gpu_scale`, and communication by `comm_scale`."""
        return schedule_of(self.inputs, self.kernels, self.communication, gpu_scale, comm_scale)

    @cached_property
    def schedule(self) -> Schedule:
        return self.scaled()

    @cached_property
    def without_communication(self) -> Schedule:
        return self.scaled(comm_scale=0.0)

    # On mixed GPUs (heterogeneous/), each kind of card has a step of its own

    @property
    def slowest(self) -> Step:
        """The step of the cards that the others wait for."""
        return self

    @property
    def fullest(self) -> Step:
        """The step of the cards that have the least free memory."""
        return self

    @property
    def micro_batches(self) -> Number:
        return self.slowest.inputs.recipe.grad_accum

    @property
    def capacity_bytes(self) -> Number:
        return self.fullest.inputs.device.capacity_bytes

    @property
    def rated_flops_per_s(self) -> Number:
        return self.inputs.device.linear.flops_per_s

    @property
    def fits(self) -> Array:
        return self.memory.device_bytes <= self.capacity_bytes

    @property
    def has_room(self) -> bool:
        """`fits`, for a single scenario. On mixed GPUs it is known before the load is balanced."""
        return bool(self.fits)

    # The bottleneck

    @cached_property
    def gpu_s(self) -> Number:
        """The time of all the GPU's kernels."""
        return self.micro_batches * (self.kernels.forward_s + self.kernels.backward_s) + self.kernels.optimizer_s

    @property
    def host_s(self) -> Number:
        """The CPU's time, whether or not the GPU waits for it. The data loader runs in parallel with the rest."""
        kernels, count = self.kernels, self.micro_batches
        launches_s = count * maximum(kernels.launch_forward_s + kernels.launch_backward_s, kernels.copies_s)
        return maximum(launches_s + kernels.offload_s, self.slowest.inputs.recipe.loader_s)

    @cached_property
    def sent(self) -> Transfer:
        """All communication in the step, whether it is hidden or not."""
        return self.communication.total(self.micro_batches)

    @property
    def comm_s(self) -> Number:
        return self.sent.seconds

    @property
    def compute_time_s(self) -> Number:
        """All that the GPU and its host do: the step without communication or a pipeline's bubble."""
        return self.without_communication.step_s - self.without_communication.bubble_s

    def comm_over_compute(self, gpu_scale: Number = 1.0, comm_scale: Number = 1.0) -> Number:
        """Communication time x `comm_scale`, divided by `compute_time_s` x `gpu_scale`."""
        free = self.scaled(gpu_scale, 0.0) if anywhere(gpu_scale != 1) else self.without_communication
        return comm_scale * self.comm_s / (free.step_s - free.bubble_s)

    @property
    def communication_bound(self) -> bool:
        """Whether communication takes longer than compute, so that even perfect overlap could not hide it."""
        return self.comm_over_compute() > 1

    def _bottleneck(self, times: dict[str, Number]) -> Bottleneck:
        """Each line overrides those before it, so communication has the highest priority."""
        found = where(times["compute_s"] >= times["memory_s"], Bottleneck.COMPUTE, Bottleneck.MEMORY)
        found = where(self.host_s > self.gpu_s, Bottleneck.OVERHEAD, found)
        found = where(times["bubble_s"] > times["step_time_s"] / 2, Bottleneck.BUBBLE, found)
        return where(self.communication_bound, Bottleneck.COMMUNICATION, found)

    # The results

    @cached_property
    def model_flops(self) -> Number:
        """The FLOPs that MFU counts, on one GPU: a forward pass and twice that backward, with nothing recomputed."""
        shape, recipe = self.inputs.shape, self.inputs.recipe
        if shape.kind in ("custom", "traced"):  # their operators state their own backward FLOPs
            ops = operators(shape, Recipe(1, recipe.seq_len, flash=False, dpo=recipe.dpo))
            flops = (runs(op, shape) * (recipe.forward_passes * op.flops + op.backward_flops) for op in ops)
            return self.samples_per_gpu * sum(flops)
        matmuls = (op for op in self.inputs.ops if op.kind != "elementwise" and op.part != "adapters")
        forward = sum(runs(op, shape) * (op.flops + op.masked_flops) for op in matmuls)
        passes = recipe.forward_passes + where(recipe.lora, 1, 2)  # frozen weights have no gradient
        return recipe.grad_accum * passes * forward / recipe.dims.pp

    def times(self) -> dict[str, Number]:
        """The step's time, the five parts that add up to it, and all communication."""
        schedule, free = self.schedule, self.without_communication
        compute_s = self.micro_batches * self.kernels.compute_s + self.kernels.optimizer_compute_s
        slower_s = schedule.step_s - free.step_s
        exposed_s = minimum(schedule.busy_s - free.busy_s, slower_s)
        overhead_s = self.compute_time_s - self.gpu_s
        return {
            "step_time_s": schedule.step_s,
            "compute_s": compute_s,
            "memory_s": maximum(0.0, self.gpu_s - compute_s),
            "overhead_s": where(overhead_s > 1e-12 * self.gpu_s, overhead_s, 0.0),  # less is a rounding error
            "exposed_comm_s": exposed_s,
            "bubble_s": free.bubble_s + (slower_s - exposed_s),
            "comm_s": self.sent.seconds,
            "comm_bytes_per_gpu": self.sent.bytes,
        }

    def results(self) -> dict[str, Array]:
        """Every named result."""
        recipe, times = self.inputs.recipe, self.times()
        step_s = times["step_time_s"]
        samples_per_s = self.samples_per_gpu / step_s
        return {
            **times,
            "bottleneck": self._bottleneck(times),
            "tokens_per_s_per_gpu": samples_per_s * (recipe.tokens * recipe.dims.cp / recipe.micro_batch),
            "samples_per_s_per_gpu": samples_per_s,
            "mfu": self.model_flops / self.rated_flops_per_s / step_s,
            "scaling_efficiency": self.without_communication.step_s / step_s,
            "allocated_gib": self.memory.allocated_bytes / GIB,
            "device_gib": self.memory.device_bytes / GIB,
            "fits": self.fits,
        }
