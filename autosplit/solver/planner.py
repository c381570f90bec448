"""`Planner`: a deployment on some cards. It places each model in the order of loading."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from types import MappingProxyType

from autosplit.common.units import MOST_TOKENS
from autosplit.loaders.contract.layout import Placement
from autosplit.loaders.contract.loader import AnyLoader
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.budget import CardBudget
from autosplit.solver.costing import Costing, Costs
from autosplit.solver.deployment import Deployment
from autosplit.solver.layer_split import LayerSplit, Policy
from autosplit.solver.verdict import Verdict

_NO_SPLITS: Mapping[str, str] = MappingProxyType({})


class Planner:
    def __init__(self, deployment: Deployment, budgets: Sequence[CardBudget], policy: Policy) -> None:
        self.deployment, self.budgets, self.policy = deployment, tuple(budgets), policy
        main, *companions = deployment.with_own_split
        self.main_costing = Costing(main, deployment.components, len(budgets))
        self._companion_costings = [Costing(member, (), len(budgets)) for member in companions]
        self._placed: dict[Settings, tuple[tuple[Verdict, ...], LayerSplit]] = {}

    @property
    def loader(self) -> AnyLoader:
        """The main model's."""
        return self.deployment.main.loader

    def changed(self, budgets: Sequence[CardBudget] | None = None, policy: Policy | None = None) -> Planner:
        """The same deployment with other budgets or another policy. The costs that are known carry over."""
        twin = copy(self)
        twin.budgets, twin.policy, twin._placed = tuple(budgets or self.budgets), policy or self.policy, {}
        return twin

    def plan(self, settings: Settings) -> Verdict:
        """The strategy's split, or the one that comes closest if nothing fits."""
        companions, main = self._after_companions(settings)
        return main.best()._replace(companions=companions)

    def judge(
        self, settings: Settings, split: str | Placement, companion_splits: Mapping[str, str] = _NO_SPLITS
    ) -> Verdict:
        """A companion that has no split in `companion_splits`, by its role, is placed as in `plan`."""
        companions, main = self._after_companions(settings, companion_splits)
        verdict = main.judge(split) if isinstance(split, str) else main.ask_for(split)
        return verdict._replace(companions=companions)

    def fits(self, settings: Settings) -> bool:
        if any(budget.short_when_empty for budget in self.budgets) or settings.context > self.context_limit(settings):
            return False
        return self.has_room(settings) and self.main_split(settings).fullest is not None

    def has_room(self, settings: Settings) -> bool:
        """Whether some placement of the main model fits, even if no split gives it."""
        companions, main = self._after_companions(settings)
        return all(verdict.fits for verdict in companions) and main.has_room()

    def main_split(self, settings: Settings) -> LayerSplit:
        return self._after_companions(settings)[1]

    def costs(self, settings: Settings) -> list[Costs]:
        """Of each member that has a split, the main model's first."""
        costings = self.main_costing, *self._companion_costings
        return [costing.at(costing.member.settings(settings)) for costing in costings]

    def context_limit(self, settings: Settings) -> int:
        """The longest context that the loaders' code can run with these settings, whatever the memory."""
        limits = [model.context_limit for costs in self.costs(settings) for model in costs.models]
        return min(limit for limit in (*limits, settings.cache_tokens, MOST_TOKENS) if limit)

    def _after_companions(
        self, settings: Settings, splits: Mapping[str, str] = _NO_SPLITS
    ) -> tuple[tuple[Verdict, ...], LayerSplit]:
        """The companions' verdicts, and the search for the main model's split in what they leave."""
        if not splits and settings in self._placed:
            return self._placed[settings]
        verdicts, budgets = [], self.budgets
        for costing in self._companion_costings:
            search = LayerSplit(costing, costing.member.settings(settings), budgets, Policy())
            split = splits.get(costing.member.role)
            verdicts.append(search.judge(split) if split else _place_companion(search, budgets))
            budgets = _budgets_after(verdicts[-1], budgets)
        placed = tuple(verdicts), LayerSplit(self.main_costing, settings, budgets, self.policy)
        if not splits:
            self._placed[settings] = placed
        return placed


def _place_companion(search: LayerSplit, budgets: Sequence[CardBudget]) -> Verdict:
    """Whole, on the slowest card that holds it, which leaves the fast ones to the main model. Or else it is split."""
    blocks, cards = search.costs.on_cards, [budget.card for budget in budgets]
    for index in sorted(range(len(cards)), key=lambda i: (cards[i].bandwidth or 0, cards[i].total_bytes, -i)):
        verdict = search.ask_for((blocks.start,) * index + (blocks.stop,) * (len(cards) - index))
        if verdict.fits:
            return verdict
    return search.best()


def _budgets_after(verdict: Verdict, budgets: Sequence[CardBudget]) -> tuple[CardBudget, ...]:
    """Each card is charged with the costliest outcome on it."""
    by_card = zip(*(outcome.costs for outcome in verdict.outcomes), strict=True)
    costliest = (max(filter(None, costs), key=lambda cost: cost.total, default=None) for costs in by_card)
    return tuple(budget._replace(earlier_models=cost) for budget, cost in zip(budgets, costliest, strict=True))
