"""What differs between ExLlamaV3's releases. No other module compares its versions."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from autosplit.common.units import MIB
from autosplit.loaders.contract.versions import Version, with_changes

MOST_STAGED_TOKENS = 65536  # _qc_staging_pages in triton_paged.py


class Staging(Enum):
    """How much of one layer's quantized cache is turned back into FP16 for attention."""

    WHOLE_CACHE = "all of it"
    POWER_OF_TWO = "all of it, or the context rounded up to a power of two if that is more"
    BOUNDED = "the context, up to MOST_STAGED_TOKENS"


class Release(NamedTuple):
    """The defaults are those of the oldest release."""

    needs_flash_attn: bool = True
    pinned_pool: int = 16 * MIB  # of system RAM, in stloader.cpp
    has_chunk_flag: bool = False  # its scripts take --chunk_size, and default to 4096
    caps_each_load: bool = False  # if not, a number caps the whole process, with any model that it already holds
    slab_limit: int = 0  # tensors up to this size are packed into slabs (ARENA_MAX_TENSOR in safetensors.py)
    returns_slabs: bool = False  # of a module that runs out of memory while it loads (abort_deferred_load)
    expands_segments: bool = False  # it turns on PyTorch's expandable segments by itself
    kept_free: int = 0  # by _load_autosplit, beyond the largest pass that it has measured
    bounds_experts: bool = False  # it runs quantized experts in batches, and its trial measures their worst routing
    rotates_inputs: bool = True  # into a copy, always. Later releases rotate the matrix instead for long inputs
    staging: Staging = Staging.WHOLE_CACHE
    stages_in_attention: bool = True  # it allocates the staged cache inside each attention
    holds_staging: bool = True  # it keeps a staged cache between passes, or a second one throughout the trial
    holds_attention_buffers: bool = True  # until the output has been projected

    def staged_tokens(self, context: int, cached: int) -> int:
        if self.staging is Staging.BOUNDED:
            return min(context, MOST_STAGED_TOKENS)
        if self.staging is Staging.POWER_OF_TWO:
            return max(cached, 1 << (context - 1).bit_length())
        return cached


# Each row has what changed with that release.
_CHANGES: dict[Version, dict[str, object]] = {
    (1,): {
        "needs_flash_attn": False,
        "pinned_pool": 128 * MIB,
        "stages_in_attention": False,
        "holds_attention_buffers": False,
    },
    (1, 4): {"rotates_inputs": False},
    (1, 4, 2): {"staging": Staging.POWER_OF_TWO},
    (1, 4, 5): {"caps_each_load": True, "slab_limit": 64 * MIB, "stages_in_attention": True, "holds_staging": False},
    (1, 4, 6): {"slab_limit": 16 * MIB},
    (1, 4, 8): {"expands_segments": True},
    (1, 4, 9): {"has_chunk_flag": True},
    (1, 5): {"kept_free": 256 * MIB, "bounds_experts": True},
    (1, 5, 3): {"returns_slabs": True},
    (1, 6): {"staging": Staging.WHOLE_CACHE},
    (1, 6, 5): {"staging": Staging.BOUNDED},
}


def release_of(version: Version) -> Release:
    return with_changes(Release(), _CHANGES, version)
