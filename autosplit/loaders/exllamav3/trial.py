"""_load_autosplit in model_ls.py: load a block, run a chunk through it, and move to the next card once this is full.

We replay that on a card with no limit. Where the real one stops depends on the allocator's state and on the experts'
routing, so each run of blocks gets a range of sizes in which it may or may not pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from autosplit.loaders.exllamav3.cache import cache_tensors, paged_width, shared_buffers
from autosplit.loaders.exllamav3.forward import V3Pass
from autosplit.loaders.exllamav3.releases import MOST_STAGED_TOKENS, Staging
from autosplit.loaders.exllamav3.settings import CardSetup, V3Model
from autosplit.loaders.exllamav3.weights import CACHE_HERE, Original, Slabs
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, Allocator, ExpandableAllocator
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Attention, LayerShape, Matrix

TRIAL_LOGITS = 32  # max_output_size
# The margin for small tensors that are not replayed: pointer tables, rotary frequencies, block tables and single rows.
SMALL_TENSORS_MARGIN = 3 * SMALL_SEGMENT

BlockShape = LayerShape | Matrix  # a layer, or the head


class Bound(NamedTuple):
    """One estimate of what a run's trial needs."""

    reserved: int  # by PyTorch, which a split's number limits
    live: int  # in tensors, during the largest pass. The loader wants `Release.kept_free` on top of this


class TrialResult(NamedTuple):
    """What a card has been through once a run of blocks is on it."""

    least: Bound  # with less, the run is surely refused
    likely: Bound
    most: Bound  # with this much, it is surely accepted
    resting: int  # reserved once the load is over
    loaded: int  # the least that holds the weights and caches
    open_slabs: int  # of the last block. They stay on this card if that block moves to the next after all
    leaves_slabs_from: int  # the least memory in which the last block gets far enough to leave them

    def peak(self, kept_free: int, running: int) -> int:
        """What the card needs to pass the trial, and then to run a full context that needs `running`."""
        return max(self.most.reserved, self.most.live + kept_free, running)


@lru_cache(maxsize=512)
def _trial_pass(model: V3Model, shape: BlockShape, chunk: int, quantized_tokens: int, worst: bool) -> Trace:
    """The block's own pass, and then its `autosplit_extra_measure`."""
    release, trace = model.release, Trace()
    bounded = release.staging is Staging.BOUNDED
    if bounded or not worst or not quantized_tokens:
        staged = min(chunk, quantized_tokens)
    else:
        staged = release.staged_tokens(chunk, quantized_tokens)
    forward = V3Pass(model, trace, chunk, keys=chunk, staged=staged, worst=worst)
    if isinstance(shape, Matrix):
        forward.head(shape, min(chunk, TRIAL_LOGITS))
        return trace
    forward.layer(shape)
    if bounded and quantized_tokens and isinstance(shape.mixer, Attention) and (width := paged_width(shape)):
        sizes = [2 * MOST_STAGED_TOKENS * width] * 2 + [forward.partial_results(shape.mixer)]
        trace.free(*[trace.allocate(size) for size in sizes])
    if shape.expert and shape.expert.up.quantized and release.bounds_experts:
        trace.free(trace.allocate(sum(forward.expert_bounds(shape.expert))))
    return trace


class CardTrial:
    """The trial of one card, from one block on. It is replayed only as far as it is asked about."""

    def __init__(self, model: V3Model, setup: CardSetup, shapes: Sequence[BlockShape], slabs: Slabs) -> None:
        self._results: list[TrialResult] = []
        self._remaining = _try_blocks(model, setup, shapes, slabs)

    def after(self, blocks: int) -> TrialResult:
        while len(self._results) < blocks:
            self._results.append(next(self._remaining))
        return self._results[blocks - 1]


def _try_blocks(model: V3Model, setup: CardSetup, shapes: Sequence[BlockShape], slabs: Slabs) -> Iterator[TrialResult]:
    memory = ExpandableAllocator() if setup.expandable else Allocator()
    memory.allocate(setup.blas_workspace)  # touch_device
    kept = setup.blas_workspace  # bytes of weights and caches in the large pool
    shared: dict[tuple[str, int], int] = {}
    # A card with only the head is handed just the rows that the head is tried with.
    state = 4 * setup.chunk * model.dimensions.hidden if isinstance(shapes[0], LayerShape) else 0
    least = most = largest_pass = least_largest_pass = 0
    for position, shape in enumerate(shapes):
        packed, layer = slabs[position], shape if isinstance(shape, LayerShape) else None
        cache = cache_tensors(layer, setup.cache) if layer else []
        originals, original_bytes = [], 0
        for step in packed.large:
            if isinstance(step, Original):
                originals.append(memory.allocate(step))
                original_bytes += step
                continue
            for size in cache if step == CACHE_HERE else [step]:
                memory.allocate(size)
                kept += size
        if layer:
            for key, size in shared_buffers(model, layer, setup.multiprocessors).items():
                if key not in shared:
                    shared[key] = size
                    memory.allocate(size)
        for block in originals:
            memory.free(block)

        worst = _trial_pass(model, shape, setup.chunk, setup.cache.quantized_tokens, True)
        best_live = _trial_pass(model, shape, setup.chunk, setup.cache.quantized_tokens, False).peak_live
        if position == 0:  # the first block counts the state's arrival as a part of its pass
            memory.allocate(state)
            largest_pass = state + worst.peak_live
        worst.play(memory)
        largest_pass, least_largest_pass = max(largest_pass, worst.peak_live), max(least_largest_pass, best_live)

        small = packed.small_reserved + SMALL_TENSORS_MARGIN
        loaded = kept + packed.small_reserved
        live = kept + small + sum(shared.values()) + state + largest_pass
        if isinstance(shape, Matrix):  # the logits stay beside the state
            live += 2 * TRIAL_LOGITS * shape.outputs
        least = max(least, loaded + max(best_live + (state if layer else 0), original_bytes))
        most = max(most, memory.peak + small + PAGE, live)
        # The final norm is a module of its own, so the head's slabs are never returned.
        returns_slabs = model.release.returns_slabs and layer is not None
        yield TrialResult(
            least=Bound(least, kept + packed.small_bytes + least_largest_pass),
            likely=Bound(max(least, most - PAGE - SMALL_TENSORS_MARGIN), live),
            most=Bound(most, live),
            resting=memory.held + small,
            loaded=loaded,
            open_slabs=packed.open_slabs,  # the most at any time, since a few KiB decide which are open at its end
            leaves_slabs_from=loaded if returns_slabs else 0,
        )
