"""Runs of consecutive blocks on cards in a fixed order.

Adding a block to a card hardly ever lowers its memory use. So filling each card as far as it goes is no worse than
stopping short, and the searches are simple. Only `fill`, which decides whether anything fits, allows for exceptions.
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
    def __init__(
        self,
        blocks: int,
        need: Need,
        estimate: Need | None = None,
        floor: Need | None = None,
        swing: Callable[[], int] = lambda: 0,
    ) -> None:
        """`need` is slow. `estimate` is near it, and `floor` is never above it. Those two only make a search faster.

        `swing` gives the most by which a part of a run can need more than the whole run.
        """
        self.blocks, self.need, self._estimate, self._floor, self._swing = blocks, need, estimate, floor, swing
        self.by_estimate = Packer(blocks, estimate) if estimate else self
        self._unrestricted = self

    def stopping_before(self, card: int, run: range) -> Packer:
        """A packer that does not give `card` this run, or a longer one with the same start."""

        def without_it(need: Need) -> Need:
            return lambda each, start, stop: (
                NEVER if (each, start) == (card, run.start) and stop >= run.stop else need(each, start, stop)
            )

        estimate = self._estimate and without_it(self._estimate)
        packer = Packer(self.blocks, without_it(self.need), estimate, self._floor, self._swing)
        packer._unrestricted = self._unrestricted
        return packer

    def holds(self, card: int, start: int, stop: int, limit: int) -> bool:
        if self._floor and self._floor(card, start, stop) > limit:
            return False
        return self.need(card, start, stop) <= limit

    def fill(self, limits: Sequence[int]) -> Placement | None:
        """Each card as full as it gets. Like the strategies below, it gives None if no placement fits."""
        if swing := self._swing():
            return self._backtracking(limits, lambda start: start, swing)
        return self._greedy(limits)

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
        return self.closest(limits) if self._greedy(limits) else None

    def fastest_first(self, limits: Sequence[int], speeds: Sequence[int]) -> Placement | None:
        """As little as possible on the slowest card, then on the next slowest, and so on."""
        if not self._greedy(limits):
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
            if self._greedy([*limits[:card], least, *limits[card + 1 :]]) and least < limits[card]:
                limits[card] = least
        return self._greedy(limits)

    def closest(self, limits: Sequence[int]) -> Placement:
        """The placement whose fullest card has the most headroom, or is short by the least."""
        largest = limits.index(max(limits))
        all_on_largest = (0,) * largest + (self.blocks,) * (len(limits) - largest)
        return self._with_most_headroom(limits, Packer._greedy, all_on_largest)

    def _greedy(self, limits: Sequence[int]) -> Placement | None:
        stops = [0]
        for card, limit in enumerate(limits[:-1]):
            stops.append(self._furthest_stop(card, stops[-1], limit))
        return (*stops[1:], self.blocks) if self._holds_the_rest(len(limits) - 1, stops[-1], limits[-1]) else None

    def _holds_the_rest(self, card: int, start: int, limit: int) -> bool:
        return start == self.blocks or self.holds(card, start, self.blocks, limit)

    def _furthest_stop(self, card: int, start: int, limit: int) -> int:
        guess = self.by_estimate._furthest_stop(card, start, limit) if self._estimate else None
        return last_true(lambda stop: self.holds(card, start, stop, limit), start, self.blocks, guess)

    def _earliest_start(self, card: int, stop: int, limit: int) -> int:
        guess = stop - self.by_estimate._earliest_start(card, stop, limit) if self._estimate else None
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
        return self._backtracking(limits, least_stop, swing=0)

    def _backtracking(self, limits: Sequence[int], least_stop: Callable[[int], int], swing: int) -> Placement | None:
        """Tries each card's stops from the furthest to `least_stop(start)`, while the later cards might finish."""
        last = len(limits) - 1

        @cache
        def furthest_possible(card: int, start: int) -> int:
            """One more block is over the limit by more than `swing`, so no longer run can hold."""
            return self._unrestricted._furthest_stop(card, start, limits[card] + swing)

        @cache
        def might_finish(card: int, start: int) -> bool:
            if card == last:
                return self._unrestricted._holds_the_rest(card, start, limits[card] + swing)
            return might_finish(card + 1, furthest_possible(card, start))

        @cache
        def from_card(card: int, start: int) -> Placement | None:
            if card == last:
                holds = least_stop(start) <= self.blocks and self._holds_the_rest(card, start, limits[card])
                return (self.blocks,) if holds else None
            for stop in range(furthest_possible(card, start), least_stop(start) - 1, -1):
                if stop > start and not self.holds(card, start, stop, limits[card]):
                    continue
                if not might_finish(card + 1, stop):  # leaving still more for the others cannot help
                    break
                if (rest := from_card(card + 1, stop)) is not None:
                    return (stop, *rest)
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

        if self._estimate:  # start near the answer, and go up one placement at a time
            guess = self.by_estimate._with_most_headroom(limits, pack, best, least_stop)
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
