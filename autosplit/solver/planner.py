"""`Planner`: a deployment on some cards. It places each model in the order of loading."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from types import MappingProxyType
from typing import NamedTuple
from weakref import WeakSet

from autosplit.common.units import MOST_TOKENS
from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.contract.layout import CardOrder, Placement
from autosplit.loaders.contract.loader import AnyLoader
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.budget import CardBudget
from autosplit.solver.costing import Costing, Costs
from autosplit.solver.deployment import Deployment
from autosplit.solver.layer_split import LayerSplit, Policy
from autosplit.solver.tensor_split import TensorSplit
from autosplit.solver.verdict import Verdict

Overheads = Callable[[Settings], Sequence[int]]  # what CUDA takes of each card, with the loader's margins
_NO_SPLITS: Mapping[str, str] = MappingProxyType({})


class _Arrangement(NamedTuple):
    """One order of the cards and one place for each companion, and the search for the main model's split."""

    companions: tuple[Verdict, ...]
    main: LayerSplit | TensorSplit

    @property
    def companions_fit(self) -> bool:
        return all(verdict.fits for verdict in self.companions)


class Planner:
    def __init__(
        self, deployment: Deployment, budgets: Sequence[CardBudget], policy: Policy, overheads: Overheads | None = None
    ) -> None:
        self.deployment, self.budgets, self.policy = deployment, tuple(budgets), policy
        self._overheads = overheads
        main, *companions = deployment.with_own_split
        self._main_costing = Costing(main, deployment.components, len(self.budgets))
        self._companion_costings = [Costing(member, (), len(self.budgets)) for member in companions]
        self._known: dict[Settings, list[_Arrangement]] = {}
        self.longest_contexts: dict[Settings, int] = {}  # those that longest.py has found
        self._sharing_costs = WeakSet([self])  # this planner, and those that `changed` makes of it

    def forget_costs(self) -> None:
        """For when a loader has learned better ones. Every planner that shares them forgets them too."""
        for costing in (self._main_costing, *self._companion_costings):
            costing.forget()
        for planner in self._sharing_costs:
            planner._known, planner.longest_contexts = {}, {}

    @property
    def loader(self) -> AnyLoader:
        """The main model's."""
        return self.deployment.main.loader

    def changed(self, budgets: Sequence[CardBudget] | None = None, policy: Policy | None = None) -> Planner:
        """The same deployment with other budgets or another policy. The costs that are known carry over."""
        twin = copy(self)
        twin.budgets, twin.policy = tuple(budgets or self.budgets), policy or self.policy
        twin._known, twin.longest_contexts = {}, {}
        self._sharing_costs.add(twin)
        return twin

    def with_overheads_of(self, settings: Settings, instead_of: Settings) -> Planner:
        """For settings that change the loader's margins, as going without NCCL or CUDA graphs does."""
        if self._overheads is None:
            return self
        changes = zip(self.budgets, self._overheads(settings), self._overheads(instead_of), strict=True)
        return self.changed([each._replace(overhead=max(0, each.overhead + new - old)) for each, new, old in changes])

    def in_order(self, order: CardOrder) -> Planner:
        return self.changed(policy=self.policy._replace(order=order))

    def orders(self, settings: Settings) -> list[CardOrder]:
        """Those that are worth a try. Changing the places of two cards that are alike changes nothing."""
        if self.policy.order:
            return [self.policy.order]
        kinds = [(each.card.capability, each.card.total_bytes, each.available) for each in self.budgets]
        distinct: dict[Hashable, CardOrder] = {}
        for order in self.loader.card_orders(settings):
            distinct.setdefault(tuple(kinds[card] for card in order), order)
        return list(distinct.values())

    def plan(self, settings: Settings) -> Verdict:
        """The strategy's split, or the one that comes closest if nothing fits."""
        for first in range(len(self.policy.last_resorts)):
            if (fewer := self._without(self.policy.last_resorts[first:])).fits(settings):
                return fewer.plan(settings)
        leanest = self.loader.leanest(settings)
        if leanest == settings or not (self.fits(leanest) and any(each.fits() for each in self._searches(settings))):
            settings = leanest
        companions, main = self._best_arrangement(settings)
        return main.best()._replace(companions=companions)

    def judge(
        self, settings: Settings, split: str | Placement, companion_splits: Mapping[str, str] = _NO_SPLITS
    ) -> Verdict:
        """A companion with no split in `companion_splits`, by its role, goes where this split leaves room for it.

        The split is read in the first of the cards' orders.
        """
        if len(orders := self.orders(settings)) > 1:
            return self.in_order(orders[0]).judge(settings, split, companion_splits)
        verdicts = []
        for each in dict.fromkeys((settings, self.loader.leanest(settings))):
            arrangements = self._arrange(each, companion_splits) if companion_splits else self._arrangements(each)
            for companions, main in arrangements:
                if isinstance(split, str):
                    verdict = main.judge(split)
                else:
                    assert isinstance(main, LayerSplit)
                    verdict = main.ask_for(split)
                verdicts.append(verdict._replace(companions=companions))
                if verdicts[-1].fits:
                    return verdicts[-1]
        return min(verdicts, key=lambda verdict: verdict.shown.shortfall)

    def fits(self, settings: Settings) -> bool:
        return any(search.fits() for search in self._searches(self.loader.leanest(settings)))

    def may_fit(self, settings: Settings) -> bool:
        """The same as `fits`, except that a loader that places by trial is taken to stop where it most likely does."""
        return any(search.may_fit() for search in self._searches(self.loader.leanest(settings)))

    def seems_to_fit(self, settings: Settings) -> bool:
        """A fast guess from estimates, which says where a search should look. It leaves out the companions."""
        return any(search.seems_to_fit() for search in self._in_each_order(self.loader.leanest(settings), self.budgets))

    def has_room(self, settings: Settings) -> bool:
        """Whether some placement of the main model's blocks has room, even if no split gives it."""
        return any(search.has_room() for search in self._searches(self.loader.leanest(settings)))

    def main_alone(self, settings: Settings) -> LayerSplit:
        return self._layer_split(settings, self.budgets)

    def main_beside(self, verdict: Verdict, settings: Settings) -> LayerSplit:
        """With the companions where this verdict has them."""
        budgets = _budgets_after(verdict.companions[-1], self.budgets) if verdict.companions else self.budgets
        return self._layer_split(settings, budgets)

    def ram_bytes(self, settings: Settings) -> int:
        return sum(costs.ram.total for costs in self.costs(settings))

    def costs(self, settings: Settings) -> list[Costs]:
        """The costs of each member that has a split, the main model's first."""
        costings = self._main_costing, *self._companion_costings
        return [costing.at(costing.member.settings(settings)) for costing in costings]

    def context_limit(self, settings: Settings) -> int:
        """The longest context that the loaders' code can run with these settings, whatever the memory."""
        limits = [model.context_limit for costs in self.costs(settings) for model in costs.models]
        return min(limit for limit in (*limits, settings.cache_tokens, MOST_TOKENS) if limit)

    def _without(self, groups: Sequence[Sequence[int]]) -> Planner:
        """These cards keep their places in the split, and have no room."""
        budgets = list(self.budgets)
        for card in (card for group in groups for card in group):
            budgets[card] = budgets[card]._replace(reserve=budgets[card].reserve + budgets[card].available)
        return self.changed(budgets, self.policy._replace(last_resorts=()))

    def _layer_split(self, settings: Settings, budgets: Sequence[CardBudget]) -> LayerSplit:
        return LayerSplit(
            self._main_costing.at(settings), budgets, self.policy._replace(order=self.orders(settings)[0])
        )

    def _in_each_order(self, settings: Settings, budgets: Sequence[CardBudget]) -> Iterator[LayerSplit | TensorSplit]:
        search = TensorSplit if settings.tensor_parallel else LayerSplit
        for order in self.orders(settings):
            yield search(self._main_costing.at(settings), budgets, self.policy._replace(order=order))

    def _searches(self, settings: Settings) -> list[LayerSplit | TensorSplit]:
        """The search for the main model's split in each arrangement that does not already rule one out."""
        if any(budget.shortfall_when_empty for budget in self.budgets) or settings.context > self.context_limit(
            settings
        ):
            return []
        return [each.main for each in self._arrangements(settings) if each.companions_fit]

    def _best_arrangement(self, settings: Settings) -> _Arrangement:
        """The first in which everything fits, or else the first of all."""
        first, *others = self._arrangements(settings)
        if not others:
            return first
        return next((each for each in (first, *others) if each.companions_fit and each.main.fits()), first)

    def _arrangements(self, settings: Settings) -> list[_Arrangement]:
        if settings not in self._known:
            self._known[settings] = list(self._arrange(settings, _NO_SPLITS))
        return self._known[settings]

    def _arrange(
        self, settings: Settings, splits: Mapping[str, str], placed: tuple[Verdict, ...] = ()
    ) -> Iterator[_Arrangement]:
        """Every way to go on from the companions that are `placed`, the preferred first."""
        budgets = _budgets_after(placed[-1], self.budgets) if placed else self.budgets
        if len(placed) == len(self._companion_costings):
            yield from (_Arrangement(placed, search) for search in self._in_each_order(settings, budgets))
            return
        costing = self._companion_costings[len(placed)]
        search = LayerSplit(costing.at(costing.member.settings(settings)), budgets, Policy())
        split = splits.get(costing.member.role)
        for verdict in [search.judge(split)] if split else _places_for_companion(search, budgets):
            yield from self._arrange(settings, splits, (*placed, verdict))


