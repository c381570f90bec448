"""Installs the stand-ins right after a program first imports torch, whenever that is."""

import importlib.util
import os
import sys
from pathlib import Path


def install():
    import torch

    sys.path.insert(0, str(Path(__file__).parent.parent))
    import standins
    from values import SmallValues

    del sys.path[0]
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN is not simulated
    standins.exllama()
    standins.exllamav2()
    if os.environ.get("VGPU_FLASH_ATTN"):
        standins.flash_attn()
    SmallValues().__enter__()


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        if spec := importlib.util.find_spec(name):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), install())
        return spec


sys.meta_path.insert(0, AfterTorch())
