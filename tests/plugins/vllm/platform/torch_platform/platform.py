import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.parallel_config.worker_cls = "torch_platform.kernels.CPUWorker"
        super().check_and_update_config(vllm_config)
        # Back to vLLM's default. Spawned, each process would repeat the same slow imports.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    @classmethod
    def get_cpu_architecture(cls):
        """On x86, vLLM would insist on Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""
