"""The fast loop. It writes the plain loop's text, but computes no padding and refills a batch slot as soon as it can.

Which tokens run:
    callers.py    Engine: what users call
    stepper.py    the running batch that threads share, with a Future for each task
    workers.py    one caller's slow work, on a worker thread
    scheduler.py  continuous batching: which rows run in the next step, and the step itself
    paged.py      the KV cache: pages that rows borrow, share and give back
    prefixes.py   prefix caching: finding the pages that a prompt begins with
    lookup.py     speculation: guessing the next tokens from a row's own text
    memory.py     how much memory there is to spend, and large tensors
How they run:
    runner.py     one forward pass, in C where it can be and in PyTorch elsewhere
    kernels.c     model.py's block in C, with its stages in other .c files; build.py compiles them, kernels.py calls
    compiled.py   which blocks may run in C
    changes.py    noticing that a model has been trained, hooked or edited
    attention.py  attention over pages in PyTorch, for GPUs
How their weights are held:
    loading.py    which form they take, and whether they fit
    packing.py    reading a checkpoint straight into packed layers
    packed.py     layers that hold their weights once, in panels; pack.c writes them, and packed_format.py saves them
    quantize.py   int8 and int4 linear layers
"""

from engine.callers import Engine

__all__ = ["Engine"]
