"""Contiguous runs of blocks on cards in a fixed order.

All of it rests on one property of a cost: a run never needs less than a part of itself. Then
taking each card as far as it goes is never worse than stopping short, and the results are exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from autosplit.loaders.rule import Placement, runs
from autosplit.solver.search import last_true

NEVER = 2**50  # more than any card has

Need = Callable[[int, int, int], int]  # bytes for a card, a first block and the block after the last
Packing = Callable[["Packer", Sequence[int]], Placement | None]


class Packer:
    def __init__(self, blocks: int, need: Need, estimate: Need | None = None, floors: Sequence[Need] = ()) -> None:
        """`estimate` is near `need`, and no floor is above it. They change the time taken, never the result."""
        self.blocks, self.need, self._bounds = blocks, need, (*floors, need)
        self._rough = Packer(blocks, estimate) if estimate else None

    def with_at_most(self, card: int, blocks: int) -> Packer:
        def capped(need: Need) -> Need:
            return lambda each, start, stop: (
                NEVER if each == card and stop - start > blocks else need(each, start, stop)
            )

        estimate = capped(self._rough.need) if self._rough else None
        return Packer(self.blocks, capped(self.need), estimate, self._bounds[:-1])

    def fill(self, budgets: Sequence[int]) -> Placement | None:
        """Each card as full as it gets. None if no placement fits at all."""
        stops = [0]
        for card, budget in enumerate(budgets[:-1]):
            stops.append(self._reach(card, stops[-1], budget))
        return (*stops[1:], self.blocks) if self._finishes(len(budgets) - 1, stops[-1], budgets[-1]) else None

    def holds(self, card: int, start: int, stop: int, limit: int) -> bool:
        return all(bound(card, start, stop) <= limit for bound in self._bounds)

    def balanced(self, budgets: Sequence[int]) -> Placement | None:
        """The fewest cards, and among those placements the one whose tightest card has the most room."""
        fewest = self._on_fewest_cards(budgets, len(budgets))
        if fewest is None:
            return None
        count = sum(start < stop for start, stop in runs(fewest))
        return self._even(budgets, lambda packer, limits: packer._on_fewest_cards(limits, count), fewest)

    def spread(self, budgets: Sequence[int], least_stop: Callable[[int], int]) -> Placement | None:
        """Every card, each at least up to `least_stop(start)`. If that cannot be, the most room on any cards."""

        def on_all_cards(packer: Packer, limits: Sequence[int]) -> Placement | None:
            return packer._on_all_cards(limits, least_stop)

        if placement := on_all_cards(self, budgets):
            return self._even(budgets, on_all_cards, placement, least_stop)
        return self.closest(budgets) if self.fill(budgets) else None

    def fastest_first(self, budgets: Sequence[int], speeds: Sequence[int]) -> Placement | None:
        """As little as possible on the slowest card, then on the next slowest, and so on."""
        if not self.fill(budgets):
            return None
        limits = list(budgets)
        for card in sorted(range(len(limits)), key=lambda card: (speeds[card], -card)):
            # What the earlier cards can take at most, and from where the later ones can finish.
            start = 0
            for earlier in range(card):
                start = self._reach(earlier, start, limits[earlier])
            stop = self.blocks
            for later in range(len(limits) - 1, card, -1):
                stop = self._reach_back(later, stop, limits[later])
            least = self.need(card, start, stop) if start < stop else -1
            if self.fill([*limits[:card], least, *limits[card + 1 :]]) and least < limits[card]:
                limits[card] = least
        return self.fill(limits)

    def closest(self, budgets: Sequence[int]) -> Placement:
        """The placement whose tightest card has the most room, or is short by the least."""
        largest = budgets.index(max(budgets))
        return self._even(budgets, Packer.fill, (0,) * largest + (self.blocks,) * (len(budgets) - largest))

    def _finishes(self, card: int, start: int, limit: int) -> bool:
        return start == self.blocks or self.holds(card, start, self.blocks, limit)

    def _reach(self, card: int, start: int, limit: int) -> int:
        guess = self._rough._reach(card, start, limit) if self._rough else None
        return last_true(lambda stop: self.holds(card, start, stop, limit), start, self.blocks, guess)

    def _reach_back(self, card: int, stop: int, limit: int) -> int:
        guess = stop - self._rough._reach_back(card, stop, limit) if self._rough else None
        return stop - last_true(lambda length: self.holds(card, stop - length, stop, limit), 0, stop, guess)

    def _on_fewest_cards(self, limits: Sequence[int], most: int) -> Placement | None:
        """One more card a round. `farthest[n]` is the best start on the first n cards, with that many in use."""
        farthest: list[Placement] = [(0,) * n for n in range(len(limits) + 1)]
        for _ in range(most):
            before, farthest = farthest, [()]
            for card, limit in enumerate(limits):
                start, without = max(before[card], default=0), max(farthest[card], default=0)
                if card == len(limits) - 1 and not self._finishes(card, start, limit):
                    farthest.append((*farthest[card], without))
                    continue
                # A card that could not beat the others even by reaching one block further is left out.
                further = max(start, without) + 1
                worthwhile = further <= self.blocks and self.holds(card, start, further, limit)
                stop = self._reach(card, start, limit) if worthwhile or start > without else without
                farthest.append((*before[card], stop) if stop > without else (*farthest[card], without))
            if farthest[-1][-1] == self.blocks:
                return farthest[-1]
        return None

    def _on_all_cards(self, limits: Sequence[int], least_stop: Callable[[int], int]) -> Placement | None:
        shortest = [(start, stop) for start in range(self.blocks) if (stop := least_stop(start)) <= self.blocks]
        if not all(any(self.need(card, *run) <= limit for run in shortest) for card, limit in enumerate(limits)):
            return None
        reach = cache(lambda card, start: self._reach(card, start, limits[card]))

        @cache
        def can_finish(card: int, start: int) -> bool:
            return start == self.blocks or (card < len(limits) and can_finish(card + 1, reach(card, start)))

        @cache
        def from_card(card: int, start: int) -> Placement | None:
            if card == len(limits):
                return () if start == self.blocks else None
            for stop in range(reach(card, start), least_stop(start) - 1, -1):
                if (rest := from_card(card + 1, stop)) is not None:
                    return (stop, *rest)
                if not can_finish(card + 1, stop):  # leaving still more for the others cannot help
                    break
            return None

        return from_card(0, 0)

    def _room(self, budgets: Sequence[int], placement: Placement, cards: Sequence[int] | None = None) -> int:
        spans = runs(placement)
        used = [card for card in cards or range(len(spans)) if spans[card][0] < spans[card][1]]
        return min(budgets[card] - self.need(card, *spans[card]) for card in used)

    def _even(
        self, budgets: Sequence[int], pack: Packing, best: Placement, least_stop: Callable[[int], int] | None = None
    ) -> Placement:
        """Raise the room that every card must keep until `pack` finds nothing."""

        def keeping(room: int) -> Placement | None:
            return pack(self, [budget - room for budget in budgets])

        if self._rough:  # start near the answer, and go up a placement at a time
            guess = self._rough._even(budgets, pack, best, least_stop)
            best = max(guess, best, key=lambda placement: self._room(budgets, placement))
            while better := keeping(self._room(budgets, best) + 1):
                best = better
        else:
            room = last_true(lambda room: keeping(room) is not None, self._room(budgets, best), max(budgets))
            best = keeping(room) or best
        return self._level(budgets, best, least_stop or (lambda start: start + 1))

    def _level(self, budgets: Sequence[int], placement: Placement, least_stop: Callable[[int], int]) -> Placement:
        """Only the tightest card is settled so far. Even out each pair of neighbours too."""
        used = [card for card, (start, stop) in enumerate(runs(placement)) if start < stop]
        settled = False
        while not settled:
            settled = True
            for pair in pairwise(used):
                left, right = pair
                start, stop = runs(placement)[left]
                gap = self._room(budgets, placement, [right]) - self._room(budgets, placement, [left])
                stop += -1 if gap > 0 else 1
                moved = (*placement[:left], *[stop] * (right - left), *placement[right:])
                allowed = stop >= least_stop(start) and placement[right] >= least_stop(stop)
                room, gainer_first = self._room(budgets, placement, pair), pair[:: -1 if gap > 0 else 1]
                if allowed and all(self.holds(x, *runs(moved)[x], budgets[x] - room - 1) for x in gainer_first):
                    placement, settled = moved, False
        return placement
