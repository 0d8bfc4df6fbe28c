"""An engine that lets hicache own its KV memory. One prompt runs cold, and then from each tier."""

from tempfile import TemporaryDirectory

from toy_model import PROMPT, SPEC, generate

from hicache import HiCache

with (
    TemporaryDirectory() as folder,
    HiCache(
        SPEC,
        device_size="1024tok",
        host_size="4096tok",
        store=f"disk://{folder}?size=16MiB",
        prefetch_policy="wait_complete",  # This model is so small that recomputing could be faster.
    ) as cache,
):
    for emptied in ([], [], ["device"], ["device", "host"]):
        cache.evict(emptied)
        generate(cache, cache.buffers("kv"), PROMPT)
