"""One pass of a projector's encoder (tools/mtmd/mtmd-graph.cpp), replayed through ggml's graph allocator.

An operation that works in place, such as a sum or an activation, allocates nothing and is left out. It cannot work in
place on a reshaped tensor, or on one that is read again, so it then appears as a copy.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from autosplit.common.errors import AutosplitError
from autosplit.loaders.llama_cpp.graph.allocator import Allocator, Span
from autosplit.profiler.model.projector import Encoder
from autosplit.profiler.sources.safetensors import Tensor

COLOURS = 3


class Batch(NamedTuple):
    """What is encoded in one pass."""

    tokens: int  # of one image or piece of sound
    positions: int  # its patches or frames
    images: int = 1
    rows: int = 1  # the most rows of tokens that an image can have


class Product(NamedTuple):
    """A matrix multiplication, which may take memory from the pool."""

    dtype: str
    inputs: int
    outputs: int
    rows: int
    input_dtype: str = "F32"


class Layers(NamedTuple):
    """How the transformer layers of a kind differ, beyond what their tensors show."""

    rope: tuple[Span, ...] = ()  # the inputs with the patches' positions
    mask: Span | None = None  # for attention within windows
    last_masked: int | None = None  # the last layer that reads it
    clamped: bool = False  # Gemma 4 clamps the input of every product, and normalises the values
    early_bytes: int = 0  # of a later tensor, which the graph's order puts before the last layer's attention


class _Place(NamedTuple):
    """What sets a layer apart from the others."""

    keeps_input: bool  # the layer before it is one of the deepstack
    is_last_masked: bool
    is_last: bool


class Pass:
    """The steps from which each kind's graph is made. A step frees the tensor that it is given."""

    def __init__(self, encoder: Encoder, batch: Batch, merge: int, *, flash: bool, fused_mlp: bool) -> None:
        """With `fused_mlp`, one kernel runs gate and up, which keeps their input for longer."""
        self.encoder, self.batch, self.merge = encoder, batch, merge
        self.flash, self._fused_mlp = flash, fused_mlp
        self.positions = batch.positions * batch.images
        self.tokens = batch.tokens * batch.images
        self.state_size = 4 * self.positions * encoder.width
        self.products: set[Product] = set()
        self.deepstack: dict[int, Span] = {}  # the outputs of the layers that Qwen3-VL also hands to the model
        self._buffer = Allocator()

    @property
    def peak(self) -> int:
        return self._buffer.peak

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.encoder.tensors

    def weight(self, name: str) -> Tensor:
        tensor = self.encoder.tensors.get(f"{name}.weight")
        if tensor is None or not all(tensor.shape):
            raise AutosplitError(f"This {self.encoder.kind} projector lacks {name}.weight. Download it again.")
        return tensor

    def new(self, size: int, *last_used: Span) -> Span:
        """Allocates an operation's output, and then frees the inputs that nothing else reads."""
        result = self._buffer.allocate(size)
        for span in last_used:
            self._buffer.free(span)
        return result

    def free(self, span: Span) -> None:
        self._buffer.free(span)

    def copy(self, tensor: Span, times: int = 1) -> Span:
        for _ in range(times):
            tensor = self.new(tensor[1], tensor)
        return tensor

    def pixels(self) -> Span:
        """`build_inp_raw`. A graph's inputs are all allocated at its start, in the order of their first use."""
        return self.new(4 * COLOURS * self.encoder.patch_size**2 * self.positions)

    def indices(self, per_patch: int = 1) -> Span:
        return self.new(4 * per_patch * self.batch.positions)

    def mask(self) -> Span:
        """`build_inp_attn_mask`."""
        return self.new((2 if self.flash else 4) * self.positions**2)

    def product(self, name: str, rows: int, *last_used: Span) -> Span:
        weight = self.weight(name)
        outputs, inputs = weight.shape[0], weight.shape[-1]
        self.products.add(Product(weight.dtype, inputs, outputs, rows))
        return self.new(4 * rows * outputs, *last_used)

    def project(self, tensor: Span, *names: str) -> Span:
        """Products, one after the other, with a row for each token."""
        for name in names:
            tensor = self.product(name, self.tokens, tensor)
        return tensor

    def convolution(self, name: str, rows: int, *last_used: Span) -> Span:
        """`ggml_conv_2d` unfolds its input into a matrix, and multiplies that by the kernel."""
        kernel = self.weight(name)
        channels, inputs = kernel.shape[0], math.prod(kernel.shape[1:])
        dtype, item = ("F32", 4) if kernel.dtype == "BF16" else ("F16", 2)
        self.products.add(Product(dtype, inputs, outputs=rows, rows=channels, input_dtype=kernel.dtype))
        unfolded = self.new(item * rows * inputs, *last_used)
        return self.copy(self.new(4 * rows * channels, unfolded))

    def mlp(self, prefix: str, normed: Span, rows: int, *, clamped: bool = False) -> Span:
        """`build_ffn`."""
        up, down = f"{prefix}up", f"{prefix}down"
        if not self.has(f"{prefix}gate"):
            if self.weight(up).shape[-1] != self.encoder.width:  # old files have the two names swapped
                up, down = down, up
            return self.product(down, rows, self.product(up, rows, normed))
        gate = self._read_again(f"{prefix}gate", normed, rows, clamped=clamped)
        if self.weight(up).shape != self.weight(f"{prefix}gate").shape:
            up, down = down, up
        if self._fused_mlp and not clamped:
            return self.product(down, rows, self.new(gate[1], gate, self.product(up, rows), normed))
        return self.product(down, rows, self.new(gate[1], gate, self.product(up, rows, normed)))

    def transformer(self, state: Span, layers: Layers) -> Span:
        """`build_vit`, without its last norm. The layers are alike, so each layout of the buffer is replayed once."""
        buffer = self._buffer
        if self.has("v.pre_ln"):
            state = self.copy(state)
        outcomes: dict[object, tuple[Span, int, tuple[Span, ...]]] = {}
        for index in range(self.encoder.layers):
            place = _Place(index - 1 in self.deepstack, index == layers.last_masked, index == self.encoder.layers - 1)
            before = (state, buffer.end, tuple(buffer.holes), place)
            if before not in outcomes:
                outcomes[before] = (self._layer(state, layers, place), buffer.end, tuple(buffer.holes))
            state, buffer.end, holes = outcomes[before]
            buffer.holes = list(holes)
            if self.has(f"v.deepstack.{index}.fc1"):
                self.deepstack[index] = state
        return state

    def _layer(self, state: Span, layers: Layers, place: _Place) -> Span:
        queries, keys, values = self._queries_keys_values(self.new(self.state_size), layers, place)
        if place.is_last and layers.early_bytes:
            self.new(layers.early_bytes)
        attended = self._attention(queries, keys, values, layers.mask if place.is_last_masked else None)
        if layers.clamped and self.flash:
            attended = self.copy(attended)
        total = self.product("v.blk.0.attn_out", self.positions, attended)
        if not place.keeps_input:
            self.free(state)
        self.free(self.mlp("v.blk.0.ffn_", self.new(self.state_size), self.positions, clamped=layers.clamped))
        return total

    def _read_again(self, name: str, normed: Span, rows: int, *, clamped: bool) -> Span:
        """A product whose input is needed afterwards."""
        return self.product(name, rows, self.new(normed[1])) if clamped else self.product(name, rows)

    def _queries_keys_values(self, normed: Span, layers: Layers, place: _Place) -> tuple[Span, Span, Span]:
        rope = layers.rope if place.is_last else ()
        if self.has("v.blk.0.attn_qkv"):  # RoPE copies the queries and keys out, and the values stay there
            fused = self.product("v.blk.0.attn_qkv", self.positions, normed)
            return self.new(fused[1] // 3), self.new(fused[1] // 3, *rope), fused

        def rotated(name: str, *last_used: Span) -> Span:
            projected = self._read_again(name, normed, self.positions, clamped=layers.clamped)
            return self.new(projected[1], projected, *last_used) if layers.rope else projected

        queries, keys = rotated("v.blk.0.attn_q"), rotated("v.blk.0.attn_k", *rope)
        values = self.product("v.blk.0.attn_v", self.positions, normed)
        return queries, keys, self.copy(values) if layers.clamped else values

    def _attention(self, queries: Span, keys: Span, values: Span, spent_mask: Span | None) -> Span:
        """`build_attn`."""
        size, masks = keys[1], [spent_mask] if spent_mask else []
        if self.flash:
            return self.new(queries[1], queries, self.new(size // 2, keys), self.new(size // 2, values), *masks)
        transposed = self.new(size, values)
        scores = self.new(4 * self.encoder.heads * self.positions * self.batch.positions, queries, keys, *masks)
        return self.copy(self.new(queries[1], transposed, scores))
