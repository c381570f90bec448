"""A main model and its draft on the same cards. The draft loads first, with a split of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from autosplit.loaders.base import Settings
from autosplit.solver.planner import Planner, Verdict


@dataclass(frozen=True)
class DraftPlanner(Planner):
    draft: Planner = field(kw_only=True)

    def plan(self, settings: Settings) -> Verdict:
        return self._first_that_fits(settings, lambda main: main.plan(settings))

    def judge(self, settings: Settings, split: str) -> Verdict:
        return self._first_that_fits(settings, lambda main: main.judge(settings, split))

    def fits(self, settings: Settings) -> bool:
        return any(draft.fits and main.fits(settings) for draft, main in self._arrangements(settings))

    def has_room(self, settings: Settings) -> bool:
        return any(draft.fits and main.has_room(settings) for draft, main in self._arrangements(settings))

    def _first_that_fits(self, settings: Settings, verdict_of: Callable[[Planner], Verdict]) -> Verdict:
        misses = []
        for draft, main in self._arrangements(settings):
            if (verdict := replace(verdict_of(main), draft=draft)).fits:
                return verdict
            misses.append(verdict)
        return max(misses, key=lambda verdict: verdict.shown.tightest)

    def _arrangements(self, settings: Settings) -> Iterator[tuple[Verdict, Planner]]:
        """The draft whole on each card, from the slowest. Only if none holds it is it split."""
        drafter, settings = replace(self.draft, slots=self.slots), replace(settings, vision=False)
        blocks, cards, held = len(drafter.loader.blocks), [slot.card for slot in self.slots], False
        for index in sorted(range(len(cards)), key=lambda i: (cards[i].bandwidth or 0, cards[i].total_bytes, -i)):
            verdict = drafter.placed(settings, (0,) * index + (blocks,) * (len(cards) - index))
            if verdict.fits:
                held = True
                yield verdict, self._beside(verdict)
        if not held:
            verdict = drafter.plan(settings)
            yield verdict, self._beside(verdict)

    def _beside(self, draft: Verdict) -> Planner:
        by_card = zip(*(outcome.costs for outcome in draft.outcomes), strict=True)
        guests = [max(filter(None, costs), key=lambda cost: cost.total, default=None) for costs in by_card]
        slots = tuple(replace(slot, guest=guest) for slot, guest in zip(self.slots, guests, strict=True))
        return Planner(self.loader, slots, self.kernels, self.strategy, self.reserve_last, self.fewer_bits, self._memo)
