"""The buffers that the layers on a card share, mostly through g_tensor_cache.

Each has a key, and layers that ask for the same key get the same buffer.
"""

from __future__ import annotations

from collections.abc import Hashable

from autosplit.common.units import MIB, next_power_of_two
from autosplit.loaders.exllamav3.families import Intermediates
from autosplit.loaders.exllamav3.forward.attention import index_width
from autosplit.loaders.exllamav3.forward.feed_forward import FUSED_ROWS
from autosplit.loaders.exllamav3.settings import CardSetup, V3Model
from autosplit.loaders.exllamav3.shapes import Layer
from autosplit.profiler.model.layers import Attention, Compressed, Dense, Latent

Buffers = dict[Hashable, int]  # bytes, by key

_EXPERT_ROWS = 32  # TEMP_ROWS_GRAPH in block_sparse_mlp.py
_MULTIPROCESSORS_PER_EXPERT = 8  # exl3_moe_max_concurrency
_STREAMING_SLOT = 32 * MIB  # wslot_size in moe_cpu_host.py
_MOST_STEP_TOKENS, _MOST_STEP_ROWS = 16, 8 * 16  # MAX_QLEN and MAX_R in bc_attn.py
_WAVES, _ROWS_PER_BLOCK = 2, 16  # of the kernel that splits the keys in a step
_SPARSE_SPLITS = 16  # DSA_N_SPLITS
_TOP_K_WORKSPACE = 4 * 16 * 32 * (2 * 4096 + 1)  # dsa_topk_ws
# dsa_stile, in which an indexer scores some rows against a tile of the cache
_QWEN_SCORE_TILE, _LATENT_SCORE_TILE = 4 * 1024 * 8192, 2 * 256 * 32768


def load_buffers(model: V3Model, layer: Layer, setup: CardSetup) -> Buffers:
    """What `load_local` and `autosplit_prepare` make, and what stays."""
    buffers: Buffers = {}
    if (mlp := layer.mlp) and mlp.up.quantized:
        intermediates = (layer.expert and model.family.shared_expert) or model.family.mlp
        item = 2 if intermediates is Intermediates.IN_PLACE else 4  # a family that names no type gets FP32 here
        row = (model.dimensions.hidden + mlp.width) * item + 2 * mlp.width
        buffers["mlp", mlp.width] = 2 * model.release.step_rows * row
    if expert := layer.expert:
        sizes = (_streaming_buffers if layer.experts_in_ram else _expert_buffers)(model, expert, setup.multiprocessors)
        buffers |= {("experts", layer.experts_in_ram, index, expert.width): size for index, size in enumerate(sizes)}
    if isinstance(layer.mixer, Attention) and layer.indexer:  # it keeps those for the largest step
        buffers |= _attention_step(model, layer.mixer, setup, _MOST_STEP_ROWS)
    return buffers | _score_tile(layer)


def trial_buffers(model: V3Model, layer: Layer, setup: CardSetup) -> Buffers:
    """What the trial has beside those, and gives back when the load is over."""
    buffers: Buffers = {}
    if isinstance(layer.mixer, Latent) and model.release.prepares_steps:
        buffers |= _latent_step(model, layer.mixer, setup, _MOST_STEP_ROWS)
    if layer.indexer and not isinstance(layer.mixer, Attention):  # the choices of its own pass, and of a full cache's
        buffers |= dict.fromkeys(["choices", "choices of a full cache"], setup.chunk * index_width(layer.indexer))
    return buffers


def first_use_bytes(model: V3Model, layer: Layer, setup: CardSetup) -> int:
    """Those that are made inside the pass that the trial measures, which therefore counts them twice."""
    choices = trial_buffers(model, layer, setup).get("choices", 0)
    return sum(_score_tile(layer).values()) + 2 * choices


def step_buffers(model: V3Model, layer: Layer, setup: CardSetup, rows: int) -> Buffers:
    """What generating tokens adds, with up to so many rows in a step."""
    mixer, rows = layer.mixer, min(rows, _MOST_STEP_ROWS)
    buffers: Buffers = {"top k": _TOP_K_WORKSPACE} if layer.indexer else {}
    # They are rounded up to a power of two, and every size that a step has asked for is kept.
    for size in {min(1 << power, rows) for power in range(rows.bit_length() + 1)}:
        if isinstance(mixer, Attention):
            buffers |= _attention_step(model, mixer, setup, size)
        elif isinstance(mixer, Latent):
            buffers |= _latent_step(model, mixer, setup, size)
        elif isinstance(mixer, Compressed):
            buffers |= _sparse_step(model, mixer, setup, max(size, _MOST_STEP_TOKENS))
    return buffers


