"""_load_autosplit in model_ls.py: load a module, run a chunk through it, and move on when the card is full.

Where it stops depends on the allocator's state and on the experts' routing, so each run of modules has a range: a
number below `least` is surely too small for it, and one of `most` surely enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from autosplit.common.units import GIB, MIB, round_up
from autosplit.loaders.exllamav3.forward import Pass
from autosplit.loaders.exllamav3.layers import Model
from autosplit.loaders.exllamav3.weights import CACHE_HERE, SLAB, Original, Slabs
from autosplit.loaders.rule import Landing, Leftover, Placement, Room, runs, shortest_decimal
from autosplit.loaders.shapes import LayerShape, Matrix
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, Allocator, ExpandableAllocator
from autosplit.memory.trace import Trace

TRIAL_LOGITS = 32  # max_output_size
EXTENSION_BYTES = 38 * MIB  # outside PyTorch: 4 MiB of locks and a little, and two workspaces (exl3_devctx.cu)
_LEAST_EXTENSION_BYTES = 16 * MIB
_TRIFLES = 3 * SMALL_SEGMENT  # pointer tables, rotary frequencies, block tables, and tensors of one row
_SLAB_PAGES = round_up(SLAB, PAGE) + PAGE  # what one slab can touch of an expandable segment
_NARROWEST_INTERVAL = 0.01  # GiB


class Reach(NamedTuple):
    """What a card has been through once a module is on it."""

    least: int
    most: int
    likely: int
    live: int  # allocated, with the largest pass on top: what the margin is added to
    least_live: int
    resting: int  # reserved after the load
    loaded: int  # the least that holds the weights and caches
    slabs_left: int  # that stay on the card if the module moves on after all
    leaves_from: int  # the least room in which it gets far enough to leave them

    def peak(self, margin: int, running: int) -> int:
        return max(self.most, self.live + margin, running)


class Load(NamedTuple):
    """The settings that the trial depends on."""

    cache: str
    tokens: int
    slots: int
    history: int
    chunk: int
    multiprocessors: int
    workspace: int
    expandable: bool


@lru_cache(maxsize=512)
def trial_pass(model: Model, shape: LayerShape | Matrix, chunk: int, quantized_tokens: int, worst: bool) -> Trace:
    """The module's own pass, then its `autosplit_extra_measure`."""
    release = model.release
    staged = min(chunk, quantized_tokens) if release.bounds_staging or not worst else 0
    step = Pass(
        model, chunk, chunk, staged or (quantized_tokens and release.staged_tokens(chunk, quantized_tokens)), worst
    )
    if isinstance(shape, Matrix):
        step.head(shape, min(chunk, TRIAL_LOGITS))
        return step.trace
    step.layer(shape)
    if quantized_tokens and model.is_paged(shape) and release.bounds_staging:
        sizes = [2 * release.trial_staged_tokens * shape.kv_width] * 2 + [step.partial_results(shape)]
        step.trace.free(*[step.trace.allocate(size) for size in sizes])
    if shape.expert and shape.expert.up.quantized and release.margin:
        step.trace.free(step.trace.allocate(sum(step.expert_bound(shape.expert))))
    return step.trace


class CardTrial:
    """The modules from one start on, tried on a card with no limit. It goes only as far as it is asked."""

    def __init__(self, model: Model, load: Load, shapes: Sequence[LayerShape | Matrix], slabs: Slabs) -> None:
        self._reaches: list[Reach] = []
        self._steps = _try_modules(model, load, shapes, slabs)

    def __getitem__(self, count: int) -> Reach:
        while len(self._reaches) < count:
            self._reaches.append(next(self._steps))
        return self._reaches[count - 1]


