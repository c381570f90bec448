"""The search for a layer split: one model with one choice of settings, in consecutive blocks over the cards."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.contract.encoding import Landing, numbers_in
from autosplit.loaders.contract.layout import Device, Placement, layout_of, runs
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.budget import CardBudget
from autosplit.solver.costing import Costing, Costs
from autosplit.solver.placement import NEVER, Need, Packer, Packing
from autosplit.solver.verdict import Outcome, Verdict


class Policy(NamedTuple):
    strategy: str = "balanced"
    reserve_last: int = 0  # bytes to leave free on the card with the last block, beyond its reserve
    fewer_bits: float = 0.0  # for each quantized weight, to ask what a smaller quantization would do


class LayerSplit:
    def __init__(
        self,
        costing: Costing,
        settings: Settings,
        budgets: Sequence[CardBudget],
        policy: Policy,
        *,
        rough: bool = False,
    ) -> None:
        """A `rough` search uses estimates in place of costs. It only guesses where a real one should look."""
        self._costing, self._budgets, self._policy, self._rough = costing, budgets, policy, rough
        self.costs = costing.at(settings)
        self._devices = [Device.of(index, budget.card) for index, budget in enumerate(budgets)]
        self._rooms = [budget.room(device) for budget, device in zip(budgets, self._devices, strict=True)]
        self.available = [budget.available for budget in budgets]
        self._blocks = self.costs.on_cards
        # The first card runs prompts through the blocks in system RAM, so it is then in use whatever else it gets.
        # The packer sees that work as one more block at the start, which no other card can take.
        self._has_ram_work = self._blocks.start > 0
        self._offset = self._blocks.start - 1 if self._has_ram_work else 0

    def best(self) -> Verdict:
        """The strategy's split, or the one that comes closest if nothing fits."""
        if self.fullest is None:
            return self._closest_miss()
        chosen = self._by_strategy(self.packer, self.available)
        return self._made_safe(self._by_strategy, chosen) or self.fullest

    @cached_property
    def fullest(self) -> Verdict | None:
        """The split that fills the cards in order. If any split fits, this one does."""
        return self._made_safe(Packer.fill, self.filled)

    def has_room(self) -> bool:
        """Whether some placement fits, even if no split gives it."""
        if self._floor(self._blocks) > sum(max(0, available) for available in self.available):
            return False
        empty = (self.costs.card(device, range(0)) for device in self._devices)
        if any(cost and cost.total > available for cost, available in zip(empty, self.available, strict=True)):
            return False
        return self.filled is not None

    @cached_property
    def filled(self) -> Placement | None:
        return self.packer.fill(self.available)

    def judge(self, split: str) -> Verdict:
        return self._verdict(split, self.costs.encoding.replay(numbers_in(split, len(self._rooms)), self._rooms))

    def ask_for(self, placement: Placement) -> Verdict:
        """What comes of asking the loader for this placement."""
        return self._verdict(*self.costs.encoding.ask_for(placement, self._rooms))

    def outcome(self, landing: Landing) -> Outcome:
        costs, headroom = [], []
        for card, run in enumerate(runs(landing.placement, self._blocks.start)):
            budget, own = self._budgets[card], self._cost(self.costs, card, run, landing.kernel)
            if own and landing.leftovers:
                size, peak_growth = landing.leftovers[card]
                own = own._replace(persistent=own.persistent + size, temporary=own.temporary + peak_growth - size)
            cost, room = budget.with_earlier_models(own), None
            if cost is None and budget.short_when_empty:
                room = -budget.short_when_empty
            elif cost is not None:
                room = budget.available + budget.held - cost.total - self._adjustment(run)
                if landing.ceilings and run.stop != self._blocks.stop:  # the last card has to take the rest, or fail
                    room = max(room, budget.available - landing.ceilings[card])
            costs.append(cost)
            headroom.append(room)
        return Outcome(
            kernel=self.costs.models[landing.kernel].kernel,
            placement=landing.placement,
            layout=layout_of(landing.placement, self._devices, self.costs.in_ram),
            costs=tuple(costs),
            headroom=tuple(headroom),
            numbers_short=max(1, round(landing.short)) if landing.short else 0,
        )

    def _verdict(self, split: str, landings: Sequence[Landing]) -> Verdict:
        return Verdict(self.costs.member, self.costs.settings, split, tuple(map(self.outcome, landings)))

    def _closest_miss(self) -> Verdict:
        closest = self._from_packer(self.packer.closest(self.available))
        verdict, even = self.ask_for(closest), self.outcome(Landing(closest))
        # A loader that tries each block would push the whole shortfall onto the last card. That says little.
        return verdict._replace(outcomes=(even,)) if self._by_trial and not even.fits else verdict

    @property
    def _by_trial(self) -> bool:
        return self.costs.models[0].kernel == "own"

    def _by_strategy(self, packer: Packer, available: Sequence[int]) -> Placement | None:
        if self._policy.strategy == "speed":
            return packer.fastest_first(available, [budget.card.bandwidth or 0 for budget in self._budgets])
        if self._policy.strategy == "spread":  # every card gets at least one block with attention
            blocks = self.costs.member.loader.blocks[self._offset :]
            attending = [index for index, block in enumerate(blocks) if block.has_cache] + [len(blocks)]
            return packer.spread(available, lambda start: attending[bisect_left(attending, start)] + 1)
        return packer.balanced(available)

    def _made_safe(self, pack: Packing, packed: Placement | None) -> Verdict | None:
        """Another kernel, or a trial, moves a split's boundaries. We hold back each card that could then overfill."""
        packer, available = self.packer, list(self.available)
        while packed:
            verdict = self.ask_for(self._from_packer(packed))
            if verdict.fits:
                return verdict
            before = packer, list(available)
            for card, run in enumerate(runs(packed)):
                short = -min(outcome.headroom[card] or 0 for outcome in verdict.outcomes)
                if short <= 0 or not run:
                    continue
                need = packer.need(card, run.start, run.stop)
                if self._by_trial and len(run) > 1 and packer.need(card, run.start, run.stop - 1) >= need:
                    packer = packer.with_at_most(card, len(run) - 1)
                else:
                    available[card] = need - max(1, short // 2)
            packed = pack(packer, available) if (packer, available) != before else None
        return None

    @cached_property
    def packer(self) -> Packer:
        def need(card: int, run: range, costs: Costs = self.costs) -> int:
            budget = self._budgets[card]
            cost = budget.with_earlier_models(self._cost(costs, card, run)) or Cost()
            return cost.total - budget.held + self._adjustment(run)

        blocks = self._blocks.stop - self._offset
        estimate = self._for_packer(lambda card, run: self.costs.estimate(run) + self._adjustment(run))
        if self._rough:
            return Packer(blocks, estimate)
        floors = [self._for_packer(lambda card, run: self._floor(run))]
        settings = self.costs.settings
        if self.costs.member.loader.can_cost_hastily(settings) and not settings.hastily:
            floors.append(self._for_packer(partial(need, costs=self._costing.at(replace(settings, hastily=True)))))
        return Packer(blocks, self._for_packer(need), estimate, floors)

    def _for_packer(self, bytes_for: Callable[[int, range], int]) -> Need:
        def need(card: int, start: int, stop: int) -> int:
            if self._has_ram_work and start == 0 and card > 0:
                return NEVER
            return bytes_for(card, range(max(start + self._offset, self._blocks.start), stop + self._offset))

        return need

    def _from_packer(self, packed: Placement) -> Placement:
        return tuple(stop + self._offset for stop in packed)

    def _cost(self, costs: Costs, card: int, run: range, kernel: int = 0) -> Cost | None:
        if self._rough:
            return Cost(costs.estimate(run, kernel)) if run else None
        return costs.card(self._devices[card], run, kernel)

    def _floor(self, run: range) -> int:
        return self.costs.models[0].floor(run) + self._adjustment(run)

    def _adjustment(self, run: range) -> int:
        """What the policy adds to a run's cost."""
        added = self._policy.reserve_last if self._blocks.stop - 1 in run else 0
        if self._policy.fewer_bits:
            weights = self._costing.quantized_weights_before
            added -= int(self._policy.fewer_bits * (weights[run.stop] - weights[run.start]) / 8)
        return added
