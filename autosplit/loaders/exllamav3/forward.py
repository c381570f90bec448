"""What a forward pass of one ExLlamaV3 layer allocates."""

from __future__ import annotations

from dataclasses import dataclass, field

from autosplit.common.units import MIB, round_up
from autosplit.loaders.exllamav3.layers import Model
from autosplit.loaders.exllamav3.weights import PADDING
from autosplit.loaders.shapes import Feed, LayerShape, Matrix
from autosplit.memory.trace import Trace
from autosplit.profiler.model.spec import Attention

_DIRECT_ROWS, _ROTATED_MATRIX_ROWS, _SLICE_COLUMNS = 144, 1024, 32768  # quant/exl3.py
_SPLIT_FROM, _MOST_SPLITS, _MOST_PARTIAL_BYTES, _QUERY_TILE = 8192, 8, 128 * MIB, 128  # paged_attn_triton_prefill
_LATENT_TILE = 4096  # mla_attn_triton_prefill_mha
_SCAN_TILE = 64  # chunk_gated_delta_rule
_BATCHED_EXPERTS, _BATCHED_ROWS, _BATCHED_BYTES, _ROW_PADDING = 16, 16384, 256 * MIB, 1.1  # moe_batch_recon.py


@dataclass
class Pass:
    """The hidden state, in FP32, is the caller's."""

    model: Model
    rows: int
    keys: int  # the tokens attended to
    staged: int  # tokens of a quantized cache that are turned back into FP16
    worst: bool = True  # or else the least, where architectures or the experts' routing differ
    trace: Trace = field(default_factory=Trace)

    def layer(self, shape: LayerShape) -> None:
        """TransformerBlock.forward."""
        trace, state = self.trace, 2 * self.rows * self.model.dimensions.hidden
        staging = [2 * self.staged * shape.kv_width] * 2 * self.model.is_paged(shape)
        # Older releases keep the staging between passes, or hold a second one throughout the trial.
        held = [trace.allocate(size) for size in staging if self.worst and self.model.release.version < (1, 4, 5)]
        if shape.attention is not Attention.NONE:
            normed = trace.allocate(state)
            if shape.attention is Attention.LATENT:
                output = self._latent(shape)
            elif shape.attention is Attention.RECURRENT:
                output = self._recurrent(shape)
            else:
                output = self._attention(shape, [] if held and self.model.release.version >= (1,) else staging)
            trace.free(normed)
            held.append(output)  # added to the state by the MLP's norm, in most architectures
            if not self.worst:
                trace.free(held.pop())
        if shape.mlp or shape.expert:
            held.append(trace.allocate(state))
            held += self._experts(shape.expert) if shape.expert else []
            held += [self._mlp(shape.mlp)] if shape.mlp else []
        trace.free(*held)

    def head(self, head: Matrix, rows: int) -> None:
        normed = self.trace.allocate(2 * self.rows * self.model.dimensions.hidden)
        self.rows = rows
        self.trace.free(self._linear(head), normed)

    def expert_bound(self, expert: Feed) -> tuple[int, int]:
        """_prefill_bound in block_sparse_mlp.py: what any routing needs, and the most that one needs on top."""
        hidden, width = expert.down.outputs, expert.width
        choices = self.rows * self.model.dimensions.active_experts
        fixed = 6 * self.rows * hidden + 4 * int(choices * _ROW_PADDING) * hidden
        per_row = 10 * width if self.model.architecture.wide_experts else 4 * width
        alone = self.rows * (per_row + 8 * hidden)
        if expert.up.bias:
            return fixed, alone
        matrices = 4 * hidden * width
        experts = max(1, min(_BATCHED_EXPERTS, _BATCHED_BYTES // matrices))
        most = min(_BATCHED_ROWS, choices)
        rows = min(experts * most, _BATCHED_ROWS, int(choices * _ROW_PADDING) + most)
        return fixed, max(alone, experts * matrices + rows * (2 * hidden + per_row))

    def _linear(self, matrix: Matrix, item: int = 2) -> int:
        """Linear.forward and reconstruct_hgemm. Returns the output."""
        trace, hidden = self.trace, self.model.dimensions.hidden
        inputs, outputs = round_up(matrix.inputs, PADDING), round_up(matrix.outputs, PADDING)
        uneven = self.worst and hidden % PADDING
        passing = [trace.allocate(2 * self.rows * inputs)] if uneven and inputs - hidden in range(PADDING) else []
        output = trace.allocate(item * self.rows * outputs)
        if matrix.quantized:
            if self.rows < _ROTATED_MATRIX_ROWS or self.model.release.rotates_inputs:
                passing.append(trace.allocate(2 * self.rows * inputs))
            if self.rows > _DIRECT_ROWS:
                whole = self.worst and self.model.release.rotates_inputs
                passing.append(trace.allocate(2 * inputs * (outputs if whole else min(outputs, _SLICE_COLUMNS))))
        trace.free(*passing)
        return trace.replace(output, item * self.rows * hidden) if uneven and item == 4 else output

    def _output(self, matrix: Matrix) -> int:
        return self._linear(matrix, 4 if self.worst else 2)

    def _attention(self, shape: LayerShape, staging: list[int]) -> int:
        """Attention.decode_flash_attn."""
        trace, queries = self.trace, 2 * self.rows * shape["o"].inputs
        held = [self._linear(shape["q"])]
        if shape["q"].outputs >= 2 * shape["o"].inputs:  # with a gate, which is then taken apart from them
            held += [trace.allocate(queries), trace.allocate(queries)]
        held += [self._linear(matrix) for name, matrix in shape.projections if name not in ("q", "o")]
        if self.worst and shape.head_norms and not shape.get("v"):  # the values are the keys, normed
            held.append(trace.allocate(2 * self.rows * shape.kv_width))
        held.append(trace.allocate(queries))
        passing = [trace.allocate(size) for size in staging]
        if self.worst and self.keys >= _SPLIT_FROM and self.model.is_paged(shape):
            one = self.partial_results(shape)
            splits = max(one, min(_MOST_SPLITS * one, _MOST_PARTIAL_BYTES))
            passing += [trace.allocate(splits), trace.allocate(2 * splits // self.model.dimensions.head_dim)]
        if self.model.release.version < (1,):
            held, passing = held + passing, []
        trace.free(*passing)
        output = self._output(shape["o"])
        trace.free(*held)
        return output

    def partial_results(self, shape: LayerShape) -> int:
        """Of one part of the keys, in FP32, with heads padded to a power of two."""
        size = self.model.dimensions.head_dim
        return 4 * round_up(self.rows, _QUERY_TILE) * (shape["o"].inputs // size) * (1 << (size - 1).bit_length())

    def _latent(self, shape: LayerShape) -> int:
        """MLAttention._attend, which expands the latent keys a tile at a time."""
        trace, latent, heads = self.trace, self.model.latent, self.model.dimensions.heads
        held = []
        if down := shape.get("q_a_proj"):
            held.append(trace.replace(self._linear(down), 2 * self.rows * down.outputs))
        held += [self._linear(shape["q_b_proj" if down else "q"]), self._linear(shape["kv_a_proj_with_mqa"])]
        held += [trace.allocate(2 * self.rows * size) for size in (latent.rank, heads * latent.rope)]
        widths = (latent.rank, latent.rope, heads * latent.keys, heads * latent.values)
        tiles = [trace.allocate(2 * _LATENT_TILE * width) for width in widths]
        tiles.append(trace.allocate(4 * heads * (1 << (self.rows - 1).bit_length()) * (latent.values + 2)))
        held.append(trace.allocate(2 * self.rows * heads * latent.values))
        trace.free(*tiles)
        output = self._output(shape["o"])
        trace.free(*held)
        return output

    def _recurrent(self, shape: LayerShape) -> int:
        """GatedDeltaNet.forward and chunk_gated_delta_rule."""
        trace, delta = self.trace, self.model.delta
        keys, values, mixed = (2 * self.rows * size for size in (delta.keys, delta.values, delta.mixed))
        if fused := shape.get("in_proj_qkvz"):
            projected = self._linear(fused, 4)
            inputs, gate = trace.allocate(mixed), trace.allocate(values)
            trace.free(projected)
        else:
            inputs, gate = self._linear(shape["in_proj_qkv"], 2), self._linear(shape["in_proj_z"], 4)
        scan = [trace.replace(inputs, mixed)]  # the convolution
        states = 2 * -(-self.rows // _SCAN_TILE) * delta.state
        products = 2 * self.rows * delta.heads * delta.key_dim
        sizes = (4 * delta.state, keys, keys, values, keys, keys, 2 * self.rows * delta.heads * _SCAN_TILE)
        scan += [trace.allocate(size) for size in (*sizes, products, values, states, 4 * delta.state, values)]
        result = trace.allocate(values)
        trace.free(*scan)
        normed = trace.replace(trace.replace(result, values), values)
        trace.free(gate)
        output = self._output(shape["o"])
        trace.free(normed)
        return output

    def _mlp(self, mlp: Feed) -> int:
        """GatedMLP.forward and MLP.forward."""
        wide = self.model.architecture.wide_mlp
        held = [self._linear(matrix, 4 if wide else 2) for matrix in (mlp.gate, mlp.up) if matrix]
        if not mlp.gate:  # its activation works on a copy, by way of as many again
            held += [self.trace.allocate((4 if wide else 2) * self.rows * mlp.width) for _ in range(1 + 2 * self.worst)]
        held.append(self.trace.allocate(2 * self.rows * mlp.width * (wide or self.model.architecture.copying_mlp)))
        output = self._output(mlp.down)
        self.trace.free(*held)
        return output

    def _experts(self, expert: Feed) -> list[int]:
        """BlockSparseMLP.forward. Returns what lives on while a shared expert runs."""
        trace, hidden = self.trace, self.model.dimensions.hidden
        held = [trace.allocate(4 * self.rows * hidden)]
        if not self.worst:
            return held
        if expert.up.quantized and not expert.up.bias and self.model.release.margin:
            fixed, routed = self.expert_bound(expert)
            held.append(trace.allocate(fixed - 4 * self.rows * hidden))
            trace.free(trace.allocate(routed))
            return held
        # One expert at a time. Each may get every token, and the last one's result is still there.
        held += [trace.allocate(4 * self.rows * hidden), trace.allocate(2 * self.rows * hidden)]
        if expert.up.quantized and not expert.up.bias:  # run_single_expert_dq, whose buffers grow by being replaced
            sizes = [4 * hidden, (10 if self.model.architecture.wide_experts else 4) * expert.width, 4 * hidden]
            held += [trace.allocate(self.rows * size) for size in sizes]
            trace.free(*[trace.allocate(self.rows * size) for size in sizes[:2]])
        else:
            trace.free(self._mlp(expert))
        return held
