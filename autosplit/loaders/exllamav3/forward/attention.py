"""The kinds of attention."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.common.units import MIB, next_power_of_two, round_up
from autosplit.loaders.exllamav3.forward.chunk import Chunk
from autosplit.profiler.model.layers import Attention, Compressed, Indexer, Latent, Matrix

# paged_attn_triton_prefill
_SPLIT_KEYS_FROM, _MOST_SPLITS, _MOST_PARTIAL_BYTES, _QUERY_TILE = 8192, 8, 128 * MIB, 128
_LATENT_TILE, _LATENT_QUERY_STEP = 4096, 2048  # mla_attn_triton_prefill_mha
_MOST_STAGED_ENTRIES = 1 << 20  # _dsa_qc_stage_max_entries
_SCORED_ROWS = 256 + 16  # at a time: SCORE_SLAB in dsv4.py, and a remainder that is too short to go by itself


def partial_results(chunk: Chunk, attention: Attention) -> int:
    """The bytes of attention over one part of the keys, in FP32, with heads padded to a power of two."""
    size = attention.head_dim or chunk.model.dimensions.head_dim
    heads = attention.projections.require("o").inputs // size
    return 4 * round_up(chunk.rows, _QUERY_TILE) * heads * next_power_of_two(size)


def index_width(indexer: Indexer) -> int:
    """The bytes of one row's chosen entries, with room for the tokens that do not fill a pool yet."""
    return 4 * round_up(indexer.top_k + indexer.pool, 32)