def _try_modules(model: Model, load: Load, shapes: Sequence[LayerShape | Matrix], slabs: Slabs) -> Iterator[Reach]:
    memory = ExpandableAllocator() if load.expandable else Allocator()
    memory.allocate(load.workspace)  # touch_device
    kept, shared, seen = load.workspace, 0, set()
    state = 4 * load.chunk * model.dimensions.hidden
    quantized_tokens = load.tokens * (load.cache != "fp16")
    least = most = largest = least_largest = 0
    for position, shape in enumerate(shapes):
        packed, layer = slabs[position], shape if isinstance(shape, LayerShape) else None
        cache = model.cache(layer, load.cache, load.tokens, load.slots, load.history) if layer else []
        originals = []
        for size in (each for step in packed.large for each in (cache if step == CACHE_HERE else [step])):
            block = memory.allocate(size)
            if isinstance(size, Original):
                originals.append(block)
            else:
                kept += size
        for key, size in (model.shared_buffers(layer, load.multiprocessors) if layer else {}).items():
            if key not in seen:
                seen.add(key)
                shared += size
                memory.allocate(size)
        for block in originals:
            memory.free(block)
        if not position:
            state = state if layer else 0  # the head is handed only the rows that it is tried with
            memory.allocate(state)
        worst, best = (trial_pass(model, shape, load.chunk, quantized_tokens, each) for each in (True, False))
        worst.play(memory)

        # The first module on a card counts the state's arrival as a part of its pass.
        largest = max(largest, worst.peak_live + state * (not position))
        least_largest = max(least_largest, best.peak_live)
        output = state + (2 * TRIAL_LOGITS * shape.outputs if isinstance(shape, Matrix) else 0)  # `params` holds both
        live = kept + packed.small_bytes
        small = packed.small_reserved + _TRIFLES
        passing = max(
            state * bool(layer) + best.peak_live, sum(size for size in packed.large if isinstance(size, Original))
        )
        loaded = kept + packed.small_reserved
        undone = model.release.returns_slabs and layer  # the final norm is a module of its own, and stays
        least = max(least, loaded + passing)
        most = max(most, memory.peak + small + PAGE, kept + small + shared + output + largest)
        yield Reach(
            least=least,
            most=most,
            likely=max(least, most - PAGE - _TRIFLES),
            live=kept + small + shared + output + largest,
            least_live=live + least_largest,
            resting=memory.held + small,
            loaded=loaded,
            slabs_left=packed.open_slabs,  # not only those open at its end, which a few KiB decide
            leaves_from=loaded if undone else 0,
        )


