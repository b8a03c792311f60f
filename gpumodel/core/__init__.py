"""The model of one training step. Numbers go in and numbers come out; it imports nothing but NumPy.

textbook.py, one folder up, has the idea on one page. Read the full model in this order:

What is run
    shape.py          a model's sizes
    recipe.py         how it is trained, and how the GPUs are divided
What one GPU has to do: FLOPs, bytes and kernel launches
    op.py             one operator
    traffic.py        what the kernels between matmuls read and write
    transformer.py    a transformer's operators; other_models.py and trace.py have those of other models
    attention.py      its attention: over the whole sequence, over a window, or linear
    experts.py        a mixture of experts, in the three ways that libraries run one
    parallel.py       what context and expert parallelism leave to one GPU
    operators.py      LoRA, quantisation, FP8 and tensor parallelism, each as a change to that list
    state.py          weights, gradients and the optimizer: what a GPU holds, updates and offloads
    step_inputs.py    all of the above, with the hardware
How long that takes
    constants.py      the fitted constants, and a measured machine's factors
    roofline.py       the time of one operator on one card
    kernels.py        the time of all of them, and of the optimizer
    links.py          the speed of the path between GPUs
    collectives.py    the time of an all-reduce or an all-gather
    strategies.py     what DDP, ZeRO, FSDP and model parallelism send, and when
    schedule.py       what runs at the same time, and what waits
    memory.py         the peak memory
    step.py           the results

Any size may be a NumPy array, so that one call times a whole sweep. Choices are plain `if`s where things are counted.
Where they are timed, `where(condition, yes, no)` is an `if` that also takes arrays. arrays.py and tables.py make that
work, and you can skip both: they hold nothing about training.
"""
