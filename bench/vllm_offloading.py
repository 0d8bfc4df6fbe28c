"""Lets vLLM's own OffloadingConnector run on a CPU. Its scheduler, index and policies are untouched.

Only its CUDA copies are replaced, by the native copy that hicache uses, so neither side has the better one.
"""

import numpy as np
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from hicache.tiers._native import copy_plan
from hicache.tiers.memory.plans import BYTES, SOURCE, TARGET


class Spec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return Copier(np.zeros((self.num_chunks, self.kv_bytes_per_chunk), np.uint8))


class Copier(OffloadingWorker):
    def __init__(self, host):
        self._host, self._finished = host, []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        return self._copy(job_id, device_ptrs, dst_spec.block_ids, SOURCE, TARGET)

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        return self._copy(job_id, device_ptrs, src_spec.block_ids, TARGET, SOURCE)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Copies end before they return."""

    def _copy(self, job_id, device, chunks, device_column, host_column):
        table = np.zeros((len(device.ptrs), 7), np.int64)
        table[:, device_column], table[:, BYTES] = device.ptrs, device.sizes
        starts = self._host.ctypes.data + chunks.astype(np.int64) * self._host.strides[0]
        rest = table
        for blocks, layers in zip(device.group_block_counts, device.group_data_ref_counts, strict=True):
            group, rest = rest[: layers * blocks].reshape(layers, blocks, 7), rest[layers * blocks :]
            sizes = group[..., BYTES]
            group[..., host_column] = starts[:blocks] + np.cumsum(sizes, axis=0) - sizes
            starts = starts[blocks:]
        copy_plan(table, np.zeros((1, 1), np.int64), 1)
        self._finished.append(TransferResult(job_id, True))
        return True
