"""What `generate` allocates on one card: a prompt in a single pass, then a step.

The cache grows among far larger passing tensors and pins their segments, which can waste a third of the memory. How
much depends on every allocation and its order, so the whole pass is followed, layer by layer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autosplit.common.units import KIB, MOST_TOKENS, round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders.attention import blas_workspace, multiprocessors
from autosplit.loaders.hf.kernels import Kernel
from autosplit.loaders.hf.model import Model
from autosplit.loaders.shapes import Feed, LayerShape, Matrix
from autosplit.memory.trace import NOTHING, Trace

_TRIFLE = 128 * KIB  # passing tensors below this fit into the small segment that loading leaves
_EXPERTS_FOLLOWED = 3  # later ones reuse the same places
_LAYERS_FOLLOWED = 3  # the first has steps of its own, and the second gets its output
_LARGEST_FLASH_HEAD = 256


class Run(NamedTuple):
    """A card's share of the model."""

    layers: tuple[LayerShape, ...]
    first: bool
    last: bool
    has_norm: bool  # the final one
    elsewhere: tuple[LayerShape, ...] = ()  # on the first card: the other cards' layers


@dataclass
class Generation:
    model: Model
    kernel: Kernel
    attention: str  # sdpa, flash or unfused
    has_flash_backend: bool  # in PyTorch's own attention
    capability: Capability
    run: Run
    batch: int
    half: bool  # surely FP16
    tokens: int = 0  # in this pass
    keys: int = 0
    trace: Trace = field(default_factory=lambda: Trace(_TRIFLE))

    def __post_init__(self) -> None:
        self._workspace = blas_workspace(self.capability)
        self._cache: dict[int, list[int]] = {}
        self._tables: dict[int, list[int]] = {}
        self._outdated: list[int] = []

    def of(self, prompt: int) -> Trace:
        logits: list[int] = []
        for self.tokens, self.keys in ((prompt, prompt), (1, prompt + 1)):
            before, logits = logits, self._pass()
            self.trace.free(*before)
        return self.trace

    @property
    def _rows(self) -> int:
        return self.batch * self.tokens

    def _wide(self, width: int) -> int:
        return self.model.item * self._rows * width

    def _pass(self) -> list[int]:
        """Returns the logits that stay on this card."""
        trace, model, run = self.trace, self.model, self.run
        state, held = self._wide(model.dimensions.hidden), []
        if run.first:  # the embeddings live until the end
            held.append(trace.allocate(state))
            if model.is_gemma:
                held[0] = trace.replace(held[0], state)
            held += [
                *(trace.allocate(state) for _ in range(2 * (not model.rotary))),
                *self._masks(),
                *self._rotary_tables(),
            ]
        hidden = self._layers()
        if run.has_norm:
            hidden = trace.allocate(state) if hidden == NOTHING else hidden
            hidden = self._replaced_by(hidden, self._norm(model.dimensions.hidden))
        elif model.round_trip and run.first:  # every return counts: the last decides which segment stays pinned
            for index, shape in enumerate(run.elsewhere, len(run.layers)):
                hidden = trace.replace(hidden, state)
                if model.cache_on_first_card:
                    self._extend_cache(index, shape, [NOTHING, NOTHING])
            hidden = trace.replace(hidden, state)
        if not (run.first if model.round_trip else run.has_norm):
            hidden = self._replaced_by(hidden, NOTHING)
        trace.free(*held)
        return self._logits(hidden)

    def _layers(self) -> int:
        """Returns the hidden state. Alike layers repeat a prompt's steps, and copying those is faster."""
        trace, run, hidden, count = self.trace, self.run, NOTHING, 0
        for index, shape in enumerate(run.layers):
            alike = run.layers[max(0, index - _LAYERS_FOLLOWED) : index].count(shape)
            if self.tokens == self.keys and alike == _LAYERS_FOLLOWED:
                trace.repeat(count)
                hidden += count * (hidden != NOTHING)
                for kept in (self._cache, self._tables):
                    if index - 1 in kept:
                        kept[index] = [each + count * (each != NOTHING) for each in kept[index - 1]]
                continue
            before, copies = len(trace.steps), []
            if not run.first:  # accelerate's hook brings every argument anew for each layer
                hidden = trace.allocate(self._wide(self.model.dimensions.hidden)) if hidden == NOTHING else hidden
                copies = [trace.allocate(size) for size in (self._mask_bytes(shape), *self._table_bytes())]
            hidden = self._layer(index, shape, hidden)
            trace.free(*copies)
            if self.model.round_trip and not run.first:
                hidden = self._replaced_by(hidden, NOTHING)
            count = len(trace.steps) - before
        return hidden

    def _logits(self, hidden: int) -> list[int]:
        trace, model, run = self.trace, self.model, self.run
        rows = self._rows if model.keeps_all_logits else self.batch
        size, logits = model.item * rows * model.dimensions.vocabulary, NOTHING
        if run.first if model.tied else run.last:
            hidden = trace.allocate(model.item * rows * model.dimensions.hidden) if hidden == NOTHING else hidden
            logits = trace.allocate(size)
            self._first_matmul()
            for _ in range(3 * model.softcap):
                logits = trace.replace(logits, size)
        elif run.first:
            logits = trace.allocate(size)
        if run.first or (run.last and not model.round_trip and model.keeps_all_logits):
            logits = trace.replace(logits, 4 * rows * model.dimensions.vocabulary)
        trace.free(hidden)
        if run.first:
            return [logits]
        trace.free(logits)
        return []

    def _replaced_by(self, old: int, new: int) -> int:
        self.trace.free(old)
        return new

    def _square(self) -> int:
        limit = self.model.dimensions.max_context or self.keys
        return self.model.item * self.batch * (limit if self.keys <= limit else 2 * limit) ** 2

    def _mask_bytes(self, shape: LayerShape) -> int:
        pairs = self._rows * self.keys
        if self.attention == "flash":
            return 0
        if self.model.has_square_mask:
            return self._square()
        if self.attention == "unfused":
            return self.model.item * pairs
        padded = self.batch > 1  # prompts of different lengths
        return (
            pairs * (padded or self.model.is_windowed(shape, self.tokens)) * (1 if self.model.version >= (4, 53) else 2)
        )

    def _masks(self) -> list[int]:
        """On the first card, one for each kind of layer (masking_utils.py)."""
        trace, pairs, masks = self.trace, self._rows * self.keys, []
        if self.model.has_square_mask and self.attention != "flash":
            masks.append(trace.allocate(self._square()))
            visible = self._square() // (self.model.dimensions.max_context or self.keys) * self.keys // 2
            visible //= 1 if self.keys <= (self.model.dimensions.max_context or self.keys) else 2
            padding = trace.replace(trace.allocate(visible), visible)
            trace.free(trace.allocate(2 * visible), padding)
            return masks
        kinds = {self.model.is_windowed(x, self.keys): x for x in (*self.run.layers, *self.run.elsewhere)}
        if self.attention == "unfused":  # which gets a sliding layer's mask even for a prompt within the window
            kinds = {self.model.is_windowed(x, MOST_TOKENS): x for x in (*self.run.layers, *self.run.elsewhere)}
        for windowed, shape in sorted(kinds.items()):
            if size := self._mask_bytes(shape):
                mask = trace.allocate(pairs)
                if windowed or self.batch > 1:
                    mask = trace.replace(mask, pairs)
                    other = trace.allocate(pairs)
                    mask = trace.replace(mask, pairs)
                    trace.free(other)
                masks.append(trace.replace(mask, size) if size != pairs else mask)
        return masks

    def _table_bytes(self) -> list[int]:
        return (
            [self._wide(self.model.dimensions.head_dim)] * 2 * (self.model.rotary and self.model.shares_rotary_tables)
        )

    def _rotary_tables(self, *, in_layer: bool = False) -> list[int]:
        """Cosine and sine, worked out in FP32."""
        if not self.model.rotary or in_layer == self.model.shares_rotary_tables:
            return []
        trace, table = self.trace, self._wide(self.model.dimensions.head_dim)
        passing = []
        if not in_layer or self.model.family in ("llama", "gemma"):  # the others look them up
            passing = [trace.allocate(table), trace.allocate(2 * table)]
            passing += [
                trace.allocate(2 * table) if in_layer else trace.replace(trace.allocate(2 * table), 2 * table)
                for _ in "cs"
            ]
        tables = [trace.allocate(table), trace.allocate(table)]
        trace.free(*passing)
        return tables

    def _regrow_tables(self, index: int) -> None:
        """_set_cos_sin_cache: past the model's limit, a layer with tables of its own remakes them in each pass."""
        model, trace = self.model, self.trace
        if (
            not model.stores_rotary_tables
            or model.family == "llama"
            or self.keys <= (model.dimensions.max_context or 0)
        ):
            return
        table = model.item * self.keys * model.dimensions.head_dim
        passing, tables = [trace.allocate(table), trace.allocate(2 * table)], []
        for old in self._tables.get(index, (NOTHING, NOTHING)):
            tables.append(self._replaced_by(old, trace.replace(trace.allocate(2 * table), table)))
        self._tables[index] = tables
        trace.free(*passing)

    def _first_matmul(self) -> None:
        self.trace.allocate(self._workspace)
        self._workspace = 0

    def _linear(self, matrix: Matrix, rows: int = 0) -> int:
        rows = rows or self._rows
        if matrix.quantized:
            output = self.kernel.multiply(self.trace, matrix, rows, multiprocessors(self.capability))
        else:
            output = self.trace.allocate(self.model.item * rows * matrix.outputs)
        if self._workspace and not (matrix.quantized and self.kernel.name == "marlin"):
            self._first_matmul()
        return output

    def _norm(self, width: int, heads: int = 0) -> int:
        """RMSNorm works on copies in FP32."""
        trace, size, floats = self.trace, self._wide(width), 4 * self._rows * width
        if self.model.layer_norm:
            return trace.allocate(size)
        upcast, squares = trace.allocate(floats), trace.allocate(floats)
        means = trace.replace(squares, 4 * self._rows * heads)
        roots = trace.replace(trace.allocate(4 * self._rows * heads), 4 * self._rows * heads)
        scaled = trace.replace(upcast, floats)
        trace.free(roots)
        if self.model.is_gemma:
            return self._replaced_by(means, trace.replace(trace.replace(scaled, floats), size))
        output = trace.replace(trace.allocate(size), size)
        trace.free(scaled, means)
        return output

    def _layer(self, index: int, shape: LayerShape, hidden: int) -> int:
        trace, width = self.trace, self.model.dimensions.hidden
        if self.tokens < self.keys:  # a step's own tensors are nothing beside those that the prompt has left idle
            held = [NOTHING]
            self._regrow_tables(index)
            self._extend_cache(index, shape, [])
            trace.free(*self._attend(shape, held), *held)
            return hidden
        post_norms = self.model.family.startswith(("gemma2", "gemma3"))
        attended, weights = self._attention(index, shape, self._norm(width))
        if post_norms:
            attended = self._replaced_by(attended, self._norm(width))
        residual = trace.replace(attended, self._wide(width))
        normed = self._norm(width)
        fed = self._experts(shape.expert) if shape.expert else NOTHING
        if shape.mlp:
            fed = self._replaced_by(fed, self._mlp(shape.mlp))
        trace.free(normed)
        if post_norms:
            fed = self._replaced_by(fed, self._norm(width))
        output = trace.replace(fed, self._wide(width))
        trace.free(residual, weights, hidden)
        return output

    def _attention(self, index: int, shape: LayerShape, normed: int) -> tuple[int, int]:
        """Returns its output, and the attention weights where there are any."""
        trace, model, head = self.trace, self.model, self.model.dimensions.head_dim
        widths = (shape["o"].inputs, shape.kv_width, shape.kv_width)
        held, projected = [normed], []
        if fused := shape.get("qkv"):
            held.append(self._linear(fused))
        for role, width in zip("qkv", widths, strict=True):
            projected.append(trace.allocate(self._wide(width) * (role != "v")) if fused else self._linear(shape[role]))
            if shape.head_norms and role != "v":
                projected[-1] = self._replaced_by(projected[-1], self._norm(width, width // head))
        if model.rotary:
            self._regrow_tables(index)
            tables = self._rotary_tables(in_layer=True)
            rotated = [self._rotate(self._wide(width)) for width in widths[:2]]
            trace.free(*projected[:2])
            projected[:2] = rotated
            held += tables if model.family in ("llama", "gemma") else []
            trace.free(*(table for table in tables if table not in held))
        held.insert(0, projected[0])
        self._extend_cache(index, shape, projected[1:])
        output, weights = self._attend(shape, held)
        if model.cache_on_first_card and not self.run.first:
            held += self._cache.pop(index)
        result = self._linear(shape["o"])
        trace.free(output, *held)
        return result, weights

    def _rotate(self, size: int) -> int:
        """x * cos + rotate_half(x) * sin."""
        trace = self.trace
        first = trace.allocate(size)
        second = trace.replace(trace.replace(trace.allocate(size // 2), size), size)
        total = trace.allocate(size)
        trace.free(first, second)
        return total

    def _extend_cache(self, index: int, shape: LayerShape, new: Sequence[int]) -> None:
        """By concatenation. A sliding layer keeps the whole prompt until the next step."""
        trace, old = self.trace, self._cache.get(index)
        keys = self._visible(shape)
        size = max(_TRIFLE, self.model.item * self.batch * keys * shape.kv_width)
        if old and (self.model.is_windowed(shape, MOST_TOKENS) or self.model.version < (4, 56)):
            self._cache[index] = [trace.allocate(size), trace.allocate(size)]
            # The caller used to hold the last step's tuple, so for a moment the whole cache is there twice.
            self._outdated += old if self.model.version < (4, 42) else []
            trace.free(*(each for each in old if each not in self._outdated[-2:]))
        elif old:
            self._cache[index] = [trace.replace(each, size) for each in old]
        elif self.model.version < (4, 56) and NOTHING not in new:  # the projections themselves are kept
            self._cache[index] = list(new)
            return
        else:
            self._cache[index] = [trace.allocate(size), trace.allocate(size)]
        trace.free(*new)

    def _visible(self, shape: LayerShape) -> int:
        cut = self.tokens < self.keys and self.model.version >= (5,) and self.model.is_windowed(shape, self.keys)
        return self.model.window if cut else self.keys

    def _attend(self, shape: LayerShape, held: list[int]) -> tuple[int, int]:
        """`held` begins with the queries, and lives until the output has been projected."""
        trace, model, dimensions = self.trace, self.model, self.model.dimensions
        queries, mask = self._wide(shape["o"].inputs), self._mask_bytes(shape)
        all_keys = model.item * self.batch * self._visible(shape) * shape["o"].inputs
        grouped, sums = shape.kv_width < shape["o"].inputs, 4 * self._rows * dimensions.heads
        if self.attention == "flash":
            output = trace.allocate(queries)
            trace.free(trace.allocate(sums))
            return output, NOTHING
        flash = self.has_flash_backend and model.item == 2 and dimensions.head_dim <= _LARGEST_FLASH_HEAD
        left_grouped = grouped and model.groups_queries and not mask and self.attention == "sdpa"
        repeated = [trace.allocate(all_keys) for _ in range(2 * (grouped and not left_grouped))]
        if self.attention == "unfused":
            output, weights = self._unfused(queries)
            trace.free(*repeated)
            return output, weights
        if (left_grouped and not flash) or (dimensions.head_dim % 8 and (mask or not flash)):
            output = self._float32_math(queries, all_keys)
            trace.free(*repeated)
            return output, NOTHING
        pairs, passing = model.item * self._rows * self.keys, []
        if model.version < (4, 48):  # no function of its own holds the temporaries
            held += repeated
            repeated = []
        if mask and model.version < (5,):  # a slice of the mask, and contiguous inputs
            held.append(trace.allocate(pairs))
            if self.tokens > 1:
                held[0] = trace.replace(held[0], queries)
                held += [trace.allocate(all_keys) for _ in range(2 * (not grouped))]
        if mask and model.version >= (4, 53):
            passing.append(trace.allocate(pairs))  # from booleans to something to add
        if mask and self.keys % 8:
            aligned = trace.allocate(model.item * self._rows * round_up(self.keys, 8))
            trace.free(*passing)
            passing = [aligned]
        output = trace.allocate(queries)
        trace.free(trace.allocate(0 if mask else sums), *passing, *repeated)
        return output, NOTHING

    def _unfused(self, queries: int) -> tuple[int, int]:
        """eager_attention_forward, whose softmax is in FP32."""
        trace = self.trace
        elements = self._rows * self.keys * self.model.dimensions.heads
        scores = trace.allocate(self.model.item * elements)
        self._first_matmul()
        for _ in range(2 + 3 * self.model.softcap):  # the scale, the cap and the mask
            scores = trace.replace(scores, self.model.item * elements)
        upcast = trace.allocate(0 if self.half else 4 * elements)  # softmax reads FP16 as it is (half_to_float)
        weights = trace.replace(trace.replace(upcast, 4 * elements), self.model.item * elements)
        trace.free(scores)
        return trace.replace(trace.allocate(queries), queries), weights

    def _float32_math(self, queries: int, all_keys: int) -> int:
        """PyTorch's last resort. Only its flash backend takes grouped keys."""
        trace, pairs = self.trace, self._rows * self.keys
        dimensions, scores = self.model.dimensions, pairs * self.model.dimensions.heads
        keys = 2 * all_keys * dimensions.kv_heads // dimensions.heads
        copies = [trace.allocate(size) for size in (2 * queries, keys, keys, 2 * queries)]
        copies.append(trace.replace(trace.replace(trace.allocate(pairs), pairs), 4 * pairs))
        copies += [trace.allocate(2 * all_keys), trace.allocate(2 * all_keys)]
        scaled, product = trace.allocate(2 * all_keys), trace.allocate(4 * scores)
        self._first_matmul()
        trace.free(scaled)
        copies.append(trace.allocate(4 * scores))
        trace.free(trace.allocate(scores), product)
        copies.append(trace.allocate(2 * scores))
        output = trace.replace(trace.allocate(2 * queries), queries)
        trace.free(*copies)
        return trace.replace(output, queries)

    def _mlp(self, mlp: Feed, rows: int = 0) -> int:
        trace, wide = self.trace, self.model.item * (rows or self._rows) * mlp.width
        first = self._linear(mlp.gate or mlp.up, rows)
        if mlp.gate:
            activated = trace.replace(first, wide)
            other = self._linear(mlp.up, rows)
            held = [trace.allocate(wide)]
            trace.free(activated, other)
        elif mlp.up.outputs > mlp.width:  # the gate is a part of it
            held = [first, trace.replace(trace.allocate(wide), wide)]
        else:
            held = [trace.replace(first, wide)]
        output = self._linear(mlp.down, rows)
        trace.free(*held)
        return output

    def _experts(self, expert: Feed) -> int:
        trace, dimensions = self.trace, self.model.dimensions
        state, choices = self._wide(dimensions.hidden), self._rows * dimensions.active_experts
        held = [self._linear(Matrix(dimensions.hidden, dimensions.experts))]
        floats = 4 * self._rows * dimensions.experts
        upcast = trace.allocate(0 if self.half and self.model.family == "qwen3_moe" else floats)
        held.append(trace.replace(trace.replace(upcast, floats), 8 * choices))  # softmax and top-k
        if self.model.version >= (5,) and not expert.up.quantized:  # grouped_mm_experts_forward: all choices at once
            every, wide = state * dimensions.active_experts, self.model.item * choices * expert.width
            held += [trace.allocate(8 * choices), trace.allocate(8 * choices), trace.allocate(every)]
            both = trace.allocate(2 * wide)
            product = trace.replace(trace.allocate(wide), wide)
            trace.free(both)
            held.append(trace.replace(trace.replace(product, every), every))
            weighted = 2 * every if self.model.family == "mixtral" else every  # its router's weights are FP32
            total = trace.replace(trace.allocate(weighted), weighted // dimensions.active_experts)
            output = trace.replace(total, state) if weighted > every else total
            trace.free(*held)
            return output
        output = trace.allocate(state)  # one expert at a time, and each may get every token
        held.append(trace.allocate(8 * choices * dimensions.experts))  # one_hot
        trace.free(trace.allocate(_column_sums(choices, dimensions.experts, self.capability)))
        chosen = result = NOTHING
        for _ in range(min(_EXPERTS_FOLLOWED, dimensions.active_experts)):
            chosen = trace.replace(chosen, state)
            result = self._replaced_by(result, trace.replace(self._mlp(expert), state))
        trace.free(*held, chosen, result)
        return output


def _column_sums(rows: int, columns: int, capability: Capability) -> int:
    """Where thread blocks leave their parts of a long sum of int64 (setReduceConfig in ATen's Reduce.cuh)."""
    threads, together = 128, 4  # in a block; columns for each thread
    width = min(32, 1 << max(1, columns // together).bit_length() - 1)
    per_thread = math.ceil(rows * width / threads)
    resident = multiprocessors(capability) * (1536 if capability in ((8, 6), (8, 9), (12, 0)) else 2048) // threads
    blocks = min(math.ceil(resident / math.ceil(columns / together / width)), math.ceil(per_thread / 16))
    return 8 * columns * max(blocks, math.ceil(per_thread / 256)) * width * together * (per_thread >= 256)
