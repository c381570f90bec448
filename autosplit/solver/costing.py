"""One member's costs, each worked out once. Estimates of other costs are corrected by those that are known."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate

from autosplit.loaders.contract.cost import Component, Cost, CostModel, components_beside
from autosplit.loaders.contract.encoding import Encoding
from autosplit.loaders.contract.layout import CPU, Device, first_on_cards, shards_of
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.deployment import Member

_RunKind = tuple[str, bool, bool]  # its kernel, whether it starts the model, and whether it ends it


class Corrections:
    """Exact costs divided by their estimates."""

    def __init__(self) -> None:
        self._of_run: dict[tuple[_RunKind, int, range], float] = {}
        self._of_kind: dict[_RunKind, float] = {}
        self._latest = 1.0

    def learn(self, kind: _RunKind, context: int, run: range, ratio: float) -> None:
        self._of_run[kind, context, run] = self._of_kind[kind] = self._latest = ratio

    def ratio(self, kind: _RunKind, context: int, run: range) -> float:
        """That of the most similar run that is known."""
        return self._of_run.get((kind, context, run)) or self._of_kind.get(kind, self._latest)


class Costs:
    """With one choice of settings. A `kernel` is a position among the loader's cost models."""

    def __init__(
        self, member: Member, settings: Settings, components: Sequence[Component], corrections: Corrections, cards: int
    ) -> None:
        self.member, self.settings, self._components = member, settings, components
        self._corrections, self._cards = corrections, cards
        self.models: Sequence[CostModel] = member.loader.cost_models(settings)
        self.in_ram = self.models[0].in_ram
        self.on_cards = range(first_on_cards(self.in_ram), len(member.loader.blocks))
        self._known: dict[tuple[int, Hashable, range], Cost | None] = {}

    @cached_property
    def encoding(self) -> Encoding:
        return self.member.loader.encoding(self.settings, self._components)

    @property
    def ram(self) -> Cost:
        return self.models[0].cost(CPU, self.in_ram) or Cost()

    def card(self, device: Device, run: range, kernel: int = 0) -> Cost | None:
        """With the components that go on that card. None if the loader leaves the card alone."""
        model = self.models[kernel]
        key = kernel, model.kind_of(device), run
        if key not in self._known:
            cost = model.cost(device, shards_of(run, self.in_ram))
            if cost is not None and self._components:
                cost = cost.together_with(components_beside(run, self._components))
            self._known[key] = cost
            is_typical = 2 * self._cards * len(run) >= len(self.on_cards)  # at least half of an even share
            if cost is not None and run and is_typical:
                ratio = cost.total / max(1, model.estimate(run))
                self._corrections.learn(self._kind(model, run), self.settings.context, run, ratio)
        return self._known[key]

    def estimate(self, run: range, kernel: int = 0) -> int:
        model = self.models[kernel]
        return int(model.estimate(run) * self._corrections.ratio(self._kind(model, run), self.settings.context, run))

    def _kind(self, model: CostModel, run: range) -> _RunKind:
        return model.kernel, run.start == self.on_cards.start, run.stop == self.on_cards.stop


class Costing:
    """With any settings. A plan and its remedies share one, so that they reuse each other's costs."""

    def __init__(self, member: Member, components: Sequence[Member], cards: int) -> None:
        self.member, self._components, self._cards = member, components, cards
        self._corrections = Corrections()
        self._by_settings: dict[Settings, Costs] = {}

    def at(self, settings: Settings) -> Costs:
        if (costs := self._by_settings.get(settings)) is None:
            components = [each.loader.component(each.role, each.settings(settings)) for each in self._components]
            costs = Costs(self.member, settings, components, self._corrections, self._cards)
            self._by_settings[settings] = costs
        return costs

    @cached_property
    def quantized_weights_before(self) -> list[int]:
        return [0, *accumulate(block.quantized_weights for block in self.member.loader.blocks)]
