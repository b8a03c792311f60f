"""How a model is trained: what one GPU runs (Recipe), and how the GPUs share the job (ParallelDims, Sharding)."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from gpumodel.vectorized.arrays import Number, ceil, maximum, minimum, where


class Group(NamedTuple):
    """GPUs that communicate with each other."""

    ranks: Number  # how many there are
    stride: Number  # the difference between the ranks of two neighbours in the group


@dataclasses.dataclass(frozen=True)
class ParallelDims:
    """The degree of each kind of parallelism.

    Ranks are ordered as in Megatron: tensor parallelism is innermost, then data parallelism, then the pipeline.
    Context and expert parallelism take no GPUs of their own. Each divides the replicas into groups of neighbours.
    """

    replicas: Number = 1  # data-parallel copies of the model
    tp: Number = 1
    pp: Number = 1
    shards: Number = 1  # the replicas that share gradients in each pass: all, or one node's under HSDP and local steps
    cp: Number = 1  # the replicas that share a micro-batch
    ep: Number = 1  # the replicas that hold one set of experts between them
    virtual_stages: Number = 1  # the chunks of layers on each GPU of an interleaved pipeline

    @staticmethod
    def of(gpus_per_node: Number, nodes: Number, tp: Number, pp: Number, hybrid: bool = False) -> ParallelDims:
        replicas = maximum(1, gpus_per_node * nodes // (tp * pp))
        return ParallelDims(replicas, tp, pp, where(hybrid, minimum(replicas, ceil(gpus_per_node / tp)), replicas))

    @property
    def model_parallel(self) -> Number:
        """The GPUs that hold one replica between them."""
        return self.tp * self.pp

    @property
    def gpus(self) -> Number:
        return self.replicas * self.model_parallel

    @property
    def data_parallel(self) -> Number:
        """How many different micro-batches run at the same time."""
        return maximum(1, self.replicas // self.cp)

    @property
    def gpus_per_sample(self) -> Number:
        return self.model_parallel * self.cp

    @property
    def expert_replicas(self) -> Number:
        """`ep`, up to the number of replicas. Beyond that, Megatron gives the tensor-parallel ranks whole experts."""
        return minimum(self.ep, self.replicas)

    @property
    def context_group(self) -> Group:
        return Group(self.cp, self.tp)

    @property
    def expert_group(self) -> Group:
        return Group(self.ep, self.tp * self.expert_replicas / self.ep)

    @property
    def expert_shard_group(self) -> Group:
        """Under expert parallelism, the GPUs of a shard group that hold the same experts."""
        return Group(where(self.ep > 1, maximum(1, self.shards / self.ep), 1), self.tp * self.expert_replicas)

    @property
    def tensor_group(self) -> Group:
        return Group(self.tp, 1)

    @property
    def shard_group(self) -> Group:
        return Group(self.shards, self.tp)

    @property
    def copy_group(self) -> Group:
        """The GPUs that hold the same shard: under HSDP, one in each node."""
        return Group(self.replicas / self.shards, self.tp * self.shards)

    @property
    def pipeline_group(self) -> Group:
        return Group(self.pp, self.tp * self.replicas)


class Projection(enum.IntFlag):
    """The linear layers of a transformer layer, or a set of them."""

    NONE = 0
    Q = enum.auto()
    K = enum.auto()
    V = enum.auto()
    O = enum.auto()  # noqa: E741
    GATE = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()
    OTHER = enum.auto()  # those of linear attention, and of a layer's own embedding
    QKV = Q | K | V
    GATE_UP = GATE | UP
    ALL = QKV | O | GATE_UP | DOWN | OTHER


class ExpertsKernel(enum.IntEnum):
    """How the experts of a mixture are run."""

    LOOP = 0  # in Python, one expert after another
    CPP_LOOP = 1  # tokens are sorted by expert, and a grouped matmul loops over the experts in C++
    GROUPED = 2  # the grouped matmul is a single kernel
    FUSED = 3  # that kernel also gathers its own tokens, so that they are not copied first


@dataclasses.dataclass
class Recipe:
    """The training settings as numbers. The defaults are a 16-bit model with fused kernels and no optimizer."""

    # The batch
    micro_batch: Number
    seq_len: Number  # the mean, which sets the time
    grad_accum: Number = 1
    dims: ParallelDims = ParallelDims()
    longest_over_mean: Number = 1  # the longest sequence divided by seq_len. The longest sets the peak memory
    target_len: Number | None = None  # the decoder's length in an encoder-decoder, if it is not seq_len
    dpo: bool = False  # a sample is two sequences, and a frozen reference model scores them too
    sequential: bool = False  # pipeline stages take turns
    ulysses: bool = False  # context parallelism exchanges heads, rather than passing keys and values round a ring
    passes_states: bool = False  # under context parallelism, linear attention exchanges its states and not its heads
    loader_samples_per_s: Number = float("inf")
    # Number formats
    value_bytes: int = 2  # bytes per activation value, and per weight as a matmul reads it
    autocast: bool = False  # the weights and the residual stream are fp32, and are cast for each matmul
    fp8: bool = False
    # Kernels
    flash: bool = True  # attention stores no scores
    sdpa: bool = False  # attention is PyTorch's SDPA, which computes every score when it is given a mask
    tuned_attention: bool = False  # FlashAttention-3 or 4, or cuDNN, which are written for Hopper and Blackwell
    padded: bool = False  # the samples of a micro-batch differ in length
    eager_linear_attention: bool = False  # a loop in PyTorch, rather than flash-linear-attention's kernels
    fused: bool = True  # norms and activations are one kernel each
    compiled: bool = False
    custom_cuda: bool = False  # hand-picked kernels are launched from C++
    megatron: bool = False  # the layers are those of Megatron and Transformer Engine
    any_code: bool = False  # nothing is known of how the model is written
    eager_loss: bool = False
    loss_tensors: Number = 0  # how many tensors as large as the logits the loss holds at its peak
    experts_kernel: ExpertsKernel = ExpertsKernel.LOOP
    clamped_swiglu: bool = False  # the experts' activation is gpt-oss's, and no kernel fuses it
    # Activation checkpointing
    full_recompute: bool = False
    stops_early: bool = False  # recomputing ends at the last tensor that the backward pass needs
    selective: bool = False
    offload_checkpoints: bool = False
    # Fine-tuning
    lora: bool = False
    lora_rank: Number = 0
    lora_targets: Projection = Projection.ALL
    trains_embedding: bool = False  # a copy of the embedding is trained as well as the adapters
    trains_head: bool = False
    casts_adapters: bool = False  # peft casts an fp32 adapter's input to fp32, and autocast casts it back
    quantized: bool = False
    int8: bool = False  # bitsandbytes' 8-bit layers quantise their inputs too
    expert_targets: Projection = Projection.NONE  # the experts' linear layers that get adapters
    merges_adapters: bool = False  # the adapters are merged into a copy of the experts' weights
    adapts_by_name: bool = False  # peft finds the experts from lora_targets, and gives gate and up a rank each
    plain_experts: bool = False  # the experts stay in 16 bits, although the other weights are quantised
    # Bytes held for each parameter
    frozen_bytes: Number = 2
    weight_bytes: Number = 2
    grad_bytes: Number = 0
    optimizer_bytes: Number = 0
    # The optimizer
    keeps_grads: bool = False  # gradients live in a buffer that is never freed
    has_optimizer: bool = False
    foreach: bool = False  # PyTorch's foreach implementation, which makes many passes and needs a temporary
    widens_grads: bool = False  # the optimizer makes an fp32 copy of the gradients
    muon: bool = False
    offload_optimizer: bool = False
    offload_params: bool = False
    cpu_step: bool = False  # an offloaded optimizer steps on the CPU, rather than streaming through the GPU

    @property
    def sequences(self) -> Number:
        """The sequences in a micro-batch, or under context parallelism one GPU's share of them."""
        return self.micro_batch / self.dims.cp * where(self.dpo, 2, 1)  # the chosen answer, and the rejected one

    @property
    def tokens(self) -> Number:
        return self.sequences * self.seq_len

    @property
    def forward_passes(self) -> Number:
        """Forward passes per micro-batch. DPO's reference model makes a second one."""
        return where(self.dpo, 2, 1)

    @property
    def residual_bytes(self) -> int:
        """The bytes of a value in the residual stream."""
        return where(self.autocast, 4, self.value_bytes)

    @property
    def loader_s(self) -> Number:
        """The time that the data loader needs for one step."""
        return self.grad_accum * self.micro_batch / self.loader_samples_per_s