def scores_bytes(chunk: Chunk, indexer: Indexer) -> int:
    """DSV4Attention._indexer_topk scores every entry of the cache."""
    rows = min(chunk.rows, _SCORED_ROWS) if chunk.model.release.scores_in_parts else chunk.rows
    return 2 * rows * next_power_of_two(chunk.keys // indexer.pool)


def attention_pass(chunk: Chunk, attention: Attention, staging: Sequence[int]) -> int:
    """Attention.decode_flash_attn, and the same in SlidingAttention."""
    trace, family, projections = chunk.trace, chunk.model.family, attention.projections
    q_proj, o_proj = projections.require("q"), projections.require("o")
    held = []
    if indexer := attention.indexer:
        held.append(chunk.scratch(indexer.heads * indexer.head_dim, 2))
    queries = chunk.linear(q_proj)
    if q_proj.outputs >= 2 * o_proj.inputs:  # it makes a gate too, and the two are then copied apart
        held += [chunk.fp16(o_proj.inputs), chunk.fp16(o_proj.inputs)]
        trace.free(queries)
    else:
        held.append(queries)
    held += [chunk.linear(matrix) for name, matrix in projections.entries if name not in ("q", "o")]
    if chunk.worst and family.value_norm:
        held.append(chunk.fp16(attention.kv_width))
    held.append(chunk.fp16(o_proj.inputs))
    buffers = [trace.allocate(size) for size in (*staging, *_kernel_buffers(chunk, attention))]
    if chunk.model.release.holds_attention_buffers:
        held += buffers
    else:
        trace.free(*buffers)
    output = _output(chunk, o_proj)
    trace.free(*held)
    return output


def _kernel_buffers(chunk: Chunk, attention: Attention) -> list[int]:
    if not chunk.worst or attention.window:
        return []
    if attention.indexer:
        return [chunk.rows * index_width(attention.indexer)]
    sizes = []
    if chunk.keys >= _SPLIT_KEYS_FROM:
        one = partial_results(chunk, attention)
        partials = max(one, min(_MOST_SPLITS * one, _MOST_PARTIAL_BYTES))
        sizes = [partials, 2 * partials // chunk.model.dimensions.head_dim]
    if chunk.before_ampere:  # sdpa_prefill_paged gathers scattered pages, and joins its results from parts
        gathered = 0 if chunk.staged else 2 * chunk.keys * attention.kv_width
        result = 2 * chunk.rows * attention.projections.require("o").inputs
        return max(sizes, [gathered, gathered, result, result], key=sum)
    return sizes


def latent_pass(chunk: Chunk, latent: Latent) -> int:
    """MLAttention._attend. With an indexer, only a prompt's first tokens are read without it."""
    trace, heads, projections = chunk.trace, chunk.model.dimensions.heads, latent.projections
    if q_down := projections.find("q_a_proj"):
        held = [trace.replace(chunk.linear(q_down), 2 * chunk.rows * q_down.outputs)]
        held.append(chunk.linear(projections.require("q_b_proj")))
    else:
        held = [chunk.linear(projections.require("q"))]
    held.append(chunk.linear(projections.require("kv_a_proj_with_mqa")))
    held += [chunk.fp16(latent.rank), chunk.fp16(heads * latent.rope_dim)]
    if latent.indexer and chunk.keys > latent.indexer.top_k and chunk.worst:
        trace.free(*_sparse_latent(chunk, latent, latent.indexer))
    tiles = []
    if not latent.indexer or chunk.rows <= latent.indexer.top_k:
        tiles = _expanded_keys(chunk, latent)
    held.append(chunk.fp16(heads * latent.value_dim))
    trace.free(*tiles)
    output = _output(chunk, projections.require("o"))
    trace.free(*held)
    return output


def _expanded_keys(chunk: Chunk, latent: Latent) -> list[int]:
    """One tile of keys and values for every head, and the running result."""
    heads = chunk.model.dimensions.heads
    widths = (latent.rank, latent.rope_dim, heads * latent.key_dim, heads * latent.value_dim)
    tiles = [chunk.trace.allocate(2 * _LATENT_TILE * width) for width in widths]
    return [*tiles, chunk.trace.allocate(4 * heads * round_up(chunk.rows, _LATENT_QUERY_STEP) * (latent.value_dim + 2))]


def _sparse_latent(chunk: Chunk, latent: Latent, indexer: Indexer) -> list[int]:
    """The queries and the result stay in the latent space."""
    width = chunk.model.dimensions.heads * latent.rank
    held = [chunk.fp16(width), chunk.trace.allocate(chunk.rows * index_width(indexer)), chunk.fp16(width)]
    return [*held, _staged_entries(chunk, 1, latent.rank + latent.rope_dim)]


def _staged_entries(chunk: Chunk, ratio: int, width: int) -> int:
    """_stage_packed_pool turns all of a quantized cache back into FP16."""
    entries = min(next_power_of_two(chunk.keys // ratio), chunk.cache.quantized_tokens // ratio, _MOST_STAGED_ENTRIES)
    return chunk.trace.allocate(2 * entries * width)


def compressed_pass(chunk: Chunk, mixer: Compressed) -> int:
    """DSV4Attention._forward_cached_one. The output is projected in groups of heads, and then once more."""
    trace, projections = chunk.trace, mixer.projections
    q_down, q_up, o_proj = (projections.require(name) for name in ("wq_a", "wq_b", "wo_b"))
    held = [trace.replace(chunk.linear(q_down), 2 * chunk.rows * q_down.outputs), chunk.linear(q_up)]
    held.append(chunk.linear(projections.require("wkv")))
    if (indexer := mixer.indexer) and chunk.worst:
        queries = chunk.fp16(indexer.heads * indexer.head_dim)
        held.append(trace.allocate(chunk.rows * index_width(indexer)))
        trace.free(trace.allocate(scores_bytes(chunk, indexer)), queries)
    held.append(chunk.fp16(q_up.outputs))
    if mixer.ratio and chunk.worst:
        trace.free(_staged_entries(chunk, mixer.ratio, mixer.head_dim))
    held.append(trace.replace(chunk.fp16(o_proj.inputs), 2 * chunk.rows * o_proj.inputs))
    output = _output(chunk, o_proj)
    trace.free(*held)
    return output


def _output(chunk: Chunk, o_proj: Matrix) -> int:
    return chunk.linear(o_proj, 4 if chunk.worst and not chunk.model.family.fp16_attention_output else 2)
