"""The model on one page: how long a training step takes, and at what batch size it stops being communication-bound.

A GPU does three things in a step. It computes, it reads its own memory, and it sends data to the other GPUs. Each takes
an amount divided by a rate, and the slowest sets the time. For Llama 3 8B on eight RTX 4090s:

    >>> step = TextbookStep(params=8e9, tokens=2048, flops_per_s=165e12, memory_bytes_per_s=1008e9,
    ...                     gpus=8, bus_bytes_per_s=15e9, strategy="fsdp")
    >>> round(step.compute_s, 1), round(step.communication_s, 1), round(step.crossover_tokens)
    (0.6, 2.8, 9625)

`gpumodel explain` starts from these formulas, and then adds each cost that they leave out.
"""

from dataclasses import dataclass
from typing import Literal


def all_gather_bytes(size: float, gpus: float) -> float:
    """The bytes that each GPU sends so that all end up with the whole of a tensor of `size` bytes.

    Each of N GPUs starts with one shard of size / N. They form a ring, and in each of N - 1 rounds every GPU passes
    one shard to its neighbour. A reduce-scatter is the same ring, except that each GPU adds its own values.
    """
    return (gpus - 1) / gpus * size


def all_reduce_bytes(size: float, gpus: float) -> float:
    """A reduce-scatter leaves each GPU with the sum of one shard, and an all-gather then shares those sums."""
    return 2 * all_gather_bytes(size, gpus)