class ZeroStage(enum.IntEnum):
    """What the replicas shard among them. Each of ZeRO's stages adds one thing to the stage before."""

    NOTHING = 0  # DDP
    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3  # FSDP


class Staged:
    """What follows from a stage."""

    stage: ZeroStage

    @property
    def shards_optimizer(self) -> bool:
        return self.stage >= ZeroStage.OPTIMIZER

    @property
    def shards_grads(self) -> bool:
        """A GPU keeps only its own part, so gradients are reduced after every micro-batch and not once per step."""
        return self.stage >= ZeroStage.GRADIENTS

    @property
    def shards_weights(self) -> bool:
        """Each layer's weights are gathered before it runs, and its gradients are reduce-scattered."""
        return self.stage >= ZeroStage.WEIGHTS


@dataclasses.dataclass
class Sharding(Staged):
    """The data-parallel settings: what is sharded, and how weights and gradients are sent."""

    stage: ZeroStage
    reshard: bool  # FSDP frees the gathered weights after the forward pass
    regathers_root: Number  # the share of the embedding and head that is gathered again for the backward pass
    kept_params: Number  # how many parameters stay gathered between the passes while the rest are resharded
    gathers_each_matrix: bool  # rather than a whole layer at once
    reduces_each_matrix: bool  # tensor parallelism all-reduces the gradient of each linear layer's input
    scatters: bool  # gradients are reduce-scattered, at half the bytes of an all-reduce
    syncs_each_micro_batch: bool  # rather than once per step
    wire_grad_bytes: Number  # bytes per gradient value, as it is sent
    copies_grads: bool  # DDP's buckets are a second copy of the gradients
    bucket_bytes: Number  # DeepSpeed's buckets have a fixed size
    overlap: bool
    powersgd: bool
    powersgd_rank: Number
    local_steps: Number
