"""One of SGLang's host pools, as pages of a `PageStore`: their scope, and where their bytes lie."""

import json
from importlib import metadata
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from hicache import InputError, Scope


class Pool:
    """`anchor` is the pool of full attention, and `config` SGLang's `HiCacheStorageConfig`."""

    def __init__(self, name: str, host: Any, anchor: Any, config: Any, identity: str) -> None:
        self._host = host
        try:
            sizes = self.spans(torch.zeros(l3_page_span(host), dtype=torch.int64), 1)[0][0, :, 1]
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"SGLang cannot lend the pages of its {name} pool in the layout {host.layout} ({error}); "
                "try --hicache-mem-layout page_first, or else one of its own backends"
            ) from error
        # Of a latent that all ranks hold alike, one rank writes and all read.
        own_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(host, MHATokenToKVPoolHost)
        shared = config.is_rank_replicated and name != PoolName.MAMBA and not own_draft
        descriptor = {
            "pool": [name, type(host).__name__, host.layout, getattr(host, "storage_format_tag", None)],
            "page": [anchor.page_size, sizes.tolist()],
            # All 8-bit floats are held as bytes. Only the end of the model's name tells them apart.
            "dtype": [config.model_name.rpartition("dtype_")[2], getattr(host, "dtype", None)],
            "state_dtype": getattr(host, "temporal_dtype", None),
            "layers": [getattr(anchor, "start_layer", None), config.pp_rank, config.pp_size],
            "heads": [None if shared else config.tp_rank, config.tp_size],
            "context": [config.attn_cp_rank, config.attn_cp_size],
        }
        namespace = f"sglang {metadata.version('sglang')}"
        self.scope = Scope(identity, json.dumps(descriptor, default=str).encode(), namespace)

    def buffers(self) -> list[torch.Tensor]:
        listed = getattr(self._host, "get_hybrid_pool_buffer", None)
        buffers = listed() if listed else [self._host.kv_buffer]
        return [buffer for buffer in buffers if buffer is not None and buffer.numel()]

    def spans(self, slots: torch.Tensor, pages: int) -> tuple[NDArray[np.int64], object]:
        """The spans of the pages at these slots, and something to hold for as long as they are used."""
        if len(slots) != pages * l3_page_span(self._host):
            raise InputError(f"got {len(slots)} slots for {pages} pages of {l3_page_span(self._host)}")
        meta, marks = self._host.get_page_buffer_meta(slots), None
        if meta is None:
            # A pool with no bytes of its own, which only anchors others. A byte marks each of its pages.
            marks = np.zeros(pages, np.uint8)
            meta = marks.ctypes.data + np.arange(pages), np.ones(pages)
        spans = np.array(meta, np.int64).reshape(2, pages, -1).transpose(1, 2, 0)
        return spans[:, spans[0, :, 1] > 0], marks
