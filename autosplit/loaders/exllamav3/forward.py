"""What a forward pass through one of ExLlamaV3's layers allocates."""

from __future__ import annotations

from autosplit.common.units import MIB, round_up
from autosplit.loaders.exllamav3.cache import paged_width
from autosplit.loaders.exllamav3.settings import V3Model
from autosplit.loaders.exllamav3.weights import PADDING
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Attention, Dense, Latent, LayerShape, Matrix, Recurrent

# quant/exl3.py
_MOST_DIRECT_ROWS = 144  # with more, the matrix is dequantized first
ROTATED_MATRIX_ROWS = 1024  # from here on the matrix is rotated, and not a copy of the input
_SLICE_COLUMNS = 32768  # of the matrix that are dequantized at once
# paged_attn_triton_prefill
_SPLIT_KEYS_FROM, _MOST_SPLITS, _MOST_PARTIAL_BYTES, _QUERY_TILE = 8192, 8, 128 * MIB, 128
_LATENT_TILE = 4096  # mla_attn_triton_prefill_mha
_SCAN_TILE = 64  # chunk_gated_delta_rule
_BATCHED_EXPERTS, _BATCHED_ROWS, _BATCHED_BYTES, _ROW_PADDING = 16, 16384, 256 * MIB, 1.1  # moe_batch_recon.py


