"""A whole block. The caller allocates the hidden state, which is FP32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autosplit.loaders.exllamav3.cache import paged_width
from autosplit.loaders.exllamav3.forward.attention import attention_pass, compressed_pass, latent_pass
from autosplit.loaders.exllamav3.forward.chunk import MOST_ROWS_AT_ONCE, Chunk
from autosplit.loaders.exllamav3.forward.feed_forward import experts_pass, mlp_pass
from autosplit.loaders.exllamav3.forward.recurrent import delta_net_pass, state_space_pass
from autosplit.loaders.exllamav3.shapes import Layer, NgramLayer, V3Mixer
from autosplit.memory.trace import NO_TENSOR
from autosplit.profiler.model.layers import Attention, Compressed, Latent, Matrix, Recurrent

LAYERS_TO_SETTLE = 4  # after so many equal layers, the next ones reuse the same blocks
_NGRAM_ROWS = 1024  # _ple_sub_range


def layers_pass(chunk: Chunk, layers: Sequence[Layer | NgramLayer]) -> None:
    """Where a layer's output stays until the next layer is done (`resid_pending`), the next output lands elsewhere.

    For a few layers, each output then pushes the MLP's large tensors further back.
    """
    trace, model = chunk.trace, chunk.model
    defers = model.release.defers_residual and model.adds_outputs_in_norms
    held, earlier_output = [], NO_TENSOR
    if defers and any(map(_has_experts, layers)):  # room for their output, wherever their routing puts it
        held.append(chunk.fp32(chunk.hidden))
    for layer in layers:
        output = layer_output(chunk, layer)
        trace.free(earlier_output)
        if defers and not _has_experts(layer):
            earlier_output = output
        else:
            trace.free(output)
            earlier_output = NO_TENSOR
    trace.free(earlier_output, *held)


def _has_experts(layer: Layer | NgramLayer) -> bool:
    return isinstance(layer, Layer) and layer.expert is not None


def layer_pass(chunk: Chunk, layer: Layer | NgramLayer) -> None:
    """TransformerBlock.forward."""
    chunk.trace.free(layer_output(chunk, layer))


def layer_output(chunk: Chunk, layer: Layer | NgramLayer) -> int:
    """The same pass, but the output of its feed-forward block stays, for the next layer to add to the state."""
    if not chunk.worst and chunk.rows > MOST_ROWS_AT_ONCE:
        chunk = replace(chunk, rows=MOST_ROWS_AT_ONCE)
    if isinstance(layer, NgramLayer):
        _ngram_pass(chunk, layer)
        return NO_TENSOR
    trace, model = chunk.trace, chunk.model
    staging = [2 * chunk.staged * paged_width(layer)] * 2  # keys and values
    held = []
    if chunk.worst and model.release.holds_staging:
        held = [trace.allocate(size) for size in staging]
        staging = staging if model.release.stages_in_attention else []
    if layer.mixer:
        normed = _normed_state(chunk)
        output = _mixer_pass(chunk, layer.mixer, staging)
        trace.free(normed)
        if chunk.worst and model.adds_outputs_in_norms:
            held.append(output)
        else:
            trace.free(output)
    if layer.mlp or layer.expert:
        held.append(_normed_state(chunk))
    output = NO_TENSOR
    if layer.expert:
        held += experts_pass(chunk, layer.expert, in_ram=layer.experts_in_ram)
    if layer.mlp:
        intermediates = (layer.expert and model.family.shared_expert) or model.family.mlp
        output = mlp_pass(chunk, layer.mlp, intermediates, layer.int8_roles)
    trace.free(*held)
    return output


def head_pass(chunk: Chunk, head: Matrix, logit_rows: int) -> None:
    normed = _normed_state(chunk)
    chunk.trace.free(replace(chunk, rows=logit_rows).linear(head), normed)


def prediction_input_pass(chunk: Chunk) -> int:
    """The first module of an MTP head. It joins the model's last state to the embedding of the next token."""
    trace, hidden, streams = chunk.trace, chunk.hidden, chunk.model.dimensions.streams
    if chunk.model.family.gated_residuals:  # Qwen4ExpMTPInputLayer works on every stream, partly in FP32
        held = [chunk.fp32(streams * hidden), chunk.fp32(streams * hidden), chunk.fp16(streams * hidden)]
        held += [chunk.fp16(hidden), chunk.fp32(streams * hidden), chunk.fp32(hidden)]
        state = chunk.fp32(streams * hidden)
    else:
        held = [chunk.fp16(hidden), trace.replace(chunk.fp16(hidden), 4 * chunk.rows * hidden)]
        state = chunk.linear(Matrix(2 * hidden, hidden, quantized=True), 4)
    trace.free(*held)
    return state


def _normed_state(chunk: Chunk) -> int:
    """Several streams are first mixed into one."""
    if chunk.model.dimensions.streams == 1 or not chunk.worst:
        return chunk.fp16(chunk.hidden)
    mixed = chunk.scratch(chunk.hidden, 2)
    if chunk.model.family.gated_residuals:  # their mixing norms too
        if chunk.before_ampere:  # it has no kernel there, and PyTorch makes the normed streams, gates and their product
            streams = chunk.model.dimensions.streams * chunk.hidden
            chunk.trace.free(chunk.fp16(streams), chunk.fp16(streams), *[chunk.fp32(streams) for _ in range(3)])
        return mixed
    return chunk.trace.replace(mixed, 2 * chunk.rows * chunk.hidden)


def _mixer_pass(chunk: Chunk, mixer: V3Mixer, staging: list[int]) -> int:
    if isinstance(mixer, Attention):
        return attention_pass(chunk, mixer, staging)
    if isinstance(mixer, Latent):
        return latent_pass(chunk, mixer)
    if isinstance(mixer, Compressed):
        return compressed_pass(chunk, mixer)
    if isinstance(mixer, Recurrent):
        return delta_net_pass(chunk, mixer)
    return state_space_pass(chunk, mixer)


def _ngram_pass(chunk: Chunk, layer: NgramLayer) -> None:
    """PLELayer.forward_streams and ple_forward_streams, which work on a part of the rows at a time."""
    part, streams = replace(chunk, rows=min(chunk.rows, _NGRAM_ROWS)), chunk.model.dimensions.streams * chunk.hidden
    held = [chunk.fp16(layer.width), part.fp16(chunk.hidden)]
    held += [part.fp32(streams) for _ in ("delta", "key", "query", "gated")]
    held += [part.fp16(streams) for _ in ("history", "key", "normed", "convolved", "activated")]
    chunk.trace.free(*held)
