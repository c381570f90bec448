"""Runs of consecutive blocks on cards in a fixed order.

Everything here rests on one property of costs: adding a block to a card never lowers its memory use. Then filling each
card as far as it goes is never worse than stopping short, and the results are exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from autosplit.loaders.contract.layout import Placement, runs
from autosplit.solver.search import last_true

NEVER = 2**50  # a need that no card meets

Need = Callable[[int, int, int], int]  # the bytes that a card needs, given its first block and the one after its last
Packing = Callable[["Packer", Sequence[int]], Placement | None]  # one of Packer's methods, which take each card's limit


class Packer:
    def __init__(self, blocks: int, need: Need, estimate: Need | None = None, floors: Sequence[Need] = ()) -> None:
        """`need` is slow. `estimate` is near it, and no floor is above it. Those two only make a search faster."""
        self.blocks, self.need, self._bounds = blocks, need, (*floors, need)
        self._by_estimate = Packer(blocks, estimate) if estimate else None

    def with_at_most(self, card: int, blocks: int) -> Packer:
        def capped(need: Need) -> Need:
            return lambda each, start, stop: (
                NEVER if each == card and stop - start > blocks else need(each, start, stop)
            )

        estimate = capped(self._by_estimate.need) if self._by_estimate else None
        return Packer(self.blocks, capped(self.need), estimate, self._bounds[:-1])

    def holds(self, card: int, start: int, stop: int, limit: int) -> bool:
        return all(bound(card, start, stop) <= limit for bound in self._bounds)

    def fill(self, limits: Sequence[int]) -> Placement | None:
        """Each card as full as it gets. Like the strategies below, it gives None if no placement fits."""
        stops = [0]
        for card, limit in enumerate(limits[:-1]):
            stops.append(self._furthest_stop(card, stops[-1], limit))
        return (*stops[1:], self.blocks) if self._holds_the_rest(len(limits) - 1, stops[-1], limits[-1]) else None

    def balanced(self, limits: Sequence[int]) -> Placement | None:
        """The fewest cards, and among those placements the one whose fullest card has the most headroom."""
        fewest = self._on_fewest_cards(limits, len(limits))
        if fewest is None:
            return None
        count = sum(1 for run in runs(fewest) if run)
        return self._with_most_headroom(limits, lambda packer, lower: packer._on_fewest_cards(lower, count), fewest)

    def spread(self, limits: Sequence[int], least_stop: Callable[[int], int]) -> Placement | None:
        """Every card gets the blocks up to `least_stop(start)` or more. If that cannot be, any cards will do."""

        def on_all_cards(packer: Packer, lower: Sequence[int]) -> Placement | None:
            return packer._on_all_cards(lower, least_stop)

        if placement := on_all_cards(self, limits):
            return self._with_most_headroom(limits, on_all_cards, placement, least_stop)
        return self.closest(limits) if self.fill(limits) else None

    def fastest_first(self, limits: Sequence[int], speeds: Sequence[int]) -> Placement | None:
        """As little as possible on the slowest card, then on the next slowest, and so on."""
        if not self.fill(limits):
            return None
        limits = list(limits)
        for card in sorted(range(len(limits)), key=lambda card: (speeds[card], -card)):
            # It must take the blocks that neither the cards before it nor those after it can hold.
            start, stop = 0, self.blocks
            for earlier in range(card):
                start = self._furthest_stop(earlier, start, limits[earlier])
            for later in range(len(limits) - 1, card, -1):
                stop = self._earliest_start(later, stop, limits[later])
            least = self.need(card, start, stop) if start < stop else -1  # no run holds within -1
            if self.fill([*limits[:card], least, *limits[card + 1 :]]) and least < limits[card]:
                limits[card] = least
        return self.fill(limits)

    def closest(self, limits: Sequence[int]) -> Placement:
        """The placement whose fullest card has the most headroom, or is short by the least."""
        largest = limits.index(max(limits))
        all_on_largest = (0,) * largest + (self.blocks,) * (len(limits) - largest)
        return self._with_most_headroom(limits, Packer.fill, all_on_largest)

    def _holds_the_rest(self, card: int, start: int, limit: int) -> bool:
        return start == self.blocks or self.holds(card, start, self.blocks, limit)

    def _furthest_stop(self, card: int, start: int, limit: int) -> int:
        guess = self._by_estimate._furthest_stop(card, start, limit) if self._by_estimate else None
        return last_true(lambda stop: self.holds(card, start, stop, limit), start, self.blocks, guess)

    def _earliest_start(self, card: int, stop: int, limit: int) -> int:
        guess = stop - self._by_estimate._earliest_start(card, stop, limit) if self._by_estimate else None
        return stop - last_true(lambda length: self.holds(card, stop - length, stop, limit), 0, stop, guess)

    def _on_fewest_cards(self, limits: Sequence[int], most: int) -> Placement | None:
        """Each round allows one more card to be used.

        `best[n]` is the placement on the first n cards that gets through the most blocks with so many in use.
        """
        best: list[Placement] = [(0,) * n for n in range(len(limits) + 1)]
        for _ in range(most):
            with_one_fewer, best = best, [()]
            for card, limit in enumerate(limits):
                start, stop_if_unused = max(with_one_fewer[card], default=0), max(best[card], default=0)
                stop = stop_if_unused
                if card < len(limits) - 1 or self._holds_the_rest(card, start, limit):
                    # The search is slow, so it is skipped for a card that cannot get even one block further.
                    one_further = max(start, stop_if_unused) + 1
                    gets_further = one_further <= self.blocks and self.holds(card, start, one_further, limit)
                    if gets_further or start > stop_if_unused:
                        stop = self._furthest_stop(card, start, limit)
                best.append((*with_one_fewer[card], stop) if stop > stop_if_unused else (*best[card], stop_if_unused))
            if best[-1][-1] == self.blocks:
                return best[-1]
        return None

    def _on_all_cards(self, limits: Sequence[int], least_stop: Callable[[int], int]) -> Placement | None:
        shortest_runs = [(start, stop) for start in range(self.blocks) if (stop := least_stop(start)) <= self.blocks]
        for card, limit in enumerate(limits):
            if not any(self.need(card, *run) <= limit for run in shortest_runs):
                return None
        furthest_stop = cache(lambda card, start: self._furthest_stop(card, start, limits[card]))

        @cache
        def can_finish(card: int, start: int) -> bool:
            return start == self.blocks or (card < len(limits) and can_finish(card + 1, furthest_stop(card, start)))

        @cache
        def from_card(card: int, start: int) -> Placement | None:
            if card == len(limits):
                return () if start == self.blocks else None
            for stop in range(furthest_stop(card, start), least_stop(start) - 1, -1):
                if (rest := from_card(card + 1, stop)) is not None:
                    return (stop, *rest)
                if not can_finish(card + 1, stop):  # leaving still more for the others cannot help
                    break
            return None

        return from_card(0, 0)

    def _headroom(self, limits: Sequence[int], placement: Placement, cards: Sequence[int] | None = None) -> int:
        """The least among the cards that are in use, or among `cards`."""
        used = {card: run for card, run in enumerate(runs(placement)) if run and (cards is None or card in cards)}
        return min(limits[card] - self.need(card, run.start, run.stop) for card, run in used.items())

    def _with_most_headroom(
        self, limits: Sequence[int], pack: Packing, best: Placement, least_stop: Callable[[int], int] | None = None
    ) -> Placement:
        """Improves on `best`, by raising the headroom that every card must keep until `pack` finds nothing."""

        def keeping(headroom: int) -> Placement | None:
            return pack(self, [limit - headroom for limit in limits])

        if self._by_estimate:  # start near the answer, and go up one placement at a time
            guess = self._by_estimate._with_most_headroom(limits, pack, best, least_stop)
            best = max(guess, best, key=lambda placement: self._headroom(limits, placement))
            while better := keeping(self._headroom(limits, best) + 1):
                best = better
        else:
            headroom = last_true(lambda each: keeping(each) is not None, self._headroom(limits, best), max(limits))
            best = keeping(headroom) or best
        return self._evened_out(limits, best, least_stop or (lambda start: start + 1))

    def _evened_out(self, limits: Sequence[int], placement: Placement, least_stop: Callable[[int], int]) -> Placement:
        """So far only the fullest card is settled. This moves blocks between neighbours while the fuller one gains."""
        used = [card for card, run in enumerate(runs(placement)) if run]
        has_moved = True
        while has_moved:
            has_moved = False
            for left, right in pairwise(used):
                right_headroom = self._headroom(limits, placement, [right])
                left_headroom = self._headroom(limits, placement, [left])
                receiver, giver = (right, left) if right_headroom > left_headroom else (left, right)
                boundary = placement[left] + (1 if receiver == left else -1)
                if boundary < least_stop(runs(placement)[left].start) or placement[right] < least_stop(boundary):
                    continue
                moved = (*placement[:left], *[boundary] * (right - left), *placement[right:])
                wanted = min(left_headroom, right_headroom) + 1
                if all(
                    self.holds(card, runs(moved)[card].start, moved[card], limits[card] - wanted)
                    for card in (receiver, giver)
                ):
                    placement, has_moved = moved, True
        return placement
