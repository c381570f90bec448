"""What a forward pass of ExLlamaV2 allocates outside its scratch buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from autosplit.hardware.machine import Capability
from autosplit.loaders import attention
from autosplit.loaders.allocator import Trace
from autosplit.loaders.attention import Chunk, Sizes
from autosplit.loaders.base import Settings
from autosplit.loaders.exllamav2.architectures import Architecture
from autosplit.loaders.exllamav2.modules import Shape
from autosplit.profiler.checkpoint import Dimensions
from autosplit.units import round_up

FULL_CHUNK_KERNELS = ("flash", "xformers")  # with the others, model.forward shortens chunks as the past grows


@dataclass(frozen=True)
class Model:
    dimensions: Dimensions
    architecture: Architecture
    window: int
    softcap: bool


@lru_cache(maxsize=256)
def forward_need(
    model: Model, settings: Settings, capability: Capability, shapes: tuple[Shape, ...], late_buffers: tuple[int, ...]
) -> int:
    """`shapes` is a short run that stands for the card's. `late_buffers` are made by the first pass, not the load."""

    def length_at(past: int) -> int:
        full = settings.attention in FULL_CHUNK_KERNELS
        return settings.chunk if full else attention.longest_chunk(past, settings.chunk)

    sliced = model.window if settings.attention == "unfused" else 0
    chunks = attention.sample_chunks(settings.context, length_at, sliced)
    return ForwardPass(model, settings, capability, late_buffers).run(shapes, chunks).need()


