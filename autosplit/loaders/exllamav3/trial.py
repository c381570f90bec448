"""_load_autosplit in model_ls.py: load a block, run a chunk through it, and move to the next card once this is full.

We replay that on a card with no limit. Where the real one stops depends on the allocator's state and on the experts'
routing, so each run of blocks gets a range of sizes in which it may or may not pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from autosplit.loaders.exllamav3.buffers import Buffers, first_use_bytes, load_buffers, trial_buffers
from autosplit.loaders.exllamav3.cache import cache_tensors, paged_width
from autosplit.loaders.exllamav3.forward.attention import partial_results, scores_bytes
from autosplit.loaders.exllamav3.forward.block import head_pass, layer_pass
from autosplit.loaders.exllamav3.forward.chunk import Chunk
from autosplit.loaders.exllamav3.forward.feed_forward import expert_bound
from autosplit.loaders.exllamav3.releases import MOST_STAGED_TOKENS, Staging
from autosplit.loaders.exllamav3.settings import CacheSize, CardSetup, V3Model
from autosplit.loaders.exllamav3.shapes import BlockShape, Layer
from autosplit.loaders.exllamav3.weights import CACHE_HERE, KeptBeforeAmpere, Original, Slabs
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, Allocator, ExpandableAllocator
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Attention, Compressed, Matrix

TRIAL_LOGITS = 32  # max_output_size
# The margin for small tensors that are not replayed: pointer tables, rotary frequencies, block tables and single rows.
SMALL_TENSORS_MARGIN = 3 * SMALL_SEGMENT
_SMALL_TENSORS = 2 * SMALL_SEGMENT  # their own bytes, without the segments around them


class Bound(NamedTuple):
    """One estimate of what a run's trial needs."""

    reserved: int  # by PyTorch, which a split's number limits
    live: int  # in tensors, during the largest pass. The loader wants its margin on top of this


class TrialResult(NamedTuple):
    """What a card has been through once a run of blocks is on it."""

    least: Bound  # with less, the run is surely refused
    likely: Bound
    most: Bound  # with this much, it is surely accepted
    resting: int  # reserved once the load is over
    loaded: int  # the least that holds the weights and caches
    open_slabs: int  # of the last block. They stay on this card if that block moves to the next after all
    leaves_slabs_from: int  # the least memory in which the last block gets far enough to leave them


def _trial_pass(model: V3Model, shape: BlockShape, setup: CardSetup, *, worst: bool) -> Trace:
    """Most passes are the same with any size of an FP16 cache, so plans for many contexts share them."""
    has_indexer = isinstance(shape, Layer) and shape.indexer
    tokens = setup.cache.tokens if has_indexer else setup.cache.quantized_tokens
    return _shared_trial_pass(model, shape, setup._replace(cache=CacheSize(setup.cache.type, tokens)), worst)


@lru_cache(maxsize=512)
def _shared_trial_pass(model: V3Model, shape: BlockShape, setup: CardSetup, worst: bool) -> Trace:
    release, trace, rows, quantized_tokens = model.release, Trace(), setup.chunk, setup.cache.quantized_tokens
    if release.staging is Staging.BOUNDED or not worst or not quantized_tokens:
        staged = min(rows, quantized_tokens)
    else:
        staged = release.staged_tokens(rows, quantized_tokens)
    chunk = Chunk(model, trace, rows, rows, setup.cache, staged, setup.before_ampere, worst)
    if isinstance(shape, Matrix):
        head_pass(chunk, shape, min(rows, TRIAL_LOGITS))
        return trace
    first_use = trace.allocate(first_use_bytes(model, shape, setup) if worst and isinstance(shape, Layer) else 0)
    layer_pass(chunk, shape)
    if isinstance(shape, Layer):
        _extra_measure(chunk, shape)
    trace.free(first_use)
    return trace


@lru_cache(maxsize=512)
def _in_new_segments(one_pass: Trace) -> int:
    """What a pass reserves if it finds no holes. Layers of one shape share their trace, and so this replay."""
    return one_pass.play(Allocator())


def _extra_measure(chunk: Chunk, layer: Layer) -> None:
    """autosplit_extra_measure, in which a module allocates what a full cache or the worst routing would need."""
    trace, release, mixer = chunk.trace, chunk.model.release, layer.mixer
    is_staged = release.staging is Staging.BOUNDED and chunk.cache.quantized_tokens
    if is_staged and isinstance(mixer, Attention) and (width := paged_width(layer)):
        sizes = [2 * MOST_STAGED_TOKENS * width] * 2 + [partial_results(chunk, mixer)]
        trace.free(*[trace.allocate(size) for size in sizes])
    if (indexer := layer.indexer) and chunk.worst and release.bounds_experts:
        full = replace(chunk, keys=chunk.cache.tokens)
        if isinstance(mixer, Compressed):
            queries = chunk.model.dimensions.heads * mixer.head_dim + indexer.heads * indexer.head_dim
            trace.free(trace.allocate(scores_bytes(full, indexer) + 2 * chunk.rows * queries))
        else:
            layer_pass(full, layer._replace(mlp=None, expert=None))
    if layer.expert and layer.expert.up.quantized and release.bounds_experts:
        trace.free(trace.allocate(sum(expert_bound(chunk, layer.expert, in_ram=layer.experts_in_ram))))


