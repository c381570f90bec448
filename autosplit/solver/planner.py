"""Cost, place, encode and replay: from settings to a split that holds."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import accumulate

from autosplit.common.units import MOST_TOKENS, PAGE_TOKENS, round_up
from autosplit.hardware.machine import Capability, Card
from autosplit.loaders.base import Cost, Loader, Settings
from autosplit.loaders.rule import Landing, Placement, Room, runs
from autosplit.solver.placement import NEVER, Need, Packer, Packing
from autosplit.solver.search import last_true, last_true_learning

STRATEGIES = ("balanced", "speed", "spread")
_FINEST_STEP, _COARSEST_STEP = 16, PAGE_TOKENS
_STEPS_PER_DOUBLING = 64  # rounding costs at most a 64th of the context

_Kind = tuple[str, bool, bool]  # of a run: its kernel, whether it is the first, and whether it is the last


@dataclass(frozen=True)
class Slot:
    """A card, and what must stay out of the loader's reach on it."""

    card: Card
    overhead: int
    reserve: int
    guest: Cost | None = None  # a model that was loaded before
    beside: int = 0  # what the host takes here once the model runs
    opened: bool = False  # whether the host does that even if the card gets no layers

    @property
    def held(self) -> int:
        return self.guest.total - self.guest.passing if self.guest else 0

    @property
    def budget(self) -> int:
        return self.card.free_bytes - self.overhead - self.reserve - self.held - self.beside

    @property
    def room(self) -> Room:
        usable = self.budget + self.reserve + self.beside
        return Room(self.card.total_bytes, usable, self.budget, self.held, self.card.capability)

    def with_guest(self, cost: Cost | None) -> Cost | None:
        """The two models take turns, so the room for their passes is shared."""
        if not (cost and self.guest):
            return cost or self.guest
        weights, cache, working, _ = map(sum, zip(cost, self.guest, strict=True))
        return Cost(weights, cache, working - min(cost.passing, self.guest.passing))


@dataclass(frozen=True)
class Outcome:
    """One thing that a split may do, with one attention kernel."""

    settings: Settings
    placement: Placement
    costs: tuple[Cost | None, ...]  # None on a card that gets nothing
    headroom: tuple[int | None, ...]
    numbers_short: int  # bytes by which the loader finds the split itself too small

    @property
    def tightest(self) -> int:
        return min(room for room in self.headroom if room is not None)

    @property
    def short(self) -> int:
        return max(0, -self.tightest, self.numbers_short)

    @property
    def fits(self) -> bool:
        return not self.short


@dataclass(frozen=True)
class Verdict:
    split: str
    outcomes: tuple[Outcome, ...]  # for each kernel that may run, and each place where the boundaries may fall
    draft: Verdict | None = None

    @property
    def fits(self) -> bool:
        return all(outcome.fits for outcome in self.outcomes) and (self.draft is None or self.draft.fits)

    @property
    def shown(self) -> Outcome:
        """The likeliest outcome. Of a miss, the worst kernel's; and if it fails wherever it lands, the sure part."""
        if self.fits:
            return self.outcomes[0]
        worst = min(self.outcomes, key=lambda each: (each.fits, each.tightest))
        alike = [each for each in self.outcomes if each.settings == worst.settings]
        return worst if any(each.fits for each in alike) else min(alike, key=lambda each: each.short)


@dataclass
class _Memo:
    """Shared by all planners of one loader, so that remedies reuse what the plan worked out."""

    costs: dict[tuple[Settings, int, int, Capability | None, int, bool], Cost] = field(default_factory=dict)
    # An exact cost over its estimate: for a run at a context, the latest for its kind, and the latest of all.
    known: dict[tuple[_Kind, int, int, int], float] = field(default_factory=dict)
    corrections: dict[_Kind, float] = field(default_factory=dict)
    latest: float = 1.0


