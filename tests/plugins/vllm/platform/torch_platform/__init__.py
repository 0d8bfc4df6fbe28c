"""A vLLM platform for tests: the makers' CUDA wheel runs on a CPU, with its native kernels redone in torch.

vLLM finds it by the entry point beside this folder. It samples greedily. For drafts, see ../../drafts.py.
"""


def choose():
    return "torch_platform.platform.TorchPlatform"
