"""One of SGLang's host pools, as pages of a `PageStore`: their scope, and where their bytes lie."""

import functools
import json
from concurrent.futures import Future
from importlib import metadata
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from hicache import InputError, Scope


class Pool:
    """`anchor` is the pool of full attention, and `config` SGLang's `HiCacheStorageConfig`."""

    def __init__(self, name: str, host: Any, anchor: Any, config: Any, identity: Future[str]) -> None:
        self._host, self._identity = host, identity
        self._page_slots: int = getattr(host, "storage_page_span", None) or host.page_size
        try:
            sizes = self.spans(torch.zeros(self._page_slots, dtype=torch.int64), 1)[0][0, :, 1]
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"SGLang cannot lend the pages of its {name} pool in the layout {host.layout} ({error}); "
                "try --hicache-mem-layout page_first, or else one of its own backends"
            ) from error
        # Of a latent that all ranks hold alike, one rank writes and all read.
        own_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(host, MHATokenToKVPoolHost)
        replicated = getattr(config, "is_rank_replicated", config.is_mla_model)
        shared = replicated and name != PoolName.MAMBA and not own_draft
        descriptor = {
            "pool": [name, type(host).__name__, host.layout, getattr(host, "storage_format_tag", None)],
            "page": [anchor.page_size, sizes.tolist()],
            "dtype": [_kv_dtype(config), getattr(host, "dtype", None)],
            "state_dtype": getattr(host, "temporal_dtype", None),
            "layers": [getattr(anchor, "start_layer", None), config.pp_rank, config.pp_size],
            "heads": [None if shared else config.tp_rank, config.tp_size],
            "context": [config.attn_cp_rank, config.attn_cp_size],
        }
        self._descriptor = json.dumps(descriptor, default=str).encode()
        self._namespace = f"sglang {metadata.version('sglang')}"

    @functools.cached_property
    def scope(self) -> Scope:
        """Ask once the identity is known."""
        return Scope(self._identity.result(), self._descriptor, self._namespace)

    def buffers(self) -> list[torch.Tensor]:
        listed = getattr(self._host, "get_hybrid_pool_buffer", None)
        buffers = listed() if listed else [self._host.kv_buffer]
        return [buffer for buffer in buffers if buffer is not None and buffer.numel()]

    def spans(self, slots: torch.Tensor, pages: int) -> tuple[NDArray[np.int64], object]:
        """The spans of the pages at these slots, and something to hold for as long as they are used."""
        if len(slots) != pages * self._page_slots:
            raise InputError(f"got {len(slots)} slots for {pages} pages of {self._page_slots}")
        meta, marks = self._host.get_page_buffer_meta(slots), None
        if meta is None:
            # A pool with no bytes of its own, which only anchors others. A byte marks each of its pages.
            marks = np.zeros(pages, np.uint8)
            meta = marks.ctypes.data + np.arange(pages), np.ones(pages)
        spans = np.array(meta, np.int64).reshape(2, pages, -1).transpose(1, 2, 0)
        return spans[:, spans[0, :, 1] > 0], marks


def _kv_dtype(config: Any) -> str:
    """A host pool holds all 8-bit floats as bytes, so its own dtype does not tell them apart."""
    if metadata.version("sglang").startswith("0."):
        from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype

        # There the dtype follows from the model and --kv-cache-dtype, which the identity covers, and from
        # the 8-bit float that the GPU prefers.
        return str(fp8_dtype)
    return str(config.model_name.rpartition("dtype_")[2])