@dataclass(frozen=True)
class Planner:
    loader: Loader
    slots: tuple[Slot, ...]
    kernels: tuple[str, ...]
    strategy: str = "balanced"
    reserve_last: int = 0
    fewer_bits: float = 0.0  # per weight, to ask about a smaller quantization
    _memo: _Memo = field(default_factory=_Memo)
    host_room: Callable[[], int | None] = field(kw_only=True, default=lambda: None)  # RAM, where that is known
    rough: bool = field(kw_only=True, default=False)  # estimates stand in for costs, to guess where to look

    @property
    def first_card_short(self) -> int:
        """What GPU 0 lacks for the context that some loaders open there in any case. No split helps then."""
        first = self.slots[0]
        short = first.overhead + first.beside * first.opened - first.card.free_bytes
        return max(0, short) * (self.loader.opens_first_card or first.opened)

    def with_kernels(self, kernels: tuple[str, ...]) -> Planner:
        return replace(self, kernels=kernels)

    def with_loader(self, loader: Loader) -> Planner:
        return replace(self, loader=loader, _memo=_Memo())

    def plan(self, settings: Settings) -> Verdict:
        """The strategy's split, or the one that comes closest if nothing fits."""
        fallback = self._fullest(settings)
        if fallback is None:
            closest = self._packer(settings).closest(self._budgets)
            verdict = self.placed(settings, closest)
            # A trial would push the whole shortfall onto the last card, which says little about the others.
            even = self.outcome(verdict.outcomes[0].settings, Landing(closest))
            return Verdict(verdict.split, (even,)) if self.loader.places_by_trial and not even.fits else verdict
        chosen = self._by_strategy(self._packer(settings), self._budgets)
        return self._safe(settings, self._by_strategy, chosen) or fallback

    def fits(self, settings: Settings) -> bool:
        if self.first_card_short or settings.context > self.context_limit(settings):
            return False
        if len(self.kernels) == 1 and not self.loader.places_by_trial:
            return self.has_room(settings)
        return self._fullest(settings) is not None

    def has_room(self, settings: Settings) -> bool:
        """Whether some placement fits, be there a split for it or not."""
        if self._floor(settings, 0, len(self.loader.blocks)) > sum(max(0, slot.budget) for slot in self.slots):
            return False
        idle = (self._idle_cost(settings, card) for card in range(len(self.slots)))
        if any(cost and cost.total > slot.budget for cost, slot in zip(idle, self.slots, strict=True)):
            return False
        return self._filled(settings) is not None

    @cached_property
    def _filled(self) -> Callable[[Settings], Placement | None]:
        """Kept, because packing can hide a placement from a second search that starts with other guesses."""
        return cache(lambda settings: self._packer(settings).fill(self._budgets))

    @cached_property
    def _fullest(self) -> Callable[[Settings], Verdict | None]:
        return cache(lambda settings: self._safe(settings, Packer.fill, self._filled(settings)))

    def judge(self, settings: Settings, split: str) -> Verdict:
        numbers = [float(number) for number in split.split(",")]
        numbers += [0.0] * (len(self.slots) - len(numbers))
        variants, rooms = [replace(settings, attention=kernel) for kernel in self.kernels], self.rooms
        landings = ((each, landing) for each in variants for landing in self.loader.rule(each).replay(numbers, rooms))
        return Verdict(split, tuple(self.outcome(*pair) for pair in landings))

    def placed(self, settings: Settings, placement: Placement) -> Verdict:
        """What comes of asking the loader for this placement."""
        settings = replace(settings, attention=self.kernels[0])
        split = self.loader.rule(settings).encode(placement, self.rooms)
        if self.loader.takes_map:
            return Verdict(split, (self.outcome(settings, Landing(placement)),))
        return Planner.judge(self, settings, split)

    @property
    def rooms(self) -> list[Room]:
        return [slot.room for slot in self.slots]

    def context_limit(self, settings: Settings) -> int:
        limits = [self.loader.context_limit(replace(settings, attention=kernel)) for kernel in self.kernels]
        return min(limit for limit in (*limits, settings.cache_tokens, MOST_TOKENS) if limit)

    def longest_context(self, settings: Settings, up_to: int | None = None) -> int:
        """0 if even the shortest doesn't fit."""
        limit = min(self.context_limit(settings), up_to or MOST_TOKENS)
        return self.longest(lambda tokens: replace(settings, context=tokens), limit)

    def longest(self, settings_for: Callable[[int], Settings], limit: int) -> int:
        """The most tokens, on a grid of round numbers or `limit` itself, whose settings fit."""
        top = last_true(lambda step: _grid(step) < limit, 0, MOST_TOKENS) + 1

        def tokens(step: int) -> int:
            return min(round_up(_grid(step), self.loader.context_step), limit)

        def at(step: int) -> Settings:
            return settings_for(tokens(step))

        def seems_to_fit(step: int) -> bool:
            return replace(self, rough=True)._fullest(at(step)) is not None  # anew, as the corrections change

        if len(self.kernels) > 1:  # which holds the cards back, so that no one placement can be followed
            return tokens(last_true_learning(lambda step: self.fits(at(step)), seems_to_fit, 0, top))
        ceiling = self._ceiling(lambda step: self._hasty(at(step)), top)
        return tokens(last_true(lambda step: self.fits(at(step)), 0, ceiling, ceiling))

    def _ceiling(self, at: Callable[[int], Settings], top: int) -> int:
        """After this step nothing has room. Following a placement as far as it holds spares a search at each step."""
        rough = replace(self, rough=True)

        def holds(planner: Planner, run: tuple[int, int, int], step: int) -> bool:
            return planner._packer(at(step)).holds(*run, self._budgets[run[0]])

        def follow(placement: Placement, low: int, near: int) -> int:
            used = [(card, start, stop) for card, (start, stop) in enumerate(runs(placement)) if start < stop]
            estimate = rough._packer(at(near)).need
            tightest, *others = sorted(used, key=lambda run: self._budgets[run[0]] - estimate(*run))
            furthest = partial(last_true_learning, partial(holds, self, tightest), partial(holds, rough, tightest))
            step = furthest(low, top)
            # A prompt in one pass packs anew at each length, so a miss may stand alone.
            while self.loader.takes_map and step + 2 <= top and holds(self, tightest, step + 2):
                step = furthest(step + 2, top)
            for run in others:
                step = last_true(partial(holds, self, run), low, step, step)
            return step

        guess = last_true(lambda step: bool(rough._filled(at(step))), 0, top)
        step = follow(likely, 0, guess) if guess and (likely := rough._filled(at(guess))) else 0
        while step < top and (found := self._filled(at(step + 1))):
            step = follow(found, step + 1, step + 1)
        return step

    def _hasty(self, settings: Settings) -> Settings:
        return replace(settings, hastily=self.loader.can_cost_hastily())

    @property
    def _budgets(self) -> list[int]:
        return [slot.budget for slot in self.slots]

    def _by_strategy(self, packer: Packer, budgets: Sequence[int]) -> Placement | None:
        if self.strategy == "speed":
            return packer.fastest_first(budgets, [slot.card.bandwidth or 0 for slot in self.slots])
        if self.strategy == "spread":
            cached = [index for index, block in enumerate(self.loader.blocks) if block.has_cache] + [packer.blocks]
            return packer.spread(budgets, lambda start: cached[bisect_left(cached, start)] + 1)
        return packer.balanced(budgets)

    def _safe(self, settings: Settings, place: Packing, placement: Placement | None) -> Verdict | None:
        """Another kernel, or a trial, moves the boundaries of a split. Hold back on each card that could overfill."""
        packer, budgets = self._packer(settings), self._budgets
        while placement:
            verdict = self.placed(settings, placement)
            if verdict.fits:
                return verdict
            before = packer, list(budgets)
            for card, (start, stop) in enumerate(runs(placement)):
                short = -min(outcome.headroom[card] or 0 for outcome in verdict.outcomes)
                if short <= 0 or start == stop:
                    continue
                need = packer.need(card, start, stop)
                if self.loader.places_by_trial and stop - start > 1 and packer.need(card, start, stop - 1) >= need:
                    packer = packer.with_at_most(card, stop - start - 1)  # a byte less would cost two blocks
                else:
                    budgets[card] = need - max(1, short // 2)
            placement = place(packer, budgets) if (packer, budgets) != before else None
        return None

    def outcome(self, settings: Settings, landing: Landing) -> Outcome:
        placement, numbers_short, ceilings, leftovers = landing

        def own(card: int, start: int, stop: int) -> Cost | None:
            if start == stop:
                return self._idle_cost(settings, card)
            cost = self._cost(settings, card, start, stop)
            return cost.with_leftover(leftovers[card]) if leftovers else cost

        costs = tuple(self.slots[card].with_guest(own(card, *run)) for card, run in enumerate(runs(placement)))
        headroom = tuple(
            cost and slot.budget + slot.held - cost.total - self._adjustment(start, stop) * (start < stop)
            for slot, cost, (start, stop) in zip(self.slots, costs, runs(placement), strict=True)
        )
        if ceilings:
            vouched = (slot.budget - ceiling for slot, ceiling in zip(self.slots, ceilings, strict=True))
            headroom = tuple(
                room if room is None or stop == len(self.loader.blocks) else max(room, other)
                for room, other, stop in zip(headroom, vouched, placement, strict=True)
            )
        if self.first_card_short and costs[0] is None:
            headroom = (-self.first_card_short, *headroom[1:])
        return Outcome(settings, placement, costs, headroom, max(1, round(numbers_short)) if numbers_short else 0)

    def _packer(self, settings: Settings) -> Packer:
        settings = replace(settings, attention=self.kernels[0])
        blocks, on_host = len(self.loader.blocks), self.loader.host_blocks(settings)

        def need(card: int, start: int, stop: int, settings: Settings = settings) -> int:
            if card and start < on_host:
                return NEVER
            slot, cost = self.slots[card], self._cost(settings, card, start, stop)
            return (slot.with_guest(cost) or cost).total - slot.held + self._adjustment(start, stop)

        def estimate(card: int, start: int, stop: int) -> int:
            if card and start < on_host:
                return NEVER
            return self._estimate(settings, start, stop) + self._adjustment(start, stop)

        if self.rough:
            return Packer(blocks, estimate)
        floors: list[Need] = [lambda card, start, stop: self._floor(settings, start, stop)]
        if (hasty := self._hasty(settings)) != settings:
            floors.append(partial(need, settings=hasty))
        return Packer(blocks, need, estimate, floors)

    def _estimate(self, settings: Settings, start: int, stop: int) -> int:
        memo, kind = self._memo, self._kind_of_run(settings, start, stop)
        correction = memo.known.get((kind, settings.context, start, stop)) or memo.corrections.get(kind, memo.latest)
        return int(self.loader.estimate(settings, start, stop) * correction)

    def _kind_of_run(self, settings: Settings, start: int, stop: int) -> _Kind:
        return settings.attention, start == 0, stop == len(self.loader.blocks)

    def _floor(self, settings: Settings, start: int, stop: int) -> int:
        return self.loader.floor(settings, start, stop) + self._adjustment(start, stop)

    def _cost(self, settings: Settings, card: int, start: int, stop: int) -> Cost:
        if self.rough:
            return Cost(self._estimate(settings, start, stop), 0, 0)
        found = self.slots[card].card
        key = (settings, start, stop, found.capability, (found.free_bytes + found.used_bytes) * self.loader.takes_map)
        first = card == 0 and self.loader.offloads_to_host
        if (cost := self._memo.costs.get((*key, first))) is None:
            cost = self.loader.cost_on_first_card(*key[:-1]) if first else self.loader.cost(*key)
            self._memo.costs[(*key, first)] = cost
            if 2 * len(self.slots) * (stop - start) >= len(self.loader.blocks):  # short runs are not typical
                memo, kind = self._memo, self._kind_of_run(settings, start, stop)
                memo.latest = cost.total / max(1, self.loader.estimate(settings, start, stop))
                memo.corrections[kind] = memo.known[kind, settings.context, start, stop] = memo.latest
        return cost

    def _idle_cost(self, settings: Settings, card: int) -> Cost | None:
        """Of a card that gets no blocks. None if the loader leaves it alone."""
        return (
            self._cost(replace(settings, attention=self.kernels[0]), card, 0, 0)
            if self.loader.opens_every_card
            else None
        )

    def _adjustment(self, start: int, stop: int) -> int:
        saved = int(self.fewer_bits * (self._quantized_weights[stop] - self._quantized_weights[start]) / 8)
        return self.reserve_last * (stop == len(self.loader.blocks)) - saved

    @cached_property
    def _quantized_weights(self) -> list[int]:
        return [0, *accumulate(block.quantized_weights for block in self.loader.blocks)]


def _grid(step: int) -> int:
    """The step-th round context: 16, 32, ... 2048, 2080, ... 16384, 16640, ..."""
    size = _FINEST_STEP
    while step > 2 * _STEPS_PER_DOUBLING and size < _COARSEST_STEP:
        step, size = step - _STEPS_PER_DOUBLING, 2 * size
    return step * size
