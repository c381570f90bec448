"""A decoder layer of a transformers model that is built like Llama's."""

from __future__ import annotations

from typing import ClassVar

from autosplit.loaders.hf.attention import AttentionOperations, LayerStates
from autosplit.loaders.hf.model import HfLayer
from autosplit.loaders.hf.operations import Operations
from autosplit.memory.trace import NO_TENSOR


class LayerOperations:
    attention_type: ClassVar[type[AttentionOperations]] = AttentionOperations

    def __init__(self, operations: Operations, states: LayerStates, *, on_first_card: bool) -> None:
        self._ops, self._states, self._on_first_card = operations, states, on_first_card
        self._model, self._trace = operations.model, operations.trace
        self.attention = self.attention_type(operations, states)

    def forward(self, index: int, layer: HfLayer, hidden: int) -> int:
        """The whole layer, for a prompt. Frees `hidden`, and returns the output."""
        ops, trace, width = self._ops, self._trace, self._model.dimensions.hidden
        has_post_norms = self._model.spec.family.post_norms
        attended, weights = self._mix(index, layer, ops.norm(width))
        if has_post_norms:
            attended = ops.reassign(attended, ops.norm(width))
        held = [trace.replace(attended, ops.state)]  # the residual
        transformed = self._feed_forward(layer, ops.norm(width), held)
        if has_post_norms:
            transformed = ops.reassign(transformed, ops.norm(width))
        output = trace.replace(transformed, ops.state)
        trace.free(*held, weights, hidden)
        return output

    def step(self, index: int, layer: HfLayer) -> None:
        """One generated token."""
        self.attention.step(index, layer)

    def _mix(self, index: int, layer: HfLayer, normed: int) -> tuple[int, int]:
        """Frees `normed`. Returns the mixer's output, and the attention weights if it keeps any."""
        return self.attention.forward(index, layer, normed, on_first_card=self._on_first_card)

    def _feed_forward(self, layer: HfLayer, normed: int, held: list[int]) -> int:
        """Frees `normed`, and returns the output. Adds the tensors that live until the layer ends to `held`."""
        ops = self._ops
        transformed = ops.experts(layer.expert) if layer.expert else NO_TENSOR
        if layer.mlp:
            transformed = ops.reassign(transformed, ops.mlp(layer.mlp))
        self._trace.free(normed)
        return transformed
