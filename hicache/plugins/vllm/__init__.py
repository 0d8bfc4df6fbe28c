"""hicache as a KV connector of vLLM. See docs/vllm.md."""

from hicache.plugins import require_engine

require_engine("vllm", "0.35")

from hicache.plugins.vllm.connector import HiCacheConnector  # noqa: E402

__all__ = ["HiCacheConnector"]
