"""Which kernel PyTorch's scaled_dot_product_attention selects (select_sdp_backend in ATen's sdp_utils.cpp)."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from autosplit.memory import kernels


class SdpaKernel(Enum):
    FLASH = "flash"
    EFFICIENT = "memory-efficient"
    MATH = "unfused, in memory that grows with the square of the prompt"


class FusedKernels(NamedTuple):
    """Those that exist for the cards, the platform and the model's type of number."""

    flash: bool  # from Ampere on, in 16 bits, and not on Windows
    efficient: bool  # in BF16 only from Ampere on
    efficient_takes_groups: bool  # keys with fewer heads than the queries

    def select(self, head_dim: int, *, masked: bool, grouped: bool) -> SdpaKernel:
        if self.flash and not masked and head_dim <= kernels.LARGEST_FLASH_HEAD:
            return SdpaKernel.FLASH
        if self.efficient and head_dim % kernels.ALIGNMENT == 0 and (self.efficient_takes_groups or not grouped):
            return SdpaKernel.EFFICIENT
        return SdpaKernel.MATH