def _places_for_companion(search: LayerSplit, budgets: Sequence[CardBudget]) -> list[Verdict]:
    """Whole on any card that holds it, or else split. Slow cards come first, to keep fast ones for the main model."""
    blocks, cards = search.costs.on_cards, [budget.card for budget in budgets]
    slowest_first = sorted(range(len(cards)), key=lambda i: (cards[i].bandwidth or 0, cards[i].total_bytes, -i))
    slowest_first.sort(key=lambda i: cards[i].server is not None)  # but a network is slower still for every draft token
    whole = (search.ask_for((blocks.start,) * i + (blocks.stop,) * (len(cards) - i)) for i in slowest_first)
    return [verdict for verdict in whole if verdict.fits] or [search.best()]


def _budgets_after(verdict: Verdict, budgets: Sequence[CardBudget]) -> tuple[CardBudget, ...]:
    """Each card is charged with the worst outcome on it, which includes the models before this one."""
    by_card = zip(*(outcome.costs for outcome in verdict.outcomes), strict=True)
    return tuple(budget._replace(earlier_models=_worst(costs)) for budget, costs in zip(budgets, by_card, strict=True))


def _worst(outcomes: Sequence[Cost | None]) -> Cost | None:
    """One outcome may hold the most between passes, and another have the highest peak. This covers both."""
    costs = [cost for cost in outcomes if cost is not None]
    if not costs:
        return None
    holds_most = max(costs, key=lambda cost: cost.between_passes)
    return holds_most._replace(temporary=max(cost.total for cost in costs) - holds_most.between_passes)