class ForwardPass:
    def __init__(self, model: Model, settings: Settings, capability: Capability, late_buffers: Sequence[int]) -> None:
        self.model, self.settings, self.capability = model, settings, capability
        self.trace = Trace()
        self._first_use = [attention.blas_workspace(capability), *late_buffers]
        self._mask: int | None = None

    def run(self, shapes: Sequence[Shape], chunks: Sequence[Chunk]) -> Trace:
        """model.forward_chunk. A prompt is only read into the cache, so the head sees one row a sequence."""
        trace = self.trace
        body = [shape for shape in shapes if shape.kind != "head"]
        for chunk in chunks if body else chunks[-1:]:
            sizes = Sizes(self.model.dimensions, self.settings, chunk)
            hidden = trace.take(self._state(sizes))
            for shape in body:
                # ExLlamaV2ParallelDecoder works on two normed copies of the state.
                copies = [trace.take(sizes.hidden) for _ in range(2 * self.model.architecture.parallel)]
                step = {"attention": self._attention, "mlp": self._mlp, "moe": self._moe}[shape.kind]
                if (output := step(shape, sizes)) is not None:
                    trace.give(hidden)
                    hidden = output
                trace.give(*copies)
            trace.give(hidden, self._mask)
            self._mask = None
        if shapes[-1].kind == "head":
            self._first_matmul()
            trace.take(2 * self.settings.batch * shapes[-1].width)
        return trace

    def _state(self, sizes: Sizes) -> int:
        return sizes.hidden * (2 if self.model.architecture.fp32_residual else 1)

    def _first_matmul(self) -> None:
        """A negative size is dropped again once all are made."""
        handles = [(size, self.trace.take(abs(size))) for size in self._first_use]
        self.trace.give(*(handle for size, handle in handles if size < 0))
        self._first_use = []

    def _attention(self, shape: Shape, sizes: Sizes) -> int | None:
        """Like the other steps, returns the new hidden state, or None where it is updated in place."""
        trace = self.trace
        if shape.quantized:  # a lone sequence's keys go straight into the cache
            held = [
                trace.take(sizes.queries),
                *(trace.take(sizes.new_keys) for _ in range(2 * (self.settings.batch > 1))),
            ]
            self._first_matmul()
            trace.give(self._attend(shape, sizes), *held)
            return None
        held = [trace.take(sizes.hidden), trace.take(sizes.queries)]  # forward_torch
        keys, values = trace.take(sizes.new_keys), trace.take(sizes.new_keys)
        self._first_matmul()
        trace.give(keys, values)
        held.append(self._attend(shape, sizes))
        return self._add_residual(sizes, held)

    def _add_residual(self, sizes: Sizes, held: list[int | None]) -> int | None:
        projected = self.trace.take(sizes.hidden)
        if self.model.architecture.fp32_residual:  # through the post-norm
            projected = self.trace.replace(projected, self._state(sizes))
        output = self.trace.take(self._state(sizes))
        self.trace.give(*held, projected)
        return output

    def _attend(self, shape: Shape, sizes: Sizes) -> int | None:
        trace, kernel = self.trace, self.settings.attention
        if kernel == "flash":
            return attention.flash_attention(trace, sizes, self.capability)
        if kernel == "unfused":
            return self._matmul_attention(shape, sizes)
        keys, values = trace.take(sizes.repeated_keys), trace.take(sizes.repeated_keys)
        output = attention.sdpa(trace, sizes, self.capability, masked=False)
        trace.give(keys, values)
        return output

    def _matmul_attention(self, shape: Shape, sizes: Sizes) -> int | None:
        """The second branch of _attn_torch."""
        trace = self.trace
        # matmul has to copy a batch of transposed tensors, which repeat_kv has done already for grouped heads.
        copy = sizes.repeated_keys or sizes.all_keys * (self.settings.batch > 1)
        keys = trace.take(copy)
        scores = trace.replace(trace.take(sizes.queries * (self.settings.batch > 1)), sizes.scores)
        if self._mask is None:
            self._mask = attention.build_mask(trace, sizes)
        if self._mask is not None:
            scores = trace.replace(scores, sizes.scores)
        if shape.windowed and 0 < self.model.window < sum(sizes.chunk):
            visible = sizes.scores * self.model.window // sum(sizes.chunk)
            weights = trace.take(visible)
            trace.give(trace.take(visible), scores)  # softmax makes the slice contiguous
            copy = copy * self.model.window // sum(sizes.chunk)
        else:
            weights = trace.replace(scores, sizes.scores)
        values = trace.take(copy)
        output = trace.replace(trace.take(sizes.queries), sizes.queries)
        trace.give(keys, values, weights)
        return output

    def _mlp(self, shape: Shape, sizes: Sizes) -> int | None:
        if shape.quantized:
            self._first_matmul()
            return None
        held = [self.trace.take(sizes.hidden), self.trace.take(2 * sizes.rows * shape.width)]  # forward_torch
        self._first_matmul()
        held += [self.trace.take(2 * sizes.rows * shape.width) for _ in range(1 + shape.gated)]
        return self._add_residual(sizes, held)

    def _moe(self, shape: Shape, sizes: Sizes) -> int | None:
        """forward_torch in moe_mlp.py, at its worst: every token picks the same experts."""
        trace, dimensions = self.trace, self.model.dimensions
        choices, wide = sizes.rows * dimensions.experts, 2 * sizes.rows * shape.width
        held = [trace.take(sizes.hidden), trace.take(2 * choices)]
        self._first_matmul()
        held.append(trace.replace(trace.take(4 * choices), 12 * sizes.rows * dimensions.active_experts))  # top-k
        output = trace.take(sizes.hidden)
        held.append(trace.take(8 * choices * dimensions.active_experts))  # one_hot
        state = gate = up = result = None  # each lives until the next expert's is made
        for _ in range(min(3, max(2, dimensions.active_experts))):
            state = trace.replace(state, sizes.hidden)
            gate, up = trace.replace(gate, wide), trace.replace(up, wide)
            result = trace.replace(trace.replace(result, wide), sizes.hidden)
        trace.give(*held, state, gate, up, result)
        return output


def rotary_buffers(model: Model, settings: Settings) -> tuple[int, ...]:
    """prepare_sincos in device.py. Negative sizes are its temporaries."""
    positions, half, whole = attention.rotary_tables(settings.context, round_up(model.dimensions.head_dim, 2))
    return (-positions, -half, -whole, -whole, -whole, half, half) * model.architecture.rotary_tables