class CardTrial:
    """The trial of one card, from one block on. It is replayed only as far as it is asked about."""

    def __init__(
        self, model: V3Model, setup: CardSetup, shapes: Sequence[BlockShape], slabs: Slabs, *, is_first: bool
    ) -> None:
        """The card `is_first` if it gets the model's first block."""
        self._results: list[TrialResult] = []
        self._remaining = _try_blocks(model, setup, shapes, slabs, is_first)

    def after(self, blocks: int) -> TrialResult:
        while len(self._results) < blocks:
            self._results.append(next(self._remaining))
        return self._results[blocks - 1]


def _beside_head(model: V3Model, head: Matrix, state: int) -> int:
    """The last layer leaves its state among the pass's parameters, unless it has several streams."""
    return 2 * TRIAL_LOGITS * head.outputs + (state if model.dimensions.streams == 1 else 0)


def _try_blocks(
    model: V3Model, setup: CardSetup, shapes: Sequence[BlockShape], slabs: Slabs, is_first: bool
) -> Iterator[TrialResult]:
    memory = ExpandableAllocator() if setup.expandable else Allocator()
    memory.allocate(setup.blas_workspaces[-1])  # touch_device
    kept = setup.blas_workspaces[0]  # the least bytes of that, and of weights and caches, in the large pool
    larger_workspace = setup.blas_workspaces[-1] - kept
    lasting: Buffers = {}
    only_in_trial: Buffers = {}
    # A card with only the head is handed just the rows that the head is tried with.
    state = 0 if isinstance(shapes[0], Matrix) else setup.chunk * model.state_bytes_per_token
    least = most = live = largest_pass = least_largest_pass = 0
    has_experts = False
    for position, shape in enumerate(shapes):
        packed, is_head = slabs[position], isinstance(shape, Matrix)
        originals, original_bytes = [], 0
        for step in packed.large:
            if isinstance(step, Original) and not (isinstance(step, KeptBeforeAmpere) and setup.before_ampere):
                originals.append(memory.allocate(step))
                original_bytes += step
                continue
            for size in filter(None, cache_tensors(model, shape, setup.cache)) if step == CACHE_HERE else [step]:
                memory.allocate(size)
                kept += size
        if isinstance(shape, Layer) and shape not in shapes[:position]:
            for key, size in load_buffers(model, shape, setup).items():
                if key not in lasting:
                    lasting[key] = size
                    memory.allocate(size)
            only_in_trial |= trial_buffers(model, shape, setup)
        for block in originals:
            memory.free(block)

        worst = _trial_pass(model, shape, setup, worst=True)
        best_live = _trial_pass(model, shape, setup, worst=False).peak_live
        if position == 0:
            memory.allocate(state)
        # The state arrives inside the first layer's pass, unless a module before it has made the streams.
        if position == 0 and is_first and model.dimensions.streams == 1:
            largest_pass = state + worst.peak_live
        has_experts = has_experts or (isinstance(shape, Layer) and shape.expert is not None)
        # Routing decides which holes are left in fixed segments, so after experts a pass may find none that it can use.
        without_holes = memory.held + _in_new_segments(worst) if has_experts and not setup.expandable else 0
        worst.play(memory)
        largest_pass, least_largest_pass = max(largest_pass, worst.peak_live), max(least_largest_pass, best_live)

        small, trial_bytes = packed.small_reserved + SMALL_TENSORS_MARGIN + packed.unsure, sum(only_in_trial.values())
        loaded = kept + packed.small_reserved
        beside_weights = _beside_head(model, shape, state) if isinstance(shape, Matrix) else state
        tensors = kept + packed.small_bytes + _SMALL_TENSORS + packed.unsure + sum(lasting.values()) + trial_bytes
        live = max(live, tensors + larger_workspace + beside_weights + largest_pass)
        least = max(least, loaded + max(best_live + (0 if is_head else state), original_bytes))
        most = max(most, max(memory.peak, without_holes) + small + trial_bytes + PAGE, live)
        # The final norm is a module of its own, so the head's slabs are never returned.
        returns_slabs = model.release.returns_slabs and not is_head
        yield TrialResult(
            least=Bound(least, kept + packed.small_bytes + least_largest_pass),
            likely=Bound(max(least, most - PAGE - SMALL_TENSORS_MARGIN), live),
            most=Bound(most, live),
            resting=memory.held + small + packed.later,
            loaded=loaded,
            open_slabs=packed.open_slabs,  # the most at any time, since a few KiB decide which are open at its end
            leaves_slabs_from=loaded if returns_slabs else 0,
        )
