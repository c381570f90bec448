"""What each kind of layer keeps in ExLlamaV3 beside its weights: its cache, and buffers that a card's layers share."""

from __future__ import annotations

from autosplit.common.units import PAGE_TOKENS, round_up
from autosplit.loaders.exllamav3 import cache_bits
from autosplit.loaders.exllamav3.settings import CacheSize, V3Model
from autosplit.profiler.model.layers import Attention, Dense, Latent, LayerShape, Recurrent

SCALE_GROUP = 32  # elements of a quantized cache that share an FP16 scale
_DECODE_ROWS = 8  # MAX_BSZN: up to this many rows, a step runs in buffers that were made at the load
_RING_SURPLUS = 2 * PAGE_TOKENS  # sliding_window_overp
_EXPERT_ROWS, _FUSED_ROWS = 32, 256  # TEMP_ROWS_GRAPH and FUSED_ROWS_WIDE in block_sparse_mlp.py
_MULTIPROCESSORS_PER_EXPERT = 8  # exl3_moe_max_concurrency
_ATTENTION_ROWS = 8 * 16  # MAX_R in bc_attn.py
_WAVES, _ROWS_PER_BLOCK = 2, 16  # of the kernel that splits the keys while decoding


def paged_width(shape: LayerShape) -> int:
    """The width of the layer's keys if they are in the paged cache, and otherwise 0."""
    return shape.mixer.kv_width if isinstance(shape.mixer, Attention) and not shape.mixer.window else 0


def cache_tensors(shape: LayerShape, size: CacheSize) -> list[int]:
    """The `alloc` methods in cache/, sliding_attn.py and gated_delta_net.py."""
    mixer, (key_bits, value_bits) = shape.mixer, cache_bits(size.type)

    def paged(width: int, bits: int) -> list[int]:
        elements = size.tokens * width
        return [2 * elements] if bits == 16 else [elements * bits // 8, 2 * elements // SCALE_GROUP]

    if isinstance(mixer, Attention) and mixer.window:  # a ring for each sequence, always in FP16
        return [2 * size.state_slots * round_up(mixer.window + _RING_SURPLUS, PAGE_TOKENS) * mixer.kv_width] * 2
    if isinstance(mixer, Attention):
        return sorted(paged(mixer.kv_width, key_bits) + paged(mixer.kv_width, value_bits), reverse=True)
    if isinstance(mixer, Latent):
        return [*paged(mixer.rank, key_bits), 2 * size.tokens * mixer.rope_dim]
    if isinstance(mixer, Recurrent):
        return [
            2 * size.state_slots * mixer.conv_width * (mixer.conv_kernel + size.draft_tokens),
            4 * size.state_slots * mixer.state_elements,  # two states in FP16, or one in FP32
            2 * size.state_slots * mixer.conv_width * (1 + size.draft_tokens),  # inputs, to undo wrong guesses
        ]
    return []


def shared_buffers(model: V3Model, shape: LayerShape, multiprocessors: int) -> dict[tuple[str, int], int]:
    """What `load_local` takes from g_tensor_cache. Layers that ask for the same key share one buffer."""
    buffers = {}
    if (mlp := shape.mlp) and mlp.up.quantized:
        item = 4 if model.family.fp32_mlp else 2
        buffers["mlp", mlp.width] = 2 * _DECODE_ROWS * ((model.dimensions.hidden + mlp.width) * item + 2 * mlp.width)
    if shape.expert:
        sizes = _expert_buffers(model, shape.expert, multiprocessors)
        buffers |= {(f"experts {index}", shape.expert.width): size for index, size in enumerate(sizes)}
    return buffers


def decode_buffers(model: V3Model, shape: LayerShape, multiprocessors: int) -> int:
    """bc_attn.py and bc_mla.py: copies of the inputs, and a partial result in FP32 for every block of split keys."""
    if shape.mixer is None:
        return 0
    width = max(model.dimensions.hidden, shape.mixer.projections.require("o").inputs)
    head = shape.mixer.rank if isinstance(shape.mixer, Latent) else model.dimensions.head_dim
    partials = 4 * _WAVES * multiprocessors * _ROWS_PER_BLOCK * head
    if isinstance(shape.mixer, Latent):  # autosplit_prepare sizes three more buffers for the most rows
        partials += 3 * 2 * _ATTENTION_ROWS * model.dimensions.heads * head
    return 4 * _ATTENTION_ROWS * width + (1 << (partials - 1).bit_length())


def _expert_buffers(model: V3Model, expert: Dense, multiprocessors: int) -> list[int]:
    hidden, width = expert.up.inputs, expert.width
    rows = max(2 * _EXPERT_ROWS, _DECODE_ROWS * model.dimensions.active_experts)
    sizes = [rows * 8 * (hidden + width)]  # moe1_*
    if expert.up.quantized:
        sizes.append(2 * hidden * width)  # dq_temp
    if expert.up.quantized and not expert.up.bias:  # moe2_*
        rows = multiprocessors // _MULTIPROCESSORS_PER_EXPERT * _FUSED_ROWS
        sizes += [2 * rows * hidden] * 2 + [2 * rows * width] * 2
    return sizes
