"""The model of one training step. Numbers go in and numbers come out; it needs no library but NumPy.

textbook.py, one folder up, has the idea on one page. Read the full model in this order:

What is run
    shape.py          a model's dimensions and parameter counts
    recipe.py         the training settings, and the data, tensor and pipeline parallel groups
What one GPU has to do: FLOPs, bytes and kernel launches
    traffic.py        the memory traffic of norms, activations and the other elementwise kernels
    op.py             one operator: a matmul, attention or some elementwise kernels, with its costs
    attention.py      a layer's attention: over the whole sequence, over a window, or linear
    experts.py        a mixture of experts, in the three ways that libraries run one
    transformer.py    all of a transformer's operators; other_models.py and trace.py have those of other models
    parallel.py       what context and expert parallelism leave to one GPU
    operators.py      LoRA, quantisation, FP8 and tensor parallelism, each as a change to that list
    state.py          weights, gradients and the optimizer: what a GPU holds, updates and offloads
How fast the hardware is
    constants.py      the fitted constants, and a measured machine's factors
    roofline.py       the time of one operator on one card
    links.py          the bus bandwidth of a group of GPUs, over PCIe, NVLink or the network
    collectives.py    the time of an all-reduce or an all-gather
How long a step takes
    step_inputs.py    the job and the hardware together
    host.py           the CPU's time to launch kernels, and the cost of offloading
    kernels.py        the time of all operators, and of the optimizer
    strategies.py     what DDP, ZeRO, FSDP and model parallelism send, and when
    schedule.py       how communication overlaps with compute, and the pipeline bubble
    memory.py         the peak memory
    step.py           the results

"The host" is the CPU side of a machine, a "replica" is one data-parallel copy of the model, and a "share" is a fraction
from 0 to 1. A name that ends in _s is a time in seconds.

Any number may be a NumPy array, so that one call times a whole sweep. Read `where(condition, yes, no)` as an `if` that
also takes arrays, and `if anywhere(x)` as `if x`. A function under `@grouped_by` uses a plain `if` on the choices that
it lists there. Those three come from gpumodel/vectorized, which you can skip.
"""
