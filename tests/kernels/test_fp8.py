"""The programs' own e4m3, in the interpreter, against torch's."""

import pytest
import torch

from hicache.engine.execution import attention as plain
from hicache.engine.execution.batch import FP8, Batch
from hicache.engine.execution.kernels import attention, write
from hicache.engine.execution.kernels.check import MadeUpStep
from tests.kernels.cases import CASES, attend, check

pytestmark = pytest.mark.kernels

EVERY_CODE = torch.arange(256, dtype=torch.uint8).view(FP8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_number_of_16_bits_is_written_with_the_bits_that_torch_gives(kernels, dtype):
    numbers = torch.arange(1 << 16).to(torch.int16).view(dtype).view(1, 1, -1)
    step, results = MadeUpStep.of([1], [1], 1, torch.device("cpu")), []
    for function in (write.write_pages, plain.write_pages):
        pools = torch.zeros(2, 1, 1, 1, 1 << 16, dtype=FP8)
        function(numbers, numbers, *pools, step, Batch(step, [1], [1], {}, None), (1.0, 0.3))
        results.append(pools.flatten(1))
    is_nan = numbers.flatten().isnan()
    assert torch.equal(*(result.view(torch.uint8)[:, ~is_nan] for result in results))
    for result in results:
        assert torch.equal(result.float().isnan(), is_nan.expand(2, -1))  # What is too large saturates.


def test_a_gpu_without_the_type_reads_every_code(kernels, monkeypatch):
    monkeypatch.setattr(attention, "_describe", lambda device: attention.Gpu(8, 4))
    step = MadeUpStep.of([1], [1], 1, torch.device("cpu"))
    keys, values = torch.zeros(1, 1, 1, 16, dtype=FP8), EVERY_CODE.view(1, 1, 1, -1)
    result = attend(attention.paged_attention, torch.zeros(1, 1, 16), keys, values, step, scales=(1.0, 2.0))
    torch.testing.assert_close(result.flatten(), 2 * EVERY_CODE.float(), atol=0, rtol=0, equal_nan=True)
    check("cpu", **CASES["fp8_and_all_else"])
