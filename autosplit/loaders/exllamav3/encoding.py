"""ExLlamaV3's splits. A number limits what PyTorch may reserve on a card during the trial (see trial.py)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from autosplit.common.units import GIB, round_up
from autosplit.loaders.contract.cost import Component, Cost, components_beside
from autosplit.loaders.contract.encoding import (
    UNLIMITED,
    Encoding,
    Landing,
    Leftover,
    Room,
    last_listed,
    shortest_decimal,
)
from autosplit.loaders.contract.layout import Placement, runs
from autosplit.loaders.exllamav3.cost import V3Costs
from autosplit.loaders.exllamav3.trial import Bound, TrialResult
from autosplit.loaders.exllamav3.weights import SLAB
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, segment_for

_SLAB_PAGES = round_up(SLAB, PAGE) + PAGE  # the pages of an expandable segment that one slab can touch
_NARROWEST_INTERVAL = 0.01  # GiB

Estimate = Literal["least", "likely", "most"]  # of what the trial needs, as in TrialResult


class TrialEncoding(Encoding):
    def __init__(self, costs: V3Costs, components: Sequence[Component]) -> None:
        """The `components` are loaded before the model."""
        self._costs, self._components, self._blocks = costs, components, len(costs.blocks)
        self._release = costs.blocks.model.release
        # The loader's scripts load a prediction head with the model's split, so the first number has to hold all of it.
        self._least_first_number = components_beside(range(1), components).between_passes if costs.settings.mtp else 0

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        return ",".join(map(self._number_for, runs(placement), rooms))

    def decode(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        def stop_of(card: int, start: int, estimate: Estimate) -> int:
            stop = start
            while numbers[card] > 0 and stop < self._blocks:
                if self._short(range(start, stop + 1), numbers[card], rooms[card], estimate) > 0:
                    break
                stop += 1
            return stop

        def completed(stops: Placement, estimate: Estimate) -> Landing:
            """Goes on with the cards after those in `stops`."""
            for card in range(len(stops), len(rooms)):
                stops = (*stops, stop_of(card, max(stops, default=0), estimate))
            if stops[-1] == self._blocks:
                return Landing(stops, max(0, self._least_first_number - next(filter(None, numbers)) * GIB))
            # The loader gives up. We show the rest on the last card that is listed.
            last = last_listed(numbers)
            rest = range(stops[last - 1] if last else 0, self._blocks)
            short = self._short(rest, numbers[last], rooms[last]._replace(usable=UNLIMITED), "most")
            return Landing((*stops[:last], *[self._blocks] * (len(stops) - last)), max(0, short))

        landings = [completed((), "likely")]
        ways_to: dict[int, Placement] = {0: ()}  # each block at which the next card may start, and one way there
        for card in range(len(rooms)):
            starts, ways_to = ways_to, {}
            for start, way in starts.items():
                for stop in range(stop_of(card, start, "most"), stop_of(card, start, "least") + 1):
                    ways_to.setdefault(stop, (*way, stop))
                    landings.append(completed((*way, stop), "most"))
        likeliest, *others = (self._with_leftovers(each, numbers, rooms) for each in dict.fromkeys(landings))
        return [likeliest, *(self._with_ceilings(each, numbers, rooms) for each in others)]

    def refusal(self, title: str, short: str) -> str:
        return f"{title} would refuse this split: the numbers are {short} too small for weights, cache and a chunk."

    def _number_for(self, run: range, room: Room) -> str:
        if not run:
            return "0"
        low = (self._trial(run, room).most.reserved + self._counted_before(run, room, "most")) / GIB
        if run.start == 0:
            low = max(low, self._least_first_number / GIB)
        if run.stop == self._blocks:
            return str(max(round(room.total / GIB), math.ceil(low)))
        # Too small for one more block, and within the card's budget, so that it is safe even if the loader takes that.
        one_more, counted = self._trial(range(run.start, run.stop + 1), room), self._counted_before(run, room, "least")
        high = min(one_more.least.reserved, room.budget - self._beyond_trial(run, room))
        if self._leftover(run, high, room).peak_growth:  # a lower number leaves fewer slabs, or none
            high = one_more.leaves_slabs_from
        return shortest_decimal(low, max((high + counted) / GIB, low + _NARROWEST_INTERVAL))

    def _short(self, run: range, number: float, room: Room, estimate: Estimate) -> float:
        """By how much the number or the card is too small for the loader to accept the run."""
        need: Bound = getattr(self._trial(run, room), estimate)
        beside = self._surely_beside(run) if estimate == "least" else self._most_beside(run, room)
        on_card = self._costs.to_pass(need) + beside
        return max(need.reserved + self._counted_before(run, room, estimate) - number * GIB, on_card - room.usable)

    def _counted_before(self, run: range, room: Room, estimate: Estimate) -> int:
        """What a number has to cover beside the run. It is negative where the run gets some memory for free."""
        earlier_models = room.held + self._beside(run).between_passes
        if not self._release.caps_each_load:
            return room.reserved_before if self._costs.settings.loads_first else earlier_models
        if earlier_models and estimate != "least":  # they may have used up the free part
            return 0
        # set_memory_fraction_use adds to the number what touch_device has just reserved.
        workspace = self._costs.blas_workspaces[0 if estimate == "least" else -1]
        return -SMALL_SEGMENT - (round_up(workspace, PAGE) if self._costs.expandable else segment_for(workspace))

    def _most_reserved(self, run: range, number: float, room: Room, kept_free: int = 0) -> int:
        """The most that a trial can reserve, going by its number and by the card."""
        free = room.usable - kept_free - self._surely_beside(run)
        return min(int(number * GIB) - self._counted_before(run, room, "least"), free)

    def _beyond_trial(self, run: range, room: Room) -> int:
        """What a card needs on top of the most that its trial has seen."""
        growth = self._running(run, room) - self._trial(run, room).most.live
        return max(growth, self._costs.beside_trial(room.device, run)) + self._beside(run).between_passes

    def _leftover(self, run: range, most_reserved: int, room: Room) -> Leftover:
        """The next block is loaded on this card before it is found too large, and its open slabs stay."""
        if not run or run.stop == self._blocks:
            return Leftover()
        trial, one_more = self._trial(run, room), self._trial(range(run.start, run.stop + 1), room)
        slabs = min(one_more.open_slabs, (most_reserved - trial.loaded) // SLAB)
        if slabs <= 0 or most_reserved < one_more.leaves_slabs_from:
            return Leftover()
        size, running, peak = slabs * _SLAB_PAGES, self._running(run, room), partial(self._costs.peak, room.device, run)
        return Leftover(size, peak(running + size) - peak(running))

    def _with_leftovers(self, landing: Landing, numbers: Sequence[float], rooms: Sequence[Room]) -> Landing:
        cards = zip(runs(landing.placement), numbers, rooms, strict=True)
        leftovers = (self._leftover(run, self._most_reserved(run, number, room), room) for run, number, room in cards)
        return landing._replace(leftovers=tuple(leftovers))

    def _with_ceilings(self, landing: Landing, numbers: Sequence[float], rooms: Sequence[Room]) -> Landing:
        def ceiling(run: range, number: float, room: Room, leftover: Leftover) -> int:
            if not run:
                return 0
            in_trial = self._most_reserved(run, number, room, self._costs.kept_free)
            return in_trial + self._beyond_trial(run, room) + leftover.size

        ceilings = list(map(ceiling, runs(landing.placement), numbers, rooms, landing.leftovers))
        ceilings[last_listed(numbers)] = UNLIMITED  # it is given the rest whether or not that passes
        return landing._replace(ceilings=tuple(ceilings))

    def _trial(self, run: range, room: Room) -> TrialResult:
        trial = self._costs.trial(room.device, run)
        if not (self._release.slab_limit and self._beside(run).weights):
            return trial
        # The model fills the rest of a slab that its vision tower or its head has opened, and may so need one fewer.
        return trial._replace(least=Bound(trial.least.reserved - SLAB, trial.least.live - SLAB))

    def _running(self, run: range, room: Room) -> int:
        return self._costs.running(room.device, run, self._beside(run).temporary)

    def _surely_beside(self, run: range) -> int:
        """The least that is on the card during a trial, beside what the trial itself has allocated."""
        components = self._beside(run)
        return components.weights + components.cache

    def _most_beside(self, run: range, room: Room) -> int:
        return self._beside(run).between_passes + self._costs.beside_trial(room.device, run)

    def _beside(self, run: range) -> Cost:
        return components_beside(run, self._components)
