"""The mixers that keep a state of a fixed size."""

from __future__ import annotations

from autosplit.loaders.exllamav3.forward.chunk import Chunk
from autosplit.profiler.model.layers import Recurrent, StateSpace

_SCAN_TILE = 64  # of flash-linear-attention's chunked kernels
_MOST_SCANNED_ROWS = 2048  # _scan_sub_range in gated_delta_rule.py, where a release has it


def delta_net_pass(chunk: Chunk, delta: Recurrent) -> int:
    """GatedDeltaNet.forward."""
    trace, projections = chunk.trace, delta.projections
    is_fp32 = chunk.model.release.keeps_fp32_projection
    gates = []
    if fused := projections.find("in_proj_qkvz"):
        projected = chunk.linear(fused, 4)
        inputs, gates = chunk.fp16(delta.conv_width), [chunk.fp16(delta.value_width)]
        if is_fp32:
            gates.append(projected)
        else:
            trace.free(projected)
    elif delta.has_decay_for_each_channel:
        inputs = chunk.linear(projections.require("qkv"))
        gates = [chunk.fp32(delta.value_width), chunk.fp32(delta.key_width)]
        trace.free(chunk.fp32(delta.key_width))
    else:
        inputs = chunk.linear(projections.require("in_proj_qkv"), 4 if is_fp32 else 2)
        gates = [chunk.linear(projections.require("in_proj_z"), 4)]
    convolved = chunk.fp16(delta.conv_width)
    if is_fp32:
        gates.append(inputs)
    else:
        trace.free(inputs)
    scan = [trace.allocate(size) for size in _scan_sizes(chunk, delta)]
    result = chunk.fp16(delta.value_width)
    trace.free(convolved, *scan)
    values = 2 * chunk.rows * delta.value_width
    normed = trace.replace(trace.replace(result, values), values)
    if not is_fp32:
        trace.free(*gates)
    output = chunk.linear(projections.require("o"), 4)
    trace.free(normed, *(gates if is_fp32 else ()))
    return output


def _scan_sizes(chunk: Chunk, delta: Recurrent) -> list[int]:
    """chunk_gated_delta_rule, or chunk_kda."""
    rows = chunk.rows if chunk.worst else min(chunk.rows, _MOST_SCANNED_ROWS)
    keys, values = 2 * rows * delta.key_width, 2 * rows * delta.value_width
    state, tile_states = 4 * delta.state_elements, 2 * -(-rows // _SCAN_TILE) * delta.state_elements
    tile_scores, decayed_keys = (2 * rows * delta.value_heads * width for width in (_SCAN_TILE, delta.key_dim))
    sizes = [state, keys, keys, values, keys, keys, tile_scores, decayed_keys, values, tile_states, state, values]
    if delta.has_decay_for_each_channel:  # the summed decay in FP32, the queries' scores, and keys decayed once more
        sizes += [2 * keys, tile_scores, keys]
    return sizes


def state_space_pass(chunk: Chunk, mamba: StateSpace) -> int:
    """Mamba2.forward. Each head gets its own copy of its group's B and C, and the skip connection is added in FP32."""
    trace, in_proj = chunk.trace, mamba.projections.require("in_proj")
    projected = chunk.linear(in_proj, 4)
    if (unpadded := mamba.inner_width + mamba.conv_width + mamba.heads) != in_proj.outputs:
        projected = trace.replace(projected, 4 * chunk.rows * unpadded)
    convolved = chunk.fp16(mamba.conv_width)
    for _ in ("transposed", "convolved"):
        convolved = trace.replace(convolved, 2 * chunk.rows * mamba.conv_width)
    held = [projected, convolved]
    scan = [chunk.fp16(width) for width in (*[mamba.heads * mamba.state_dim] * 2, mamba.inner_width)]
    tile_states = trace.allocate(2 * -(-chunk.rows // _SCAN_TILE) * mamba.state_elements)
    scan += [trace.allocate(4 * mamba.state_elements), chunk.fp16(mamba.inner_width)]
    trace.free(tile_states)
    scan += [chunk.fp16(mamba.inner_width), *(chunk.fp32(mamba.inner_width) for _ in range(3))]
    trace.free(*scan)
    held += [chunk.fp16(mamba.inner_width), chunk.fp32(mamba.inner_width), chunk.fp16(mamba.inner_width)]
    output = chunk.linear(mamba.projections.require("o"), 4)
    trace.free(*held)
    return output
