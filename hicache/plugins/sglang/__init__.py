"""A storage backend for SGLang's hierarchical cache. See docs/sglang.md."""

from hicache.plugins import require_engine

require_engine("sglang", "1.0")

from hicache.plugins.sglang.backend import Backend  # noqa: E402

__all__ = ["Backend"]
