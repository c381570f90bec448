"""A main model and its draft on the same cards. The draft loads first, with a split of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from autosplit.loaders.base import Settings
from autosplit.solver.planner import Planner, Verdict


@dataclass(frozen=True)
class DraftPlanner(Planner):
    draft: Planner = field(kw_only=True)
    differences: dict[str, Any] = field(kw_only=True, default_factory=dict)  # of the draft's settings

    def with_kernels(self, kernels: tuple[str, ...]) -> Planner:
        own = tuple(kernel for kernel in self.draft.kernels if (kernel == "flash") == ("flash" in kernels))
        return replace(self, kernels=kernels, draft=self.draft.with_kernels(own))

    def plan(self, settings: Settings) -> Verdict:
        draft, main = self._after_draft(settings)
        return replace(main.plan(settings), draft=draft)

    def judge(self, settings: Settings, split: str) -> Verdict:
        draft, main = self._after_draft(settings)
        return replace(main.judge(settings, split), draft=draft)

    def judge_both(self, settings: Settings, split: str, draft_split: str) -> Verdict:
        draft = replace(self.draft, slots=self.slots).judge(self.draft_settings(settings), draft_split)
        return replace(self._beside(draft).judge(settings, split), draft=draft)

    def fits(self, settings: Settings) -> bool:
        if settings.context > self.context_limit(settings):
            return False
        draft, main = self._after_draft(settings)
        return draft.fits and main.fits(settings)

    def has_room(self, settings: Settings) -> bool:
        draft, main = self._after_draft(settings)
        return draft.fits and main.has_room(settings)

    def context_limit(self, settings: Settings) -> int:
        return min(super().context_limit(settings), self.draft.context_limit(settings))

    def draft_settings(self, settings: Settings) -> Settings:
        return replace(settings, vision=False, **self.differences)

    @cached_property
    def _after_draft(self) -> Callable[[Settings], tuple[Verdict, Planner]]:
        return cache(lambda settings: (draft := self._place_draft(settings), self._beside(draft)))

    def _place_draft(self, settings: Settings) -> Verdict:
        """Whole, on the slowest card that holds it. Only if none does is it split."""
        drafter, settings = replace(self.draft, slots=self.slots), self.draft_settings(settings)
        blocks, cards = len(drafter.loader.blocks), [slot.card for slot in self.slots]
        for index in sorted(range(len(cards)), key=lambda i: (cards[i].bandwidth or 0, cards[i].total_bytes, -i)):
            if (verdict := drafter.placed(settings, (0,) * index + (blocks,) * (len(cards) - index))).fits:
                return verdict
        return drafter.plan(settings)

    def _beside(self, draft: Verdict) -> Planner:
        by_card = zip(*(outcome.costs for outcome in draft.outcomes), strict=True)
        guests = [max(filter(None, costs), key=lambda cost: cost.total, default=None) for costs in by_card]
        slots = tuple(replace(slot, guest=guest) for slot, guest in zip(self.slots, guests, strict=True))
        return Planner(self.loader, slots, self.kernels, self.strategy, self.reserve_last, self.fewer_bits, self._memo)
