"""The layers of Qwen3.5 (modeling_qwen3_5.py and modeling_qwen3_5_moe.py): delta nets, and attention with a gate."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.loaders.hf.attention import AttentionOperations
from autosplit.loaders.hf.delta_net import DeltaNet
from autosplit.loaders.hf.layer import LayerOperations
from autosplit.loaders.hf.model import HfLayer
from autosplit.loaders.hf.sdpa import SdpaKernel
from autosplit.memory.trace import NO_TENSOR
from autosplit.profiler.model.layers import Recurrent

_ROTARY_SHARE = 4  # a quarter of each head is rotated (partial_rotary_factor)
_POSITION_AXES = 3  # time, height and width
POSITION_BYTES = 8 * (1 + _POSITION_AXES)  # of one token's position_ids, which also have its place in the text


class Qwen35Attention(AttentionOperations):
    def forward(self, index: int, layer: HfLayer, normed: int, *, on_first_card: bool) -> tuple[int, int]:
        """Qwen3_5Attention.forward. One projection gives the queries and their gate."""
        ops, trace, projections = self._ops, self._trace, layer.attention.projections
        query_size, key_size = ops.size(layer.query_width), ops.size(layer.kv_width)
        projected = ops.linear(projections.require("q"))
        held = [normed, trace.allocate(query_size)]  # the gate
        queries = ops.reassign(projected, ops.norm(layer.query_width, self._model.dimensions.heads))
        projected = ops.linear(projections.require("k"))
        keys = ops.reassign(projected, ops.norm(layer.kv_width, layer.kv_width // layer.head_dim))
        values = ops.linear(projections.require("v"))

        query_part, key_part = self._rotate(query_size // _ROTARY_SHARE), self._rotate(key_size // _ROTARY_SHARE)
        rotated = trace.replace(query_part, query_size), trace.replace(key_part, key_size)
        trace.free(queries, keys)
        queries, keys = rotated
        self.extend_cache(index, layer, [keys, values])

        output, weights = self._attend(layer, queries, held)
        if self._kernel == "sdpa" and self._sdpa_kernel(layer) is SdpaKernel.FLASH:
            output = trace.replace(output, query_size)  # it has the queries' layout, which is by head here
        output = ops.reassign(output, trace.replace(trace.allocate(query_size), query_size))  # times the gate's sigmoid
        result = ops.linear(projections.require("o"))
        trace.free(output, *held)
        return result, weights

    def shared_inputs(self, layers: Sequence[HfLayer]) -> list[int]:
        """The tables are Qwen3_5TextRotaryEmbedding's, which works out the frequencies for every axis in FP32."""
        trace, table = self._trace, self._table_bytes
        masks = self._masks([layer for layer in layers if not isinstance(layer.mixer, Recurrent)])
        every_axis = _POSITION_AXES * table
        frequencies = trace.allocate(every_axis)
        cos, sin = (trace.replace(trace.allocate(every_axis), every_axis) for _ in range(2))
        sin, cos = trace.replace(sin, 2 * table), trace.replace(cos, 2 * table)
        tables = [trace.allocate(table), trace.allocate(table)]
        trace.free(frequencies, cos, sin)
        return masks + tables

    def shared_input_sizes(self, layer: HfLayer) -> list[int]:
        mask = 0 if isinstance(layer.mixer, Recurrent) else self._mask_bytes(layer)
        return [self._table_bytes, self._table_bytes, mask]

    @property
    def _table_bytes(self) -> int:
        return self._ops.size(self._model.dimensions.head_dim // _ROTARY_SHARE)


class Qwen35Layers(LayerOperations):
    attention_type = Qwen35Attention

    def step(self, index: int, layer: HfLayer) -> None:
        if isinstance(layer.mixer, Recurrent):
            DeltaNet(self._ops, layer.mixer).step()
        else:
            super().step(index, layer)

    def _mix(self, index: int, layer: HfLayer, normed: int) -> tuple[int, int]:
        if not isinstance(layer.mixer, Recurrent):
            return super()._mix(index, layer, normed)
        output, self._states.caches[index] = DeltaNet(self._ops, layer.mixer).forward(normed)
        return output, NO_TENSOR

    def _feed_forward(self, layer: HfLayer, normed: int, held: list[int]) -> int:
        """Qwen3_5MoeSparseMoeBlock.forward, where there are experts. The shared one runs first."""
        ops, trace = self._ops, self._trace
        if not (layer.expert and layer.mlp):
            return super()._feed_forward(layer, normed, held)
        shared = ops.mlp(layer.mlp)
        routing = ops.route()
        routed = ops.routed_experts(layer.expert)
        shared = trace.replace(shared, ops.state)  # times its gate
        output = trace.replace(routed, ops.state)
        trace.free(shared, *routing, normed)
        return output