def _score_tile(layer: Layer) -> Buffers:
    if not layer.indexer or isinstance(layer.mixer, Compressed):
        return {}
    return {"score tile": _QWEN_SCORE_TILE if isinstance(layer.mixer, Attention) else _LATENT_SCORE_TILE}


def _rounded(**sizes: int) -> Buffers:
    """get_bucketed."""
    return {(name, next_power_of_two(size)): next_power_of_two(size) for name, size in sizes.items()}


def _inputs_and_partials(model: V3Model, o_inputs: int, head_dim: int, setup: CardSetup, rows: int) -> Buffers:
    """Copies of the inputs, and a partial result in FP32 for every block of split keys. More rows widen the blocks."""
    hidden = model.dimensions.hidden
    inputs = 2 * _MOST_STEP_ROWS * max(2 * o_inputs, 3 * hidden)
    block = _ROWS_PER_BLOCK if rows == 1 else 2 * _ROWS_PER_BLOCK
    return {("inputs", inputs): inputs} | _rounded(partials=4 * _WAVES * setup.multiprocessors * block * head_dim)


def _attention_step(model: V3Model, mixer: Attention, setup: CardSetup, rows: int) -> Buffers:
    """bc_attn.py."""
    width = mixer.projections.require("o").inputs
    buffers = _inputs_and_partials(model, width, mixer.head_dim or model.dimensions.head_dim, setup, rows)
    buffers |= _rounded(queries=2 * rows * width, gates=4 * rows * width, result=2 * rows * width)
    if indexer := mixer.indexer:
        buffers |= _rounded(scores=4 * rows * setup.cache.tokens // indexer.pool, choices=rows * index_width(indexer))
    return buffers


def _latent_step(model: V3Model, mixer: Latent, setup: CardSetup, rows: int) -> Buffers:
    """bc_mla.py. The queries and the result each pass through the latent space."""
    width, latent = mixer.projections.require("o").inputs, model.dimensions.heads * mixer.rank
    buffers = _inputs_and_partials(model, width // 2, mixer.rank, setup, rows)
    buffers |= _rounded(queries=2 * rows * model.dimensions.heads * (mixer.key_dim + mixer.rope_dim))
    buffers |= _rounded(latent_queries=2 * rows * latent, latent_result=2 * rows * latent, result=2 * rows * width)
    return buffers | (_sparse_step(model, mixer, setup, rows) if mixer.indexer else {})


def _sparse_step(model: V3Model, mixer: Latent | Compressed, setup: CardSetup, rows: int) -> Buffers:
    """bc_mla.py and bc_dsa.py split every row's chosen entries, with a partial result in FP32 for each part."""
    width = mixer.rank if isinstance(mixer, Latent) else mixer.head_dim
    buffers = _rounded(sparse_partials=4 * rows * model.dimensions.heads * _SPARSE_SPLITS * width)
    if indexer := mixer.indexer:
        buffers |= _rounded(scores=2 * rows * setup.cache.tokens // indexer.pool, choices=rows * index_width(indexer))
    return buffers


def _expert_buffers(model: V3Model, expert: Dense, multiprocessors: int) -> list[int]:
    hidden, width = expert.up.inputs, expert.width
    rows = max(2 * _EXPERT_ROWS, model.release.step_rows * model.dimensions.active_experts)
    sizes = [rows * 8 * (hidden + width)]  # moe1_*
    if expert.up.quantized:
        sizes.append(2 * hidden * width)  # dq_temp
    if expert.up.quantized and not expert.up.bias:  # moe2_*
        sizes += _fused_buffers(expert, multiprocessors, FUSED_ROWS)
    return sizes


def _streaming_buffers(model: V3Model, expert: Dense, multiprocessors: int) -> list[int]:
    """MoeCpuHost._device_buffers. Whether it needs the second pair of slots depends on the processor."""
    sizes = [_STREAMING_SLOT] * model.release.streaming_slots + [2 * expert.up.inputs * expert.width]
    return sizes if expert.up.bias else sizes + _fused_buffers(expert, multiprocessors, model.release.streamed_rows)


def _fused_buffers(expert: Dense, multiprocessors: int, rows_of_one: int) -> list[int]:
    rows = multiprocessors // _MULTIPROCESSORS_PER_EXPERT * rows_of_one
    return [2 * rows * expert.up.inputs] * 2 + [2 * rows * expert.width] * 2
