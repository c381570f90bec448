"""What a card needs for a run of one member's blocks: the peak over every context up to the one that is asked for.

A loader replays one context at a time, and a shorter one can pack worse and so need more. We therefore look back over
the shorter round contexts, until one needs so much less that no packing could make up the difference. That is why a
cost never falls as the context grows.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from autosplit.loaders.contract.cost import Cost, CostModel, components_beside
from autosplit.loaders.contract.encoding import Encoding
from autosplit.loaders.contract.layout import CPU, Device, first_on_cards, shards_of
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.contract.sharing import Sharing
from autosplit.solver.deployment import Member

_RunKind = tuple[str, bool, bool]  # its kernel, whether it starts the model, and whether it ends it


class Corrections:
    """Replayed costs divided by their estimates, with which other estimates are corrected."""

    def __init__(self) -> None:
        self._of_run: dict[tuple[_RunKind, int, range], float] = {}
        self._of_kind: dict[_RunKind, float] = {}
        self._latest = 1.0

    def learn(self, kind: _RunKind, context: int, run: range, ratio: float) -> None:
        self._of_run[kind, context, run] = self._of_kind[kind] = self._latest = ratio

    def ratio(self, kind: _RunKind, context: int, run: range) -> float:
        """The ratio that was learned from the most similar run."""
        return self._of_run.get((kind, context, run)) or self._of_kind.get(kind, self._latest)


class Costing:
    """One member's costs with any settings. A plan and its remedies share it, so nothing is replayed twice."""

    def __init__(self, member: Member, components: Sequence[Member], cards: int) -> None:
        self.member, self.components, self.cards = member, components, cards
        self.forget()

    def forget(self) -> None:
        self.corrections = Corrections()
        self._by_settings: dict[Settings, Costs] = {}

    def at(self, settings: Settings) -> Costs:
        if (costs := self._by_settings.get(settings)) is None:
            costs = self._by_settings[settings] = Costs(self, settings)
        return costs

    @cached_property
    def quantized_weights_before(self) -> list[int]:
        return [0, *accumulate(block.quantized_weights for block in self.member.loader.blocks)]


class Costs:
    """One member's costs with one choice of settings. A `kernel_index` is a position in `models`."""

    def __init__(self, costing: Costing, settings: Settings) -> None:
        self.costing, self.member, self.settings = costing, costing.member, settings
        self._components = [each.loader.component(each.role, each.settings(settings)) for each in costing.components]
        self._round_contexts = self.member.loader.info.round_contexts
        self.models: Sequence[CostModel] = self.member.loader.cost_models(settings)
        self.in_ram = self.models[0].in_ram
        self.on_cards = range(first_on_cards(self.in_ram), len(self.member.loader.blocks))
        self._replays: dict[tuple[int, Hashable, range], Cost | None] = {}

    @cached_property
    def encoding(self) -> Encoding:
        return self.member.loader.encoding(self.settings, self._components)

    @cached_property
    def sharing(self) -> Sharing:
        return self.member.loader.sharing(self.settings, self._components)

    @property
    def cache_bytes_per_token(self) -> int:
        return self.models[0].cache_bytes_per_token + sum(each.cache_bytes_per_token for each in self._components)

    @property
    def ram(self) -> Cost:
        return self.models[0].cost(CPU, self.in_ram) or Cost()

    def card(self, device: Device, run: range, kernel_index: int = 0) -> Cost | None:
        """The card's peak over this context and all shorter ones, or None if the loader does not use the card.

        Whatever another context needs beyond this one goes into the cost's margin.
        """
        if (own := self._replay(device, run, kernel_index)) is None:
            return None
        peak = own.total
        for start in self._starts(device, kernel_index):
            for need, most_before in start._look_back(device, run, kernel_index):
                peak = max(peak, need)
                if most_before <= peak:
                    break
        return own._replace(margin=own.margin + peak - own.total)

    def lower_bound(self, device: Device, run: range, kernel_index: int = 0) -> Cost | None:
        """The cost at the next round context alone. It takes one replay, and usually equals `card`.

        Each call also improves the corrections that `estimate` uses.
        """
        model, cost = self._rounded_up.models[kernel_index], self._rounded_up._replay(device, run, kernel_index)
        if cost is None:
            return None
        cost = cost._replace(margin=cost.margin + model.margin_between_round_contexts)
        if run and 2 * self.costing.cards * len(run) >= len(self.on_cards):  # a much shorter run is not typical
            ratio = cost.total / max(1, model.estimate(run))
            self.costing.corrections.learn(self._kind(model, run), self.settings.context, run, ratio)
        return cost

    def is_within(self, device: Device, run: range, kernel_index: int, limit: int) -> bool:
        """Whether the total of `card` is at most `limit`. It looks back no further than it takes to tell."""
        if (self._replay(device, run, kernel_index) or Cost()).total > limit:
            return False
        for start in self._starts(device, kernel_index):
            for need, most_before in start._look_back(device, run, kernel_index):
                if need > limit:
                    return False
                if most_before <= limit:
                    break
        return True

    def swing_between_runs(self, devices: Sequence[Device]) -> int:
        """The most by which a part of a run can need more than the whole, although that has at least one more block."""
        model = self._rounded_up.models[0]
        kinds = {model.kind_of(device): device for device in devices}
        swing = max(model.packing_swing(device, self.on_cards) for device in kinds.values())
        return max(0, swing - min((model.floor(range(block, block + 1)) for block in self.on_cards), default=0))

    def estimate(self, run: range, kernel_index: int = 0) -> int:
        model = self.models[kernel_index]
        ratio = self.costing.corrections.ratio(self._kind(model, run), self.settings.context, run)
        return int(model.estimate(run) * ratio)

    def _starts(self, device: Device, kernel_index: int) -> list[Costs]:
        """The contexts from which we look back."""
        longest = self._rounded_up
        earlier = (each for each in self.models[kernel_index].turning_points(device) if each < longest.settings.context)
        return [longest, *map(self._at, earlier)]

    def _look_back(self, device: Device, run: range, kernel_index: int) -> Iterator[tuple[int, int]]:
        """For this context and each shorter round one: what it needs, and the most that any before it can need."""
        costs: Costs | None = self
        while costs:
            model, cost = costs.models[kernel_index], costs._replay(device, run, kernel_index) or Cost()
            need = cost.total + model.margin_between_round_contexts
            yield need, need if model.covers_shorter_contexts else need + model.packing_swing(device, run)
            costs = costs._shorter

    def _replay(self, device: Device, run: range, kernel_index: int) -> Cost | None:
        """The cost at exactly this context, with the components that go on the same card."""
        model = self.models[kernel_index]
        key = kernel_index, model.kind_of(device), run
        if key not in self._replays:
            cost = model.cost(device, shards_of(run, self.in_ram))
            if cost is not None and self._components:
                cost = cost.together_with(components_beside(run, self._components))
            self._replays[key] = cost
        return self._replays[key]

    @cached_property
    def _rounded_up(self) -> Costs:
        return self._at(self._round_contexts.at_least(self.settings.context))

    @cached_property
    def _shorter(self) -> Costs | None:
        context = self._round_contexts.below(self.settings.context)
        return self._at(context) if context else None

    def _at(self, context: int) -> Costs:
        return self.costing.at(replace(self.settings, context=context))

    def _kind(self, model: CostModel, run: range) -> _RunKind:
        return model.kernel, run.start == self.on_cards.start, run.stop == self.on_cards.stop
