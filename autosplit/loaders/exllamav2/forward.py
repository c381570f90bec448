"""What a forward pass of ExLlamaV2 allocates outside its scratch buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from autosplit.hardware.machine import Capability
from autosplit.loaders import attention
from autosplit.loaders.attention import Chunk, Sizes
from autosplit.loaders.base import Settings
from autosplit.loaders.exllamav2.architectures import Architecture
from autosplit.loaders.exllamav2.modules import Shape
from autosplit.memory.allocator import Allocator
from autosplit.memory.trace import NOTHING, Trace
from autosplit.profiler.model.spec import Dimensions

FULL_CHUNK_KERNELS = ("flash", "xformers")  # with the others, model.forward shortens chunks as the past grows


@dataclass(frozen=True)
class Model:
    dimensions: Dimensions
    architecture: Architecture
    window: int
    softcap: bool


class Run(NamedTuple):
    """What the forward pass needs to know of a card's modules."""

    shapes: tuple[Shape, ...]  # a short pattern that stands for all of them
    late_scratch: int | None  # set where no quantized matrix made the load prepare the card, so the first pass does
    builds_mask: bool  # later cards get a copy


@lru_cache(maxsize=256)
def workload(model: Model, settings: Settings, capability: Capability, run: Run) -> attention.Workload:
    window = model.window if settings.attention == "unfused" else 0
    body = [shape for shape in run.shapes if shape.kind != "head"]
    quantized = all(shape.quantized for shape in body)
    restless = bool(window) or not quantized
    alike = settings.attention == "flash"  # nothing grows with the past, so skipping chunks loses nothing
    most = attention.MOST_CLOSE_CHUNKS if quantized or settings.closely else attention.MOST_RESTLESS_CHUNKS
    most = 2 if alike else most if restless else attention.MOST_CHUNKS
    shrinking = settings.attention not in FULL_CHUNK_KERNELS
    prompt = attention.full_prompt(settings.context, settings.chunk, shrinking=shrinking, most=most, window=window)
    trace = ForwardPass(model, settings, capability, run).over(prompt.chunks)
    return attention.Workload(trace, abridged=prompt.abridged and bool(body) and not alike, restless=restless)


