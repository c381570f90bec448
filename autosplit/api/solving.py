"""The second step: from a `Request` to a `Solution`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from autosplit.api.profile_changes import changes_since, is_still_verified
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request
from autosplit.common.text import listed
from autosplit.hardware.host import available_ram
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.contract.layout import Placement
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.split_text import parse_split
from autosplit.solver.longest import longest_context
from autosplit.solver.remedies import CheckedSplit, Remedy, find_remedies
from autosplit.solver.verdict import Verdict

LEAST_CHOSEN_CONTEXT = 2048  # a shorter one is offered as a remedy, and never picked for the user


class Solution(NamedTuple):
    request: Request
    verdict: Verdict
    remedies: list[Remedy]
    max_context: int  # the longest that fits, within the model's own
    memory_max_context: int  # the longest that fits
    checked: bool = False  # the split is the user's, and not one that was searched for
    of_saved_map: bool = False  # what was checked is a profile's device map
    from_profile: bool = False  # the split is a profile's, unchanged
    verified: bool = False
    warnings: tuple[str, ...] = ()


def solve(request: Request, *, choose_context: bool = True) -> Solution:
    """Without `choose_context`, a request that states none gets the loader's default."""
    context = request.asked_context or (best_context(request) if choose_context else request.default_context)
    settings, saved = request.settings_at(context), request.profile
    if saved is None:
        return solution_of(request, plan_verdict(request, settings))

    changes = list(changes_since(saved, request))
    if not changes:
        verdict = judge_profile(request, settings, saved)
        if verdict.fits:
            return solution_of(request, verdict)._replace(from_profile=True, verified=is_still_verified(saved, request))
        what = "" if request.hosted else " the free memory"
        changes = [f"its split {saved.profile.split} has ceased to fit{what}"]
    whose = "this load's" if request.hosted else "its"
    warning = f"Since the profile was saved, {listed(changes)}. It was planned again with {whose} settings."
    return solution_of(request, plan_verdict(request, settings))._replace(warnings=(warning,))


def judge_profile(request: Request, settings: Settings, saved: ProfileInUse) -> Verdict:
    cards = len(request.machine.cards)
    split = saved.device_map(request.loader, cards) or parse_split(saved.profile.split, cards, shares=True).text
    return judge(request, settings, split, saved.companion_splits(cards))


def solution_of(request: Request, verdict: Verdict, *, checked: bool = False, of_saved_map: bool = False) -> Solution:
    """With the longest context and, for a miss, the remedies."""
    remedies, syntax = [], request.loader.info.split
    if not verdict.fits:
        split = None
        if checked and not of_saved_map:
            split = CheckedSplit(verdict.split, syntax.flag, may_be_fixed=syntax.kind is SplitKind.DEVICE_MAP)
        settings = replace(verdict.settings, closely=False)
        remedies = find_remedies(request.planner, settings, partial(available_ram, request.machine), split)
    proven, limit = verdict.settings.context if verdict.fits else 0, request.model_max_context
    max_context = max(usable_up_to(request, limit), min(proven, limit or proven))
    return Solution(request, verdict, remedies, max_context, max(memory_limit(request), proven), checked, of_saved_map)


def best_context(request: Request) -> int:
    own = min(request.model_max_context or request.default_context, request.planner.context_limit(request.settings))
    longest = usable_up_to(request, own)  # first, as in `plan`
    if request.planner.fits(replace(request.settings, context=own)):
        return own
    return max(longest, min(own, LEAST_CHOSEN_CONTEXT))


_longest = cache(longest_context)


def memory_limit(request: Request) -> int:
    return _longest(request.planner, request.settings)


def usable_up_to(request: Request, limit: int | None) -> int:
    """Packing can make a context miss by a hair although a longer one fits, so the limit is tried too."""
    if limit is None or memory_limit(request) <= limit:
        return memory_limit(request)
    fits = request.planner.fits(replace(request.settings, context=limit))
    return limit if fits else longest_context(request.planner, request.settings, limit)


def plan_verdict(request: Request, settings: Settings) -> Verdict:
    """A miss gets a second chance with the longest context's split, and with a closer look at its own."""
    longest = memory_limit(request)  # first, so that what it finds does not depend on the context asked for
    verdict = request.planner.plan(settings)
    if not verdict.fits and settings.context < longest:  # packing can hide a placement from the search
        known = request.planner.plan(replace(settings, context=longest))
        is_map = request.loader.info.split.kind is SplitKind.DEVICE_MAP
        if (again := judge(request, settings, known.shown.placement if is_map else known.split, {})).fits:
            return again
    if verdict.fits or not request.loader.can_cost_closely(settings, verdict.outcomes[0].kernel):
        return verdict
    closer = judge(request, settings, verdict.split, {})
    return closer if closer.fits else verdict


def judge(request: Request, settings: Settings, split: str | Placement, companions: Mapping[str, str]) -> Verdict:
    verdict = request.planner.judge(settings, split, companions)
    if verdict.fits or settings.closely or not request.loader.can_cost_closely(settings, verdict.outcomes[0].kernel):
        return verdict
    return judge(request, replace(settings, closely=True), split, companions)