@dataclass(frozen=True)
class TextbookStep:
    """One optimizer step, as one GPU sees it."""

    params: float  # P, the number of parameters
    tokens: float  # T, on each GPU in one micro-batch
    flops_per_s: float  # the card's rated speed at matrix multiplication
    memory_bytes_per_s: float  # the card's memory bandwidth
    gpus: float = 1  # N
    bus_bytes_per_s: float | None = None  # how fast each GPU can send: the "busbw" of nccl-tests
    strategy: Literal["ddp", "zero1", "zero2", "fsdp"] = "ddp"
    micro_batches: float = 1  # gradient accumulation
    checkpointing: bool = False
    weight_bytes: float = 2  # bytes per weight: 2 in bf16
    grad_bytes: float = 2  # bytes per gradient value. PyTorch's DDP with autocast sends 4
    active_params: float | None = None  # the parameters that one token uses, which in a mixture of experts is not all
    lora_params: float = 0  # with LoRA only these train, and the model's own weights are frozen

    def __post_init__(self) -> None:
        if self.strategy not in ("ddp", "zero1", "zero2", "fsdp"):
            raise ValueError(f"strategy: {self.strategy!r} is not known. Use ddp, zero1, zero2 or fsdp.")
        for name, value in vars(self).items():
            least = 1 if name in ("gpus", "micro_batches") else 1e-9 if name.endswith("_per_s") else 0
            exempt = name == "strategy" or (value is None and name in ("bus_bytes_per_s", "active_params"))
            too_low = isinstance(value, int | float) and not value >= least  # written so, it catches NaN too
            if too_low or (isinstance(value, str | list | None) and not exempt):
                wanted = "True or False" if name == "checkpointing" else f"a number of at least {least}"
                raise ValueError(f"{name}: {value!r} is not allowed. Use {wanted}.")

    @property
    def trained_params(self) -> float:
        return self.lora_params or self.params

    @property
    def passes(self) -> int:
        """How many matrix multiplications each weight takes part in, per micro-batch.

        The forward pass has one. The backward pass has one for the gradient of the layer's input, and one for the
        gradient of the weight itself, unless that is frozen. Checkpointing runs the forward pass again.
        """
        forward = 2 if self.checkpointing else 1
        backward = 1 if self.lora_params else 2
        return forward + backward

    @property
    def flops_per_token(self) -> float:
        """In each pass a weight is multiplied once and added once. That gives the usual 6P (Kaplan et al. 2020)."""
        return 2 * self.passes * (self.params if self.active_params is None else self.active_params)

    @property
    def compute_s(self) -> float:
        """Arithmetic grows with the batch."""
        return self.micro_batches * self.tokens * self.flops_per_token / self.flops_per_s

    @property
    def memory_s(self) -> float:
        """Each pass reads every weight, or writes its gradient, however few tokens there are.

        With bf16 weights, compute_s / memory_s = T x bandwidth / FLOP/s. So memory is the limit only below
        T = FLOP/s / bandwidth, the ridge of the roofline: 164 tokens on an RTX 4090.
        """
        return self.micro_batches * self.passes * self.params * self.weight_bytes / self.memory_bytes_per_s

    @property
    def sent_bytes(self) -> float:
        """The bytes sent per GPU per step. T does not appear: communication does not grow with the micro-batch."""
        gradients = self.trained_params * self.grad_bytes
        if self.strategy == "ddp":
            # Every GPU has the whole model. They average their gradients once, after the last micro-batch.
            return all_reduce_bytes(gradients, self.gpus)
        reduce_scatter = all_gather_bytes(gradients, self.gpus)
        if self.strategy in ("zero1", "zero2"):
            # Each GPU updates 1/N of the weights, so it needs only that part of the gradients. Then the new weights
            # are gathered. ZeRO-2 keeps no other gradients, so it must reduce them after every micro-batch.
            reductions = self.micro_batches if self.strategy == "zero2" else 1
            return reductions * reduce_scatter + all_gather_bytes(self.trained_params * self.weight_bytes, self.gpus)

        # Under FSDP each GPU holds 1/N of every layer, and gathers the rest for the forward pass and again for the
        # backward pass. That is ZeRO-3 (Rajbhandari et al. 2020). Accumulation does not help, since it repeats it all.
        gather = all_gather_bytes(self.params * self.weight_bytes, self.gpus)
        return self.micro_batches * (2 * gather + reduce_scatter)

    @property
    def communication_s(self) -> float:
        if self.gpus > 1 and self.bus_bytes_per_s is None:
            raise ValueError("bus_bytes_per_s: it is needed to time several GPUs.")
        return self.sent_bytes / (self.bus_bytes_per_s or 1)

    @property
    def step_s(self) -> float:
        """A GPU can compute, read its memory and communicate all at once. At best, only the slowest counts."""
        return max(self.compute_s, self.memory_s, self.communication_s)

    @property
    def state_bytes(self) -> float:
        """What each GPU holds before any activations: 2 + 2 + 12 = 16 bytes per parameter, unless they are sharded."""
        # This assumes bf16 weights and gradients, whatever is sent, and in fp32 a master copy and Adam's two moments.
        weights, gradients, optimizer = 2 * self.params, 2 * self.trained_params, 12 * self.trained_params
        return {
            "ddp": weights + gradients + optimizer,
            "zero1": weights + gradients + optimizer / self.gpus,
            "zero2": weights + (gradients + optimizer) / self.gpus,
            "fsdp": (weights + gradients + optimizer) / self.gpus,
        }[self.strategy]

    @property
    def crossover_tokens(self) -> float:
        """The T at which compute takes as long as communication. Below it, communication takes longer.

        Set compute_s = communication_s, and solve for T. For FSDP in bf16:

            6 P T / FLOP/s = 6 P (N-1)/N / bus,   so   T = (N-1)/N x FLOP/s / bus

        P has cancelled. A larger model sends more and computes more, in the same proportion, so the crossover depends
        only on the hardware: it is nearly the card's FLOP/s over the bus bandwidth. For DDP the 6 on the right becomes
        2 x grad_bytes, and accumulation divides T by the number of micro-batches.
        """
        seconds_per_token = self.micro_batches * self.flops_per_token / self.flops_per_s
        return self.communication_s / seconds_per_token if seconds_per_token else float("inf")