class V3Pass:
    """One chunk's pass. The caller allocates the hidden state, which is FP32. Private methods return their output."""

    def __init__(self, model: V3Model, trace: Trace, rows: int, *, keys: int, staged: int, worst: bool = True) -> None:
        """It attends to `keys` tokens, and turns `staged` tokens of a quantized cache back into FP16.

        Families differ in details, and experts in their routing. `worst` takes the most, or else the least.
        """
        self._model, self._trace, self._rows = model, trace, rows
        self._keys, self._staged, self._worst = keys, staged, worst
        self._normed_state = 2 * rows * model.dimensions.hidden

    def layer(self, shape: LayerShape) -> None:
        """TransformerBlock.forward."""
        trace, release, mixer = self._trace, self._model.release, shape.mixer
        staging = [2 * self._staged * paged_width(shape)] * 2  # keys and values
        holds_staging = self._worst and release.holds_staging
        held = [trace.allocate(size) for size in staging] if holds_staging else []
        if mixer:
            normed = trace.allocate(self._normed_state)
            if isinstance(mixer, Latent):
                output = self._latent(mixer)
            elif isinstance(mixer, Recurrent):
                output = self._recurrent(mixer)
            else:
                output = self._attention(mixer, [] if holds_staging and not release.stages_in_attention else staging)
            trace.free(normed)
            if self._worst:  # in most families, the MLP's norm adds the output to the state
                held.append(output)
            else:
                trace.free(output)
        if shape.mlp or shape.expert:
            held.append(trace.allocate(self._normed_state))
        if shape.expert:
            held += self._experts(shape.expert)
        if shape.mlp:
            held.append(self._mlp(shape.mlp))
        trace.free(*held)

    def head(self, head: Matrix, logit_rows: int) -> None:
        normed = self._trace.allocate(self._normed_state)
        self._trace.free(self._linear(head, rows=logit_rows), normed)

    def expert_bounds(self, expert: Dense) -> tuple[int, int]:
        """_prefill_bound in block_sparse_mlp.py: what every routing needs, and the most that one needs on top."""
        hidden, width = expert.down.outputs, expert.width
        choices = self._rows * self._model.dimensions.active_experts
        always = 6 * self._rows * hidden + 4 * int(choices * _ROW_PADDING) * hidden
        per_row = self._expert_intermediates(expert)
        one_expert = self._rows * (per_row + 8 * hidden)
        if expert.up.bias:
            return always, one_expert
        matrices = 4 * hidden * width
        experts = max(1, min(_BATCHED_EXPERTS, _BATCHED_BYTES // matrices))
        most = min(_BATCHED_ROWS, choices)
        rows = min(experts * most, _BATCHED_ROWS, int(choices * _ROW_PADDING) + most)
        return always, max(one_expert, experts * matrices + rows * (2 * hidden + per_row))

    def partial_results(self, attention: Attention) -> int:
        """The result of attention over one part of the keys, in FP32, with heads padded to a power of two."""
        size = self._model.dimensions.head_dim
        heads = attention.projections.require("o").inputs // size
        return 4 * round_up(self._rows, _QUERY_TILE) * heads * (1 << (size - 1).bit_length())

    def _expert_intermediates(self, expert: Dense) -> int:
        """Bytes for one row: gate and up in FP32 with an FP16 activation, or both in FP16."""
        return (10 if self._model.family.fp32_experts else 4) * expert.width

    def _linear(self, matrix: Matrix, item: int = 2, rows: int = 0) -> int:
        """Linear.forward and reconstruct_hgemm. `item` is the size of an output element."""
        trace, hidden, rows = self._trace, self._model.dimensions.hidden, rows or self._rows
        rotates_inputs = self._model.release.rotates_inputs
        inputs, outputs = round_up(matrix.inputs, PADDING), round_up(matrix.outputs, PADDING)
        pads_state = self._worst and hidden % PADDING != 0
        temporaries = []
        if pads_state and inputs == round_up(hidden, PADDING):
            temporaries.append(trace.allocate(2 * rows * inputs))
        output = trace.allocate(item * rows * outputs)
        if matrix.quantized and (rows < ROTATED_MATRIX_ROWS or rotates_inputs):
            temporaries.append(trace.allocate(2 * rows * inputs))
        if matrix.quantized and rows > _MOST_DIRECT_ROWS:
            columns = outputs if self._worst and rotates_inputs else min(outputs, _SLICE_COLUMNS)
            temporaries.append(trace.allocate(2 * inputs * columns))
        trace.free(*temporaries)
        if pads_state and item == 4:  # the padding is cut off again
            return trace.replace(output, item * rows * hidden)
        return output

    def _back_to_state(self, matrix: Matrix) -> int:
        """Most families write this output in FP32."""
        return self._linear(matrix, 4 if self._worst else 2)

    def _attention(self, attention: Attention, staging: list[int]) -> int:
        """Attention.decode_flash_attn."""
        trace, projections = self._trace, attention.projections
        q_proj, o_proj = projections.require("q"), projections.require("o")
        queries = 2 * self._rows * o_proj.inputs
        held = [self._linear(q_proj)]
        if q_proj.outputs >= 2 * o_proj.inputs:  # it makes a gate too, and the two are then copied apart
            held += [trace.allocate(queries), trace.allocate(queries)]
        held += [self._linear(matrix) for name, matrix in projections.entries if name not in ("q", "o")]
        if self._worst and attention.head_norms and not projections.find("v"):  # the values are the keys, normed
            held.append(trace.allocate(2 * self._rows * attention.kv_width))
        held.append(trace.allocate(queries))
        buffers = [trace.allocate(size) for size in staging]
        if self._worst and self._keys >= _SPLIT_KEYS_FROM and not attention.window:
            one = self.partial_results(attention)
            partials = max(one, min(_MOST_SPLITS * one, _MOST_PARTIAL_BYTES))
            buffers += [trace.allocate(partials), trace.allocate(2 * partials // self._model.dimensions.head_dim)]
        if self._model.release.holds_attention_buffers:
            held += buffers
        else:
            trace.free(*buffers)
        output = self._back_to_state(o_proj)
        trace.free(*held)
        return output

    def _latent(self, latent: Latent) -> int:
        """MLAttention._attend, which expands the latent keys one tile at a time."""
        trace, rows, heads, projections = self._trace, self._rows, self._model.dimensions.heads, latent.projections
        if q_down := projections.find("q_a_proj"):
            held = [trace.replace(self._linear(q_down), 2 * rows * q_down.outputs)]
            held.append(self._linear(projections.require("q_b_proj")))
        else:
            held = [self._linear(projections.require("q"))]
        held.append(self._linear(projections.require("kv_a_proj_with_mqa")))
        held += [trace.allocate(2 * rows * width) for width in (latent.rank, heads * latent.rope_dim)]
        widths = (latent.rank, latent.rope_dim, heads * latent.key_dim, heads * latent.value_dim)
        tiles = [trace.allocate(2 * _LATENT_TILE * width) for width in widths]
        tiles.append(trace.allocate(4 * heads * (1 << (rows - 1).bit_length()) * (latent.value_dim + 2)))
        held.append(trace.allocate(2 * rows * heads * latent.value_dim))
        trace.free(*tiles)
        output = self._back_to_state(projections.require("o"))
        trace.free(*held)
        return output

    def _recurrent(self, delta: Recurrent) -> int:
        """GatedDeltaNet.forward and chunk_gated_delta_rule."""
        trace, rows, projections = self._trace, self._rows, delta.projections
        keys, values, mixed = (2 * rows * width for width in (delta.key_width, delta.value_width, delta.conv_width))
        if fused := projections.find("in_proj_qkvz"):
            projected = self._linear(fused, 4)
            inputs, gate = trace.allocate(mixed), trace.allocate(values)
            trace.free(projected)
        else:
            inputs = self._linear(projections.require("in_proj_qkv"))
            gate = self._linear(projections.require("in_proj_z"), 4)
        scan = [trace.replace(inputs, mixed)]  # the convolution
        state, tile_states = 4 * delta.state_elements, 2 * -(-rows // _SCAN_TILE) * delta.state_elements
        tile_scores, decayed_keys = (2 * rows * delta.value_heads * width for width in (_SCAN_TILE, delta.key_dim))
        sizes = (state, keys, keys, values, keys, keys, tile_scores, decayed_keys, values, tile_states, state, values)
        scan += [trace.allocate(size) for size in sizes]
        result = trace.allocate(values)
        trace.free(*scan)
        normed = trace.replace(trace.replace(result, values), values)
        trace.free(gate)
        output = self._back_to_state(projections.require("o"))
        trace.free(normed)
        return output

    def _mlp(self, mlp: Dense) -> int:
        """GatedMLP.forward and MLP.forward."""
        trace, family = self._trace, self._model.family
        item, elements = 4 if family.fp32_mlp else 2, self._rows * mlp.width
        held = [self._linear(matrix, item) for matrix in (mlp.gate, mlp.up) if matrix]
        if not mlp.gate:  # its activation makes a copy, and at worst two temporaries of the same size
            held += [trace.allocate(item * elements) for _ in range(3 if self._worst else 1)]
        if family.fp32_mlp or family.copying_mlp:
            held.append(trace.allocate(2 * elements))
        output = self._back_to_state(mlp.down)
        trace.free(*held)
        return output

    def _experts(self, expert: Dense) -> list[int]:
        """BlockSparseMLP.forward. Returns the tensors that stay while a shared expert runs."""
        trace, hidden = self._trace, self._model.dimensions.hidden
        fp32_state = 4 * self._rows * hidden
        held = [trace.allocate(fp32_state)]
        if not self._worst:
            return held
        is_fused = expert.up.quantized and not expert.up.bias
        if is_fused and self._model.release.bounds_experts:
            always, by_routing = self.expert_bounds(expert)
            held.append(trace.allocate(always - fp32_state))
            trace.free(trace.allocate(by_routing))
            return held
        # One expert at a time. Each may get every token, while the result of the one before is still there.
        held += [trace.allocate(fp32_state), trace.allocate(self._normed_state)]
        if is_fused:  # run_single_expert_dq, whose first two buffers grow by being replaced
            sizes = [fp32_state, self._rows * self._expert_intermediates(expert), fp32_state]
            held += [trace.allocate(size) for size in sizes]
            trace.free(*[trace.allocate(size) for size in sizes[:2]])
        else:
            trace.free(self._mlp(expert))
        return held
