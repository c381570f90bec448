"""The ways to run one quant: with each cache type, on the fastest card alone and on all cards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from autosplit.api.budgets import fastest_card, with_only_card
from autosplit.api.request import Request
from autosplit.api.solving import (
    LEAST_CHOSEN_CONTEXT,
    LEAST_CONTEXT_WITH_OFFLOAD,
    Solution,
    confirmed,
    ram_shortfall,
)
from autosplit.loaders.contract.settings import Settings
from autosplit.options import OFFLOADS, changed_flags, free_offloads, keywords_of
from autosplit.solver.largest_cache import best_plan
from autosplit.solver.longest import longest, plan_or_enlarge_cache
from autosplit.solver.offload import least_whole_offload
from autosplit.solver.speed import tokens_per_second
from autosplit.solver.verdict import Verdict


@dataclass(frozen=True)
class Choice:
    """One quant with one cache type on one set of cards."""

    quant: str
    size_bytes: int
    loader: str
    cache: str
    only_gpu: int | None  # the card that it is held to, or None if it may use all
    fits: bool
    max_context: int  # 0 if none fits
    context: int | None = None  # that of the split: as asked, or else the longest, or 8,192 if that takes an offload
    split: str | None = None
    cards_used: list[int] = field(default_factory=list)
    offloads: bool = False  # a part of its layers stays in system RAM
    host_bytes: int = 0  # of system RAM, which include the embeddings even without that
    tokens_per_second: float | None = None
    flags: list[str] = field(default_factory=list)  # what to add to `plan`, for the same place and cards

    @property
    def options(self) -> dict[str, Any]:
        """The flags as keyword arguments."""
        return keywords_of(self.flags)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"options": self.options}


def choices_of(request: Request, quant: str, flags: list[str]) -> Iterator[Choice]:
    """`flags` pick the quant. What `auto` offloads is left out: it is what a choice does when it has to."""
    policy = request.planner.policy._replace(free_offloads=frozenset())
    request = replace(request, planner=request.planner.changed(policy=policy))
    caches = [request.settings]
    if request.options.get("cache") is None:
        caches += request.loader.variants(request.settings).caches
    for settings in caches:
        choice = None
        for on_cards, card_flags in _sets_of_cards(request):
            if choice and choice.fits and choice.max_context == _limit(request):  # more cards could only slow it down
                choice = replace(choice, only_gpu=None)
            else:
                own_flags = [*flags, "--cache", settings.cache, *card_flags]
                choice = _choice(replace(on_cards, settings=settings), quant, own_flags)
            yield choice


def _sets_of_cards(request: Request) -> Iterator[tuple[Request, list[str]]]:
    planner, options = request.planner, request.options
    if options.get("only_gpu") is not None or request.settings.tensor_parallel or len(planner.budgets) == 1:
        yield request, []
        return
    speeds = [budget.card.bandwidth or 0 for budget in planner.budgets]
    if (fastest := fastest_card(planner.budgets)) is not None:
        alone = planner.changed(with_only_card(planner.budgets, fastest))
        yield replace(request, planner=alone), ["--only-gpu", str(fastest)]
    is_ours_to_choose = not (options.get("strategy") or planner.policy.last_resorts or request.loader.info.fills_cards)
    if is_ours_to_choose and all(speeds) and len(set(speeds)) > 1:
        for_speed = planner.changed(policy=planner.policy._replace(strategy="speed"))
        yield replace(request, planner=for_speed), ["--strategy", "speed"]
    else:
        yield request, []


def _choice(request: Request, quant: str, flags: list[str]) -> Choice:
    loader, budgets = request.loader, request.planner.budgets
    kept = [index for index, budget in enumerate(budgets) if not budget.is_left_out]
    only_gpu = kept[0] if len(kept) < len(budgets) else None
    miss = Choice(quant, loader.model.nbytes, loader.info.name, request.settings.cache, only_gpu, False, 0, flags=flags)
    may_offload = only_gpu is None or request.options.get("only_gpu") is not None
    try:
        solution = confirmed(lambda: _solution(request, may_offload=may_offload))
    except _Miss as shortfall:
        return replace(miss, max_context=shortfall.longest)
    verdict, settings = solution.verdict, solution.verdict.settings
    offload = replace(request.settings, gpu_layers=settings.gpu_layers, cpu_moe=settings.cpu_moe)
    return replace(
        miss,
        fits=True,
        max_context=solution.max_context,
        context=settings.context,
        split=verdict.split,
        cards_used=sorted({card for each in (verdict, *verdict.companions) for card in each.used_cards}),
        offloads=bool(loader.in_ram(settings)),
        host_bytes=request.planner.ram_bytes(settings),
        tokens_per_second=tokens_per_second(request.planner, verdict),
        flags=[*flags, *changed_flags(request.settings, offload), "--context", str(settings.context)],
    )


class _Miss(Exception):
    def __init__(self, longest: int) -> None:
        self.longest = longest


def _solution(request: Request, *, may_offload: bool) -> Solution:
    """All on the cards if that reaches a useful context, and otherwise with the least in system RAM that does."""
    settings, asked, limit = request.settings, request.asked_context, _limit(request)
    useful, reach = asked or min(limit, LEAST_CONTEXT_WITH_OFFLOAD), _longest(request, settings)
    if reach < useful and may_offload and (offload := _offload(request, useful)):
        settings, reach, asked = offload, _longest(request, offload), useful
    if ram_shortfall(request, replace(settings, context=useful)):  # it would run from disk, which is no choice
        raise _Miss(0)
    if reach < (asked or min(limit, LEAST_CHOSEN_CONTEXT)):
        raise _Miss(reach)
    return Solution(request, _plan(request, replace(settings, context=asked or reach)), [], reach, reach)


def _limit(request: Request) -> int:
    """The model's own context, or a longer one that was asked for."""
    wanted = max(request.model_max_context or request.default_context, request.asked_context or 0)
    return min(wanted, request.planner.context_limit(request.settings))


def _longest(request: Request, settings: Settings) -> int:
    return longest(request.planner, lambda tokens: replace(settings, context=tokens), _limit(request))


def _offload(request: Request, context: int) -> Settings | None:
    if request.settings.tensor_parallel or context > request.planner.context_limit(request.settings):
        return None
    free = frozenset(name for name in OFFLOADS if name in request.loader.info.options)
    if any(request.options.get(name) is not None for name in OFFLOADS):  # what the user has given stays as it is
        free = free_offloads(request.options)
    offload = least_whole_offload(request.planner, replace(request.settings, context=context), free)
    return None if offload is None or ram_shortfall(request, offload) else offload


def _plan(request: Request, settings: Settings) -> Verdict:
    if request.loader.info.fills_cards:
        return best_plan(request.planner, settings)
    return plan_or_enlarge_cache(request.planner, settings)