class ForwardPass:
    def __init__(self, model: Model, settings: Settings, capability: Capability, run: Run) -> None:
        self.model, self.settings, self.capability, self.run = model, settings, capability, run
        self.trace = Trace()
        self._workspace, self._late_scratch = attention.blas_workspace(capability), run.late_scratch
        self._mask = NOTHING

    def over(self, chunks: Sequence[Chunk]) -> Trace:
        """model.forward_chunk. A prompt is only read into the cache, so what follows that sees one row a sequence."""
        trace, shapes = self.trace, self.run.shapes
        body = [shape for shape in shapes if shape.kind != "head"]
        reading = [shape for shape in body if not shape.after_cache]
        for chunk, modules in [*((chunk, reading) for chunk in chunks[:-1] if reading), (chunks[-1], body)]:
            sizes = Sizes(self.model.dimensions, self.settings, chunk)
            hidden = trace.allocate(self._state(sizes))
            for shape in modules:
                # ExLlamaV2ParallelDecoder works on two normed copies of the state.
                copies = [trace.allocate(sizes.hidden) for _ in range(2 * self.model.architecture.parallel)]
                step = {"attention": self._attention, "mlp": self._mlp, "moe": self._moe}[shape.kind]
                if (output := step(shape, sizes)) != NOTHING:
                    trace.free(hidden)
                    hidden = output
                trace.free(*copies)
            trace.free(hidden, self._mask)
            self._mask = NOTHING
        if shapes[-1].kind == "head":
            self._first_matmul()
            trace.allocate(2 * self.settings.batch * shapes[-1].width)
            self._prepare_if_new()
        return trace

    def _state(self, sizes: Sizes) -> int:
        return sizes.hidden * (2 if self.model.architecture.fp32_residual else 1)

    def _first_matmul(self) -> None:
        self.trace.allocate(self._workspace)
        self._workspace = 0

    def _prepare_if_new(self) -> None:
        if self._late_scratch is not None:
            prepare_device(self.trace, self.model, self.settings.context, self._late_scratch)
            self._late_scratch = None

    def _attention(self, shape: Shape, sizes: Sizes) -> int:
        """Like the other steps, returns the new hidden state, or NOTHING where it is updated in place."""
        trace = self.trace
        if shape.quantized:  # a lone sequence's keys go straight into the cache
            queries = trace.allocate(sizes.queries)
            new = [trace.allocate(sizes.new_keys * (self.settings.batch > 1)) for _ in "kv"]
            self._first_matmul()
            trace.free(*new)
            trace.free(self._attend(shape, sizes), queries)
            return NOTHING
        held = [trace.allocate(sizes.hidden), trace.allocate(sizes.queries)]  # forward_torch
        self._first_matmul()
        keys, values = trace.allocate(sizes.new_keys), trace.allocate(sizes.new_keys)
        self._prepare_if_new()
        trace.free(keys, values)
        held.append(self._attend(shape, sizes))
        return self._add_residual(sizes, held)

    def _add_residual(self, sizes: Sizes, held: list[int]) -> int:
        projected = self.trace.allocate(sizes.hidden)
        if self.model.architecture.fp32_residual:  # through the post-norm
            projected = self.trace.replace(projected, self._state(sizes))
        output = self.trace.allocate(self._state(sizes))
        self.trace.free(*held, projected)
        return output

    def _attend(self, shape: Shape, sizes: Sizes) -> int:
        trace, kernel = self.trace, self.settings.attention
        if kernel == "flash":
            return attention.flash_attention(trace, sizes, self.capability)
        if kernel == "unfused":
            return self._matmul_attention(shape, sizes)
        keys, values = trace.allocate(sizes.repeated_keys), trace.allocate(sizes.repeated_keys)
        if kernel == "xformers":
            output = trace.allocate(sizes.queries)
        else:
            output = attention.sdpa(trace, sizes, self.capability, masked=False)
        trace.free(keys, values)
        return output

    def _matmul_attention(self, shape: Shape, sizes: Sizes) -> int:
        """The second branch of _attn_torch."""
        trace = self.trace
        # Either repeat_kv or matmul copies the keys, unless it is one sequence with a key head for each query head.
        dimensions = self.model.dimensions
        copy = sizes.all_keys * (self.settings.batch > 1 or dimensions.kv_heads < dimensions.heads)
        keys = trace.allocate(copy)
        scores = trace.replace(trace.allocate(sizes.queries * (self.settings.batch > 1)), sizes.scores)
        if self._mask == NOTHING:
            self._mask = attention.build_mask(trace, sizes, copied=not self.run.builds_mask)
        if self._mask != NOTHING:
            scores = trace.replace(scores, sizes.scores)
        if shape.windowed and 0 < self.model.window < sum(sizes.chunk):
            visible = sizes.scores * self.model.window // sum(sizes.chunk)
            weights = trace.allocate(visible)
            trace.free(trace.allocate(visible), scores)  # softmax makes the slice contiguous
            copy = copy * self.model.window // sum(sizes.chunk)
        else:
            weights = trace.replace(scores, sizes.scores)
        values = trace.allocate(copy)
        output = trace.replace(trace.allocate(sizes.queries), sizes.queries)
        trace.free(keys, values, weights)
        return output

    def _mlp(self, shape: Shape, sizes: Sizes) -> int:
        if shape.quantized:
            self._first_matmul()
            return NOTHING
        held = [self.trace.allocate(sizes.hidden), self.trace.allocate(2 * sizes.rows * shape.width)]  # forward_torch
        self._first_matmul()
        held += [self.trace.allocate(2 * sizes.rows * shape.width) for _ in range(1 + shape.gated)]
        return self._add_residual(sizes, held)

    def _moe(self, shape: Shape, sizes: Sizes) -> int:
        """forward_torch in moe_mlp.py, at its worst: every token picks the same experts."""
        trace, dimensions = self.trace, self.model.dimensions
        choices, wide = sizes.rows * dimensions.experts, 2 * sizes.rows * shape.width
        held = [trace.allocate(sizes.hidden), trace.allocate(2 * choices)]
        self._first_matmul()
        held.append(trace.replace(trace.allocate(4 * choices), 12 * sizes.rows * dimensions.active_experts))  # top-k
        output = trace.allocate(sizes.hidden)
        held.append(trace.allocate(8 * choices * dimensions.active_experts))  # one_hot
        state = gate = up = result = NOTHING  # each lives until the next expert's is made
        for _ in range(min(3, max(2, dimensions.active_experts))):
            state = trace.replace(state, sizes.hidden)
            gate, up = trace.replace(gate, wide), trace.replace(up, wide)
            result = trace.replace(trace.replace(result, wide), sizes.hidden)
        trace.free(*held, state, gate, up, result)
        return output


def prepare_device(memory: Allocator | Trace, model: Model, context: int, scratch: int) -> None:
    """DeviceContext.prepare in device.py. Later tensors move into what its temporaries leave, so the order counts."""
    positions, half, whole = attention.rotary_tables(context, model.dimensions.head_dim)
    for _ in range(model.architecture.rotary_tables):
        *passing, sine, cosine = (memory.allocate(size) for size in (positions, half, whole, whole, whole))
        for table in (sine, cosine):
            memory.allocate(half)
            memory.free(table)
        for tensor in passing:
            memory.free(tensor)
    if scratch:
        memory.allocate(scratch)
