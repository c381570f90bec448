"""What differs between the releases of transformers and PyTorch. No other module compares their versions."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import NamedTuple

from autosplit.loaders.contract.versions import Version, with_changes
from autosplit.loaders.hf.families import GEMMA4_TYPES, QWEN3_5_TYPES
from autosplit.loaders.software import Software

LLAMA_LIKE = ("llama", "mistral", "mixtral", "qwen2")
_OTHERS = "every other model_type"


class Rotary(Enum):
    """Where the rotary tables of cosines and sines come from."""

    STORED = "every layer stores tables as long as the model's whole context"
    PER_LAYER = "every layer works them out in each pass"
    SHARED = "they are worked out once in each pass, and handed to the layers"


class TransformersRelease(NamedTuple):
    """The defaults are those of the oldest release."""

    # Loading
    warms_up: bool = False  # it reserves one block for all weights first (caching_allocator_warmup)
    nests_multimodal: bool = False  # multimodal models have an inner `model`, though their files keep the old names
    renames_neox_head: bool = False  # embed_out becomes lm_head
    joins_experts: bool = False  # all experts become one tensor, and run in one grouped matmul
    balances_by_largest_block: bool = False  # for max_memory. Before, it went by the size of a layer
    quantizes_through_gptqmodel: bool = False  # and no longer through AutoGPTQ, which does not import beside it
    runs_awq_in_fp16: bool = False  # even if the config says BF16 (AwqQuantizer.update_dtype)
    reads_rope_type: bool = False  # in rope_scaling, as Llama 3.1 has it
    lacks: tuple[str, ...] = (*QWEN3_5_TYPES, *GEMMA4_TYPES)  # model types that came later
    # Attention
    has_sdpa: bool = False
    has_attention_interface: bool = False  # a function for each kernel, in every family. It frees its own temporaries
    applies_windows: bool = False  # sliding layers get a mask of their own
    square_mask_in: tuple[str, ...] = ()  # these make a mask as wide as the whole context, however short the prompt
    boolean_masks: bool = False
    copies_for_masked_sdpa: bool = True  # a slice of the mask, and contiguous inputs
    leaves_keys_grouped: bool = False  # PyTorch gets them as they are, and not repeated for each query head
    repeats_wide_heads: bool = False  # except those that are too wide for its flash kernel
    packs_decoding_queries: bool = False  # for one token, the queries of a group become rows, and no keys are repeated
    rotary: Mapping[str, Rotary] = MappingProxyType({"gemma": Rotary.PER_LAYER, _OTHERS: Rotary.STORED})
    # The cache and the logits
    layers_return_cache: bool = True  # among their outputs, so hooks move it between cards
    holds_previous_cache: bool = True  # until the step ends, so for a moment the cache is there twice
    has_cache_layers: bool = False  # they copy the first keys, and extend keys and values one after the other
    trims_sliding_cache: bool = False
    keeps_all_logits: bool = True  # of the whole prompt, even in `generate`, and again in FP32
    # The model types whose every allocation was compared with this release's on the virtual cards.
    traced: tuple[str, ...] = ()

    def rotary_of(self, model_type: str) -> Rotary:
        return self.rotary.get(model_type, self.rotary[_OTHERS])


def _rotary(*, per_layer: str, shared: str = "") -> dict[str, object]:
    types = dict.fromkeys(per_layer.split(), Rotary.PER_LAYER) | dict.fromkeys(shared.split(), Rotary.SHARED)
    return {"rotary": {**types, _OTHERS: Rotary.STORED}}


# Each row has what changed with that release.
_CHANGES: dict[Version, dict[str, object]] = {
    (4, 36): {"has_sdpa": True, "layers_return_cache": False},
    (4, 38): {"square_mask_in": ("llama", "gemma"), "traced": LLAMA_LIKE},
    (4, 39): {"square_mask_in": (), "applies_windows": True, "traced": ()},
    (4, 41): _rotary(per_layer="gemma llama"),
    (4, 42): {"holds_previous_cache": False, **_rotary(per_layer="gemma llama mistral")},
    (4, 43): {"reads_rope_type": True, **_rotary(per_layer="gemma mistral", shared="llama")},
    (4, 45): {"keeps_all_logits": False, **_rotary(per_layer="gemma mistral", shared="llama qwen2")},
    (4, 48): {"has_attention_interface": True, "rotary": {_OTHERS: Rotary.SHARED}},
    (4, 50): {"warms_up": True},
    (4, 52): {"nests_multimodal": True},
    (4, 53): {"boolean_masks": True},
    (4, 54): {"leaves_keys_grouped": True},
    (4, 56): {"has_cache_layers": True},
    (5,): {
        "renames_neox_head": True,
        "joins_experts": True,
        "balances_by_largest_block": True,
        "quantizes_through_gptqmodel": True,
        "runs_awq_in_fp16": True,
        "copies_for_masked_sdpa": False,
        "trims_sliding_cache": True,
    },
    (5, 2): {"lacks": GEMMA4_TYPES},
    (5, 5): {"lacks": ("gemma4_unified",)},
    (5, 10): {"lacks": ()},
    (5, 13): {"repeats_wide_heads": True},
    (5, 27): {
        "packs_decoding_queries": True,
        "traced": (*LLAMA_LIKE, "qwen3", "qwen3_moe", "gemma2", *QWEN3_5_TYPES, *GEMMA4_TYPES),
    },
    (5, 28): {"traced": ()},
}
_TORCH_WITH_SDPA = (2, 1, 1)  # the first whose SDPA transformers uses
_TORCH_WITH_EXPANDABLE_SEGMENTS = (2, 2)
TORCH_WITH_GROUPED_KEYS = (2, 14)  # in its memory-efficient attention


def transformers_release(version: Version) -> TransformersRelease:
    return with_changes(TransformersRelease(), _CHANGES, version)


def torch_has_sdpa(software: Software) -> bool:
    """It takes an unknown release for a recent one."""
    return (software.version("torch") or _TORCH_WITH_SDPA) >= _TORCH_WITH_SDPA


def torch_fuses_grouped_keys(software: Software) -> bool:
    """Without its flash kernel. An unknown release counts as an older one, which needs far more memory."""
    return (software.version("torch") or ()) >= TORCH_WITH_GROUPED_KEYS


def torch_expands_segments(software: Software) -> bool:
    """It takes an unknown release for a recent one."""
    return (software.version("torch") or _TORCH_WITH_EXPANDABLE_SEGMENTS) >= _TORCH_WITH_EXPANDABLE_SEGMENTS
