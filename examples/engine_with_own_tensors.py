"""An engine that owns its KV tensors. An Index hands out their blocks, and a Worker moves their bytes."""

from contextlib import closing
from tempfile import TemporaryDirectory

import torch
from toy_model import HEAD_DIM, HEADS, LAYERS, PAGE_SIZE, PROMPT, SPEC, generate

from hicache import Index, Worker

sizes = {"page_size": PAGE_SIZE, "device_blocks": 64, "host_blocks": 256, "max_running": 4}
shape = (1 + sizes["device_blocks"], PAGE_SIZE, HEADS, HEAD_DIM)  # Block 0 is for padding.
pools = {layer: {"k": torch.empty(shape), "v": torch.empty(shape)} for layer in range(LAYERS)}

with (
    TemporaryDirectory() as folder,
    closing(Worker(SPEC, buffers={"kv": pools}, store=f"disk://{folder}?size=16MiB", **sizes)) as worker,
    # With the scheduler in another process, link the index to a Mailbox, and carry its orders to the worker.
    Index(SPEC, worker, prefetch_policy="wait_complete", **sizes) as index,
):
    for emptied in ([], [], ["device"], ["device", "host"]):
        index.evict(emptied)
        generate(index, pools, PROMPT)