@dataclass(frozen=True)
class TrialRule:
    blocks: int
    reach: Callable[[int, int, Room], Reach]
    running: Callable[[int, int, Room], int]  # what a full context needs once the run is loaded
    beside: int  # a vision tower, loaded before on the first card used
    margin: int
    caps_each_load: bool
    uncounted: Callable[[Room], int]  # what the loader reserves before a number starts to count

    def replay(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        def stop_of(card: int, start: int, bound: str) -> int:
            stop = start
            while (
                numbers[card] > 0
                and stop < self.blocks
                and self._short(start, stop + 1, numbers[card], rooms[card], bound) <= 0
            ):
                stop += 1
            return stop

        def finished(stops: Placement, bound: str) -> Landing:
            for card in range(len(stops), len(rooms)):
                stops = (*stops, stop_of(card, max(stops, default=0), bound))
            if stops[-1] == self.blocks:
                return Landing(stops)
            last = max((card for card, number in enumerate(numbers) if number > 0), default=0)
            start = stops[last - 1] if last else 0
            short = self._short(start, self.blocks, numbers[last], rooms[last]._replace(usable=2**62), "most")
            return Landing((*stops[:last], *[self.blocks] * (len(stops) - last)), max(0, short))

        landings = [finished((), "likely")]
        paths: dict[int, Placement] = {0: ()}
        for card in range(len(rooms)):
            before, paths = paths, {}
            for start, path in before.items():
                for stop in range(stop_of(card, start, "most"), stop_of(card, start, "least") + 1):
                    paths.setdefault(stop, (*path, stop))
                    landings.append(finished((*path, stop), "most"))
        likeliest, *others = (self._with_leftovers(each, numbers, rooms) for each in dict.fromkeys(landings))
        return [likeliest, *(each._replace(ceilings=self._ceilings(each, numbers, rooms)) for each in others)]

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        numbers = []
        for (start, stop), room in zip(runs(placement), rooms, strict=True):
            if start == stop:
                numbers.append("0")
                continue
            low = (self.reach(start, stop, room).most + self._already(start, room, hopeful=False)) / GIB
            if stop == self.blocks:
                numbers.append(str(max(round(room.total / GIB), math.ceil(low))))
                continue
            # Within the card's budget too, so that it is safe even if the loader should take more than foreseen.
            following, already = self.reach(start, stop + 1, room), self._already(start, room, hopeful=True)
            high = min(following.least, self._safe_cap(start, stop, room))
            avoidable = (following.leaves_from + already) / GIB > low + _NARROWEST_INTERVAL
            if avoidable and self._leftover(start, stop, high, room).growth:
                high = following.leaves_from
            numbers.append(shortest_decimal(low, max((high + already) / GIB, low + _NARROWEST_INTERVAL)))
        return ",".join(numbers)

    def _leftover(self, start: int, stop: int, cap: int, room: Room) -> Leftover:
        """The next module is loaded here before it is found too large, and the slabs that it left open are kept."""
        if start == stop or stop == self.blocks:
            return Leftover()
        reach, following = self.reach(start, stop, room), self.reach(start, stop + 1, room)
        slabs = min(following.slabs_left, (cap - reach.loaded) // SLAB)
        if slabs <= 0 or cap < following.leaves_from:
            return Leftover()
        size, running = slabs * _SLAB_PAGES, self.running(start, stop, room)
        return Leftover(size, reach.peak(self.margin, running + size) - reach.peak(self.margin, running))

    def _with_leftovers(self, landing: Landing, numbers: Sequence[float], rooms: Sequence[Room]) -> Landing:
        leftovers = (
            self._leftover(start, stop, self._cap(start, number, room), room)
            for (start, stop), number, room in zip(runs(landing.placement), numbers, rooms, strict=True)
        )
        return landing._replace(leftovers=tuple(leftovers))

    def _beyond_trial(self, start: int, stop: int, room: Room) -> int:
        """What a card needs on top of the most that its trial has seen."""
        excess = max(0, self.running(start, stop, room) - self.reach(start, stop, room).live)
        return excess + EXTENSION_BYTES + self.beside * (start == 0)

    def _safe_cap(self, start: int, stop: int, room: Room) -> int:
        return room.budget - self._beyond_trial(start, stop, room)

    def _cap(self, start: int, number: float, room: Room, margin: int = 0) -> int:
        """The most that a trial can take, by its number and by the card."""
        free = room.usable - margin - _LEAST_EXTENSION_BYTES - self.beside * (start == 0)
        return min(int(number * GIB) - self._already(start, room, hopeful=True), free)

    def _ceilings(self, landing: Landing, numbers: Sequence[float], rooms: Sequence[Room]) -> tuple[int, ...]:
        cards = zip(runs(landing.placement), numbers, rooms, landing.leftovers, strict=True)
        return tuple(
            self._cap(start, number, room, self.margin) + self._beyond_trial(start, stop, room) + leftover.size
            if start < stop
            else 0
            for (start, stop), number, room, leftover in cards
        )

    def _already(self, start: int, room: Room, *, hopeful: bool) -> int:
        """What a number has to cover beside the run. An earlier model may have filled what is uncounted."""
        earlier = room.held + self.beside * (start == 0)
        return (0 if self.caps_each_load else earlier) - self.uncounted(room) * (hopeful or not earlier)

    def _short(self, start: int, stop: int, number: float, room: Room, bound: str) -> float:
        """By how much the number or the card is too small for the loader to accept the run."""
        reach, hopeful = self.reach(start, stop, room), bound == "least"
        need: int = getattr(reach, bound)
        physical = max(need, (reach.least_live if hopeful else reach.live) + self.margin)
        physical += (_LEAST_EXTENSION_BYTES if hopeful else EXTENSION_BYTES) + self.beside * (start == 0)
        return max(need + self._already(start, room, hopeful=hopeful) - number * GIB, physical - room.usable)
