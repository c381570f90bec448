"""The search for a layer split: one model with one choice of settings, in consecutive blocks over the cards.

The packer proposes a placement. We turn it into the split's numbers, put those through the loader's own rule, and
cost everything that may come of them. Only that verdict decides whether a split fits.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.contract.encoding import UNLIMITED, Landing, Room, numbers_in
from autosplit.loaders.contract.layout import CardOrder, Device, Placement, layout_of, runs
from autosplit.solver.budget import CardBudget
from autosplit.solver.costing import Costs
from autosplit.solver.placement import NEVER, Need, Packer, Packing
from autosplit.solver.search import last_true
from autosplit.solver.verdict import Outcome, Verdict


class Policy(NamedTuple):
    strategy: str = "balanced"
    reserve_last: int = 0  # bytes to leave free on the card with the last block, beyond its reserve
    fewer_bits: float = 0.0  # for each quantized weight, to ask what a smaller quantization would do
    free_offloads: frozenset[str] = frozenset()  # the options for offloading whose values are ours to choose
    order: CardOrder | None = None  # of the cards. None leaves it to the search, among those that the loader allows
    last_resorts: tuple[tuple[int, ...], ...] = ()  # groups of cards. Each stays empty if those before it suffice
    ram_bandwidth: int | None = None  # GB/s, if the user has said


class LayerSplit:
    def __init__(self, costs: Costs, budgets: Sequence[CardBudget], policy: Policy) -> None:
        """From here on, a card's number is its place in the policy's order."""
        order = policy.order or range(len(budgets))
        self.costs, self._budgets, self._policy = costs, [budgets[ordinal] for ordinal in order], policy
        self._devices = [Device.of(ordinal, budgets[ordinal].card) for ordinal in order]
        self._available = [budget.available for budget in self._budgets]
        self._blocks = self.costs.on_cards
        # The first card runs prompts through any blocks in system RAM, so it is then in use whatever else it gets.
        # The packer sees that work as one more block at the start, which no other card can take.
        self._has_ram_work = self._blocks.start > 0
        self._packer_offset = self._blocks.start - 1 if self._has_ram_work else 0

    def best(self) -> Verdict:
        """The strategy's split, or the one that comes closest if nothing fits."""
        if self.fullest is None:
            return self._closest_miss()
        return self.ask_for(
            self._first_safe(self._by_strategy, self._packer, self._first_overfull_card) or self.fullest
        )

    @cached_property
    def fullest(self) -> Placement | None:
        """Each card in turn as full as is safe. If that leaves blocks over, nothing fits."""
        return self._first_safe(Packer.fill, self._packer, self._first_overfull_card) if self.has_room() else None

    def fits(self) -> bool:
        return self.fullest is not None

    def may_fit(self) -> bool:
        """Whether there would be a `fullest` if only the likeliest landings counted.

        That is the same as having one, except for a loader that places by trial (see `Landing`).
        """
        first_overfull_card = partial(self._first_overfull_card, likeliest_only=True)
        return self.has_room() and self._first_safe(Packer.fill, self._packer, first_overfull_card) is not None

    def has_room(self) -> bool:
        """Whether the packer finds a placement. A fit needs one, but the loader's rule may not give it."""
        if self._floor(self._blocks) > sum(max(0, each.available) for each in self._budgets if not each.is_left_out):
            return False
        when_empty = (self.costs.lower_bound(device, range(0)) for device in self._devices)
        if any(cost and cost.total > available for cost, available in zip(when_empty, self._available, strict=True)):
            return False
        return self._packer.fill(self._available) is not None

    def seems_to_fit(self) -> bool:
        """A fast guess at whether there is a `fullest`, from estimates."""
        if len(self.costs.models) == 1:
            return self._packer.by_estimate.fill(self._available) is not None
        return self._first_safe(Packer.fill, self._packer.by_estimate, self._first_card_that_seems_overfull) is not None

    def holds(self, card: int, run: range) -> bool:
        limit = self._available[card] - self._adjustment(run)
        return self.least_shortfall(card, run) <= 0 and self.costs.is_within(self._devices[card], run, 0, limit)

    def least_shortfall(self, card: int, run: range) -> int:
        """By how much a card is short at this very context. It is negative if there is room."""
        return self._need(card, run, self.costs.lower_bound(self._devices[card], run)) - self._available[card]

    def furthest_stop(self, card: int, start: int) -> int:
        def seems_to_hold(stop: int) -> bool:
            return self.costs.estimate(range(start, stop)) <= self._available[card]

        guess = last_true(seems_to_hold, start, self._blocks.stop)
        return last_true(lambda stop: self.holds(card, range(start, stop)), start, self._blocks.stop, guess)

    def judge(self, split: str) -> Verdict:
        return self._verdict(split, self.costs.encoding.decode(numbers_in(split, len(self._rooms)), self._rooms))

    def ask_for(self, placement: Placement) -> Verdict:
        """What comes of asking the loader for this placement."""
        return self._verdict(*self.costs.encoding.ask_for(placement, self._rooms))

    def outcome(self, landing: Landing) -> Outcome:
        costs: list[Cost | None] = []
        headroom: list[int | None] = []
        for card, run in enumerate(runs(landing.placement, self._blocks.start)):
            own = self.costs.card(self._devices[card], run, landing.kernel_index)
            cost = self._budgets[card].with_earlier_models(_with_leftover(own, landing, card))
            costs.append(cost)
            if cost is not None:
                headroom.append(max(self._headroom(landing, card, run, own), self._headroom_by_trial(landing, card)))
            elif shortfall := self._budgets[card].shortfall_when_empty:
                headroom.append(-shortfall)
            else:
                headroom.append(None)
        return Outcome(
            kernel=self.costs.models[landing.kernel_index].kernel,
            placement=landing.placement,
            layout=layout_of(landing.placement, self._devices, self.costs.in_ram),
            costs=tuple(costs),
            headroom=tuple(headroom),
            numbers_shortfall=max(1, round(landing.shortfall)) if landing.shortfall else 0,
        )

    def _verdict(self, split: str, landings: Sequence[Landing]) -> Verdict:
        return Verdict(self.costs.member, self.costs.settings, split, tuple(map(self.outcome, landings)))

    def _first_safe(
        self, pack: Packing, packer: Packer, first_overfull_card: Callable[[Placement], int | None]
    ) -> Placement | None:
        """Where a proposal is not safe, a card that is short has to stop earlier, and we pack again.

        That happens if another kernel or a trial puts more blocks on the card, or if a shorter context needs more.
        """
        while proposal := pack(packer, self._available):
            placement = self._from_packer(proposal)
            if (card := first_overfull_card(placement)) is None:
                return placement
            if not (run := runs(proposal)[card]):
                break
            packer = packer.stopping_before(card, run)
        return None

    def _first_overfull_card(self, placement: Placement, *, likeliest_only: bool = False) -> int | None:
        """The first card that is over its budget in some landing. The quick lower bounds are all checked first."""
        _, landings = self.costs.encoding.ask_for(placement, self._rooms)
        if likeliest_only:
            landings = [landing for landing in landings if landing.is_likeliest]
        to_look_back = []
        for card, run, landing in self._runs_by_card(landings):
            cost = self.costs.lower_bound(self._devices[card], run, landing.kernel_index)
            if cost is None or self._headroom_by_trial(landing, card) >= 0:
                continue
            if (headroom := self._headroom(landing, card, run, cost)) < 0:
                return card
            to_look_back.append((card, run, landing.kernel_index, cost.total + headroom))
        for card, run, kernel, limit in to_look_back:
            if not self.costs.is_within(self._devices[card], run, kernel, limit):
                return card
        if any(landing.shortfall for landing in landings):  # the loader would find too little room on the last card
            return placement.index(self._blocks.stop)
        return None

    def _first_card_that_seems_overfull(self, placement: Placement) -> int | None:
        _, landings = self.costs.encoding.ask_for(placement, self._rooms)
        for card, run, landing in self._runs_by_card(landings):
            if run and self._headroom(landing, card, run, Cost(self.costs.estimate(run, landing.kernel_index))) < 0:
                return card
        return None

    def _runs_by_card(self, landings: Sequence[Landing]) -> list[tuple[int, range, Landing]]:
        each_runs = [(runs(landing.placement, self._blocks.start), landing) for landing in landings]
        return [(card, own[card], landing) for card in range(len(self._devices)) for own, landing in each_runs]

    def _headroom(self, landing: Landing, card: int, run: range, own: Cost | None) -> int:
        return self._available[card] - self._need(card, run, _with_leftover(own, landing, card))

    def _headroom_by_trial(self, landing: Landing, card: int) -> int:
        """What is sure to be left on a card because the loader's trial has passed there."""
        return self._available[card] - (landing.ceilings[card] if landing.ceilings else UNLIMITED)

    def _closest_miss(self) -> Verdict:
        if any(budget.is_left_out for budget in self._budgets):
            only = next(card for card, budget in enumerate(self._budgets) if not budget.is_left_out)
            closest = (self._blocks.start,) * only + (self._blocks.stop,) * (len(self._budgets) - only)
        else:
            closest = self._from_packer(self._packer.closest(self._available))
        verdict = self.ask_for(closest)
        if verdict.outcomes[0].placement == closest:
            return verdict
        # A loader that tries each block would move the whole shortfall to the last card, which says little of the rest.
        as_proposed = self.outcome(Landing(closest))
        return verdict if as_proposed.fits else verdict._replace(outcomes=(as_proposed,))

    def _by_strategy(self, packer: Packer, available: Sequence[int]) -> Placement | None:
        if self._policy.strategy == "speed":
            return packer.fastest_first(available, [budget.card.bandwidth or 0 for budget in self._budgets])
        if self._policy.strategy == "spread":  # every card gets at least one block with attention
            blocks = self.costs.member.loader.blocks[self._packer_offset :]
            attending = [index for index, block in enumerate(blocks) if block.has_cache] + [len(blocks)]
            return packer.spread(available, lambda start: attending[bisect_left(attending, start)] + 1)
        return packer.balanced(available)

    @cached_property
    def _rooms(self) -> list[Room]:
        return [budget.room(device) for budget, device in zip(self._budgets, self._devices, strict=True)]

    @cached_property
    def _packer(self) -> Packer:
        return Packer(
            self._blocks.stop - self._packer_offset,
            need=self._for_packer(
                lambda card, run: self._need(card, run, self.costs.lower_bound(self._devices[card], run))
            ),
            estimate=self._for_packer(lambda card, run: self.costs.estimate(run) + self._adjustment(run)),
            floor=self._for_packer(lambda card, run: self._floor(run)),
            swing=cache(lambda: self.costs.swing_between_runs(self._devices)),
        )

    def _for_packer(self, bytes_for: Callable[[int, range], int]) -> Need:
        def need(card: int, start: int, stop: int) -> int:
            if self._has_ram_work and start == 0 and card > 0:
                return NEVER
            offset = self._packer_offset
            run = range(max(start + offset, self._blocks.start), stop + offset)
            return NEVER if run and self._budgets[card].is_left_out else bytes_for(card, run)

        return need

    def _from_packer(self, proposal: Placement) -> Placement:
        return tuple(stop + self._packer_offset for stop in proposal)

    def _need(self, card: int, run: range, own: Cost | None) -> int:
        """What a run with this cost takes of the card's available memory. The earlier models' passes need room too."""
        budget = self._budgets[card]
        if run and budget.is_left_out:
            return NEVER
        return (budget.with_earlier_models(own) or Cost()).total - budget.held + self._adjustment(run)

    def _floor(self, run: range) -> int:
        return self.costs.models[0].floor(run) + self._adjustment(run)

    def _adjustment(self, run: range) -> int:
        """What the policy adds to a run's cost."""
        added = self._policy.reserve_last if self._blocks.stop - 1 in run else 0
        if self._policy.fewer_bits:
            weights = self.costs.costing.quantized_weights_before
            added -= int(self._policy.fewer_bits * (weights[run.stop] - weights[run.start]) / 8)
        return added


def _with_leftover(cost: Cost | None, landing: Landing, card: int) -> Cost | None:
    if cost is None or not landing.leftovers:
        return cost
    size, peak_growth = landing.leftovers[card]
    return cost._replace(persistent=cost.persistent + size, temporary=cost.temporary + peak_growth - size)
