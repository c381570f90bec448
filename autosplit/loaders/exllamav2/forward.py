"""What ExLlamaV2's forward passes allocate outside the scratch buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from autosplit.hardware.machine import Capability
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.exllama_shared import attention, prompt
from autosplit.loaders.exllama_shared.attention import ChunkSizes, RotaryTables
from autosplit.loaders.exllama_shared.prompt import Chunk, Workload
from autosplit.loaders.exllamav2.families import V2Family
from autosplit.loaders.exllamav2.releases import FULL_CHUNK_KERNELS
from autosplit.loaders.exllamav2.weights import Sublayer
from autosplit.memory.allocator import Allocator
from autosplit.memory.trace import NO_TENSOR, Trace
from autosplit.profiler.model.spec import Dimensions

_MOST_FLASH_CHUNKS = 2  # with flash-attn nothing grows with the past, so all full chunks are alike
_MOST_EXPERTS_TRACED = 3  # later ones reuse the same places


class V2Model(NamedTuple):
    dimensions: Dimensions
    family: V2Family
    window: int
    parallel_block: bool


class V2Card(NamedTuple):
    """What the forward pass needs to know of one card."""

    capability: Capability
    blas_workspace: int
    sublayers: tuple[Sublayer, ...]  # a short pattern that stands for all that it holds
    builds_mask: bool  # later cards get a copy
    # Without a quantized matrix the load does not prepare the card, and the first pass does, with this scratch buffer.
    late_scratch: int | None


@lru_cache(maxsize=256)
def workload(model: V2Model, settings: Settings, kernel: str, card: V2Card) -> Workload:
    window = model.window if kernel == "unfused" else 0
    body = [sublayer for sublayer in card.sublayers if sublayer.kind != "head"]
    quantized = all(sublayer.quantized for sublayer in body)  # and so it updates the hidden state in place
    may_fragment = bool(window) or not quantized
    if kernel == "flash":
        most = _MOST_FLASH_CHUNKS
    elif not may_fragment:
        most = prompt.MOST_CHUNKS
    elif quantized:
        most = prompt.MOST_WINDOWED_CHUNKS
    else:
        most = prompt.MOST_FRAGMENTING_CHUNKS
    shrinking = kernel not in FULL_CHUNK_KERNELS
    chunks, abridged = prompt.full_prompt(
        settings.context, settings.chunk, shrinking=shrinking, most=most, window=window
    )
    trace = V2Passes(model, settings, kernel, card).over(chunks)
    return Workload(trace, abridged=abridged and bool(body) and kernel != "flash", may_fragment=may_fragment)


def prepare_card(memory: Allocator | Trace, model: V2Model, context: int, scratch: int) -> None:
    """DeviceContext.prepare in device.py. Later tensors move into what its temporaries leave, so the order counts."""
    tables = RotaryTables.of(context, model.dimensions.head_dim)
    for _ in range(model.family.rotary_tables):
        *temporaries, sine, cosine = (memory.allocate(size) for size in (*tables, tables.table, tables.table))
        for table in (sine, cosine):
            memory.allocate(tables.kept_table)
            memory.free(table)
        for tensor in temporaries:
            memory.free(tensor)
    if scratch:
        memory.allocate(scratch)


class V2Passes:
    """The method for each kind of sublayer returns the new hidden state, or NO_TENSOR if it works in place."""

    def __init__(self, model: V2Model, settings: Settings, kernel: str, card: V2Card) -> None:
        self._model, self._settings, self._kernel, self._card = model, settings, kernel, card
        self._trace = Trace(blas_workspace=card.blas_workspace)
        self._late_scratch = card.late_scratch
        self._mask = NO_TENSOR

    def over(self, chunks: Sequence[Chunk]) -> Trace:
        """model.forward_chunk. Prefill stops after the last attention, so the rest sees only the generated token."""
        sublayers = self._card.sublayers
        body = [sublayer for sublayer in sublayers if sublayer.kind != "head"]
        if for_prompts := [sublayer for sublayer in body if not sublayer.skipped_by_prompts]:
            for chunk in chunks[:-1]:
                self._pass(chunk, for_prompts)
        self._pass(chunks[-1], body)
        if sublayers[-1].kind == "head":
            self._trace.matmul()
            self._trace.allocate(2 * self._settings.batch * sublayers[-1].width)
            self._prepare_card_once()
        return self._trace

    def _pass(self, chunk: Chunk, sublayers: Sequence[Sublayer]) -> None:
        trace, sizes = self._trace, ChunkSizes(self._model.dimensions, self._settings, chunk)
        methods = {"attention": self._attention, "mlp": self._mlp, "moe": self._moe}
        hidden = trace.allocate(self._residual(sizes))
        for sublayer in sublayers:
            copies = []
            if self._model.parallel_block:  # ExLlamaV2ParallelDecoder works on two normed copies of the state
                copies = [trace.allocate(sizes.hidden), trace.allocate(sizes.hidden)]
            if (output := methods[sublayer.kind](sublayer, sizes)) != NO_TENSOR:
                trace.free(hidden)
                hidden = output
            trace.free(*copies)
        trace.free(hidden, self._mask)
        self._mask = NO_TENSOR

    def _residual(self, sizes: ChunkSizes) -> int:
        return 2 * sizes.hidden if self._model.family.fp32_residual else sizes.hidden

    def _prepare_card_once(self) -> None:
        if self._late_scratch is not None:
            prepare_card(self._trace, self._model, self._settings.context, self._late_scratch)
            self._late_scratch = None

    def _attention(self, sublayer: Sublayer, sizes: ChunkSizes) -> int:
        trace = self._trace
        if sublayer.quantized:
            queries, keys_and_values = trace.allocate(sizes.queries), []
            if self._settings.batch > 1:  # those of a single sequence go straight into the cache
                keys_and_values = [trace.allocate(sizes.new_keys), trace.allocate(sizes.new_keys)]
            trace.matmul()
            trace.free(*keys_and_values)
            trace.free(self._attend(sublayer, sizes), queries)
            return NO_TENSOR
        held = [trace.allocate(sizes.hidden), trace.allocate(sizes.queries)]  # forward_torch
        trace.matmul()
        keys, values = trace.allocate(sizes.new_keys), trace.allocate(sizes.new_keys)
        self._prepare_card_once()
        trace.free(keys, values)
        held.append(self._attend(sublayer, sizes))
        return self._project_and_add(sizes, held)

    def _project_and_add(self, sizes: ChunkSizes, held: list[int]) -> int:
        projected = self._trace.allocate(sizes.hidden)
        if self._model.family.fp32_residual:  # the post-norm writes FP32
            projected = self._trace.replace(projected, self._residual(sizes))
        output = self._trace.allocate(self._residual(sizes))
        self._trace.free(*held, projected)
        return output

    def _attend(self, sublayer: Sublayer, sizes: ChunkSizes) -> int:
        trace = self._trace
        if self._kernel == "flash":
            return attention.flash_attention(trace, sizes, self._card.capability)
        if self._kernel == "unfused":
            return self._matmul_attention(sublayer, sizes)
        keys, values = trace.allocate(sizes.repeated_keys), trace.allocate(sizes.repeated_keys)
        if self._kernel == "xformers":
            output = trace.allocate(sizes.queries)
        else:
            output = attention.sdpa(trace, sizes, self._card.capability, masked=False)
        trace.free(keys, values)
        return output

    def _matmul_attention(self, sublayer: Sublayer, sizes: ChunkSizes) -> int:
        """The second branch of _attn_torch."""
        trace, dimensions, window = self._trace, self._model.dimensions, self._model.window
        batched = self._settings.batch > 1
        # Either repeat_kv or matmul copies the keys, unless it is one sequence with a key head for each query head.
        copy = sizes.all_keys if batched or dimensions.kv_heads < dimensions.heads else 0
        keys = trace.allocate(copy)
        contiguous_queries = trace.allocate(sizes.queries) if batched else NO_TENSOR
        scores = trace.replace(contiguous_queries, sizes.scores)
        if self._mask == NO_TENSOR:
            self._mask = attention.build_mask(trace, sizes, copied=not self._card.builds_mask)
        if self._mask != NO_TENSOR:
            scores = trace.replace(scores, sizes.scores)
        if sublayer.windowed and 0 < window < sizes.chunk.end:
            visible = sizes.scores * window // sizes.chunk.end
            weights = trace.allocate(visible)
            trace.free(trace.allocate(visible), scores)  # softmax makes the slice contiguous
            copy = copy * window // sizes.chunk.end
        else:
            weights = trace.replace(scores, sizes.scores)
        values = trace.allocate(copy)
        output = trace.replace(trace.allocate(sizes.queries), sizes.queries)
        trace.free(keys, values, weights)
        return output

    def _mlp(self, sublayer: Sublayer, sizes: ChunkSizes) -> int:
        trace, wide = self._trace, 2 * sizes.rows * sublayer.width
        if sublayer.quantized:
            trace.matmul()
            return NO_TENSOR
        held = [trace.allocate(sizes.hidden), trace.allocate(wide)]  # forward_torch
        trace.matmul()
        held.append(trace.allocate(wide))  # the activation
        if sublayer.gated:
            held.append(trace.allocate(wide))
        return self._project_and_add(sizes, held)

    def _moe(self, sublayer: Sublayer, sizes: ChunkSizes) -> int:
        """forward_torch in moe_mlp.py, at its worst: every token picks the same experts."""
        trace, active = self._trace, self._model.dimensions.active_experts
        logits, wide = sizes.rows * self._model.dimensions.experts, 2 * sizes.rows * sublayer.width
        held = [trace.allocate(sizes.hidden), trace.allocate(2 * logits)]
        trace.matmul()
        held.append(trace.replace(trace.allocate(4 * logits), 12 * sizes.rows * active))  # softmax, then top-k
        output = trace.allocate(sizes.hidden)
        held.append(trace.allocate(8 * logits * active))  # one_hot
        state = gate = up = result = NO_TENSOR  # each lives until the next expert's is made
        for _ in range(min(_MOST_EXPERTS_TRACED, max(2, active))):
            state = trace.replace(state, sizes.hidden)
            gate, up = trace.replace(gate, wide), trace.replace(up, wide)
            result = trace.replace(trace.replace(result, wide), sizes.hidden)
        trace.free(*held, state, gate, up, result)
        return output
