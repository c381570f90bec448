"""mp_model_forward: what a card reserves while it runs its shares of every layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, islice

from autosplit.loaders.exllamav3.cost import V3Costs, pass_bytes, reserved_by
from autosplit.loaders.exllamav3.forward.block import LAYERS_TO_SETTLE, layers_pass
from autosplit.loaders.exllamav3.forward.chunk import ROTATED_MATRIX_ROWS, Chunk
from autosplit.loaders.exllamav3.settings import CardSetup
from autosplit.loaders.exllamav3.shapes import Layer
from autosplit.loaders.exllamav3.tensor.parts import (
    HeadPart,
    LayerPart,
    MixerPart,
    MlpPart,
    Part,
    share_of_mixer,
    share_of_mlp,
)
from autosplit.loaders.exllamav3.trial import TRIAL_LOGITS
from autosplit.loaders.exllamav3.weights import PADDING
from autosplit.memory.allocator import PAGE, segment_for
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Attention

_LAYERS_OF_SHORT_CHUNK = 8  # enough for every kind of layer. Its tensors mostly fit where the full one's were


def prompt_bytes(costs: V3Costs, setup: CardSetup, parts: Sequence[Part], shares: Sequence[int]) -> int:
    """The last chunk of a full prompt, and then a shorter one, which allocates other tensors.

    A card's share differs from layer to layer, and a tensor that has grown no longer fits where the last one was. So
    the layers are replayed in their order. PyTorch must not get near the card's limit even with memory that it could
    give back, because the extension makes its own buffers only for the first generated token.
    """
    model, trace, layers = costs.blocks.model, Trace(), _layers_on_card(parts, shares)
    context, hidden = costs.longest_prompt, model.dimensions.hidden
    staged = model.release.staged_tokens(context, setup.cache.tokens) if setup.cache.quantized_tokens else 0
    full = Chunk(model, trace, setup.chunk, context, setup.cache, staged, setup.before_ampere)
    _run_layers(full, layers)
    _run_layers(replace(full, rows=min(setup.chunk, ROTATED_MATRIX_ROWS) - 1), layers[:_LAYERS_OF_SHORT_CHUNK])
    size, rows = reserved_by(trace, layers, setup).reserved, setup.chunk
    if any(isinstance(part, MixerPart) and part.norms_all_heads for part in parts):
        mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]
        queries = max(mixer.projections.require("q").outputs for mixer in mixers)
        size += 3 * 4 * rows * queries  # apply_qk_norms_tp holds them three times in FP32
    if costs.settings.nccl:  # TPBackendNCCL.all_reduce copies an output into BF16, and back into FP32
        size += segment_for(2 * rows * hidden) + segment_for(4 * rows * hidden)
    if costs.settings.mtp:  # every card norms the last state for the prediction head. Each of the two is copied once
        size = max(size, 2 * rows * (model.state_bytes_per_token + model.prediction_bytes_per_token) + PAGE)
    return size


def head_bytes(costs: V3Costs, setup: CardSetup, head: HeadPart, units: int, *, gathers: bool) -> int:
    """The card that `gathers` also holds the logits of all cards (OutputGather)."""
    rows, own = max(costs.step_rows, TRIAL_LOGITS), head.matrix._replace(outputs=max(1, units) * PADDING)
    size = pass_bytes(costs.blocks.model, (own,), setup, costs.longest_prompt, rows).reserved
    return size + segment_for(2 * rows * head.matrix.outputs) if gathers else size


def _run_layers(chunk: Chunk, layers: Sequence[Layer]) -> None:
    state = chunk.trace.allocate(chunk.rows * chunk.model.state_bytes_per_token)
    layers_pass(chunk, layers)
    chunk.trace.free(state)


def _layers_on_card(parts: Sequence[Part], shares: Sequence[int]) -> list[Layer]:
    """A card with no share still makes the output, as zeros, so it counts as one unit.

    Every token may choose the experts of one card, so their pass is that of the whole layer.
    """
    layers: dict[int, Layer] = {}
    for part, units in zip(parts, shares, strict=True):
        if isinstance(part, LayerPart):
            layers[part.index] = _with_share(layers.get(part.index, part.layer), part, max(1, units))
    return [layer for _, equal in groupby(layers.values()) for layer in islice(equal, LAYERS_TO_SETTLE)]


@lru_cache(maxsize=16384)
def _with_share(layer: Layer, part: Part, units: int) -> Layer:
    if isinstance(part, MixerPart):
        return layer._replace(mixer=share_of_mixer(part, units))
    if isinstance(part, MlpPart):
        return layer._replace(mlp=share_of_mlp(part.mlp, units))
    return layer
