"""The layers of Gemma 4 (modeling_gemma4.py). Full layers have wider heads, and rotary tables of their own."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.loaders.hf.attention import AttentionOperations
from autosplit.loaders.hf.layer import LayerOperations
from autosplit.loaders.hf.model import HfLayer
from autosplit.memory.trace import NO_TENSOR


class Gemma4Attention(AttentionOperations):
    def forward(self, index: int, layer: HfLayer, normed: int, *, on_first_card: bool) -> tuple[int, int]:
        """Gemma4TextAttention.forward."""
        ops, trace, projections = self._ops, self._trace, layer.attention.projections
        query_width, kv_width, kv_heads = layer.query_width, layer.kv_width, layer.kv_width // layer.head_dim
        projected = ops.linear(projections.require("q"))
        queries = ops.reassign(projected, ops.norm(query_width, self._model.dimensions.heads))
        queries = ops.reassign(queries, self._rotate(ops.size(query_width)))

        projected = ops.linear(projections.require("k"))
        if value_projection := projections.find("v"):
            values = ops.linear(value_projection)
            keys = ops.reassign(projected, ops.norm(kv_width, kv_heads))
        else:  # the projected keys serve as values
            values, keys = projected, ops.norm(kv_width, kv_heads)
        keys = ops.reassign(keys, self._rotate(ops.size(kv_width)))
        values = ops.reassign(values, ops.norm(kv_width, kv_heads, weighted=False))
        self.extend_cache(index, layer, [keys, values])

        held = [normed]
        output, weights = self._attend(layer, queries, held)
        result = ops.linear(projections.require("o"))
        trace.free(output, *held)
        return result, weights

    def shared_inputs(self, layers: Sequence[HfLayer]) -> list[int]:
        if self._model.masks_every_layer and self._kernel == "sdpa":
            inputs = [self._mask_with_images(windowed=False), self._mask_with_images(windowed=True)]
        else:
            inputs = self._masks(layers)
        head_dims = sorted({layer.head_dim for layer in self._model.layers})
        if self._ops.runtime.wide_tables_first:
            head_dims.reverse()
        for head_dim in head_dims:
            inputs += self._rotary_tables(head_dim)
        return inputs

    def shared_input_sizes(self, layer: HfLayer) -> list[int]:
        table = self._ops.size(layer.head_dim)
        return [table, table, self._mask_bytes(layer)]

    def _mask_with_images(self, *, windowed: bool) -> int:
        """The causal mask, or-ed with blockwise_overlay (masking_utils.py). Each operation makes new booleans."""
        ops, trace, pairs = self._ops, self._trace, self._pairs
        mask = trace.replace(trace.allocate(pairs), pairs)
        if windowed:
            mask = trace.replace(ops.reassign(mask, trace.replace(trace.allocate(pairs), pairs)), pairs)
        same_image = trace.replace(trace.allocate(pairs), pairs)
        return ops.reassign(mask, trace.replace(same_image, pairs))


class Gemma4Layers(LayerOperations):
    attention_type = Gemma4Attention

    def _feed_forward(self, layer: HfLayer, normed: int, held: list[int]) -> int:
        """The experts run beside the MLP, and each of the two has a norm before it and after it."""
        ops, trace, width = self._ops, self._trace, self._model.dimensions.hidden
        assert layer.mlp  # HfModel checks that
        transformed = ops.reassign(normed, ops.mlp(layer.mlp))
        if not layer.expert:
            return transformed
        held += [ops.norm(width), *self._route()]
        normed = ops.norm(width)
        routed = ops.reassign(normed, ops.routed_experts(layer.expert, fp32_weights=True))
        held.append(ops.reassign(routed, ops.norm(width)))
        return trace.replace(transformed, ops.state)

    def _route(self) -> list[int]:
        """Gemma4TextRouter.forward. Returns the probabilities and the choices."""
        ops, trace, dimensions = self._ops, self._trace, self._model.dimensions
        normed = ops.norm(dimensions.hidden, weighted=False)
        scaled = ops.reassign(normed, trace.replace(trace.allocate(ops.state), ops.state))
        logits, in_fp32 = ops.router_logits(), 4 * ops.rows * dimensions.experts
        upcast = NO_TENSOR if ops.runtime.is_fp16 else trace.allocate(in_fp32)  # softmax reads FP16 directly
        results = [trace.replace(upcast, in_fp32), trace.allocate(8 * ops.rows * dimensions.active_experts)]
        trace.free(scaled, logits)
        return results
