"""The second step: from a `Request` to a `Solution`."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from autosplit.api.profile_changes import changes_since, is_still_verified
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request
from autosplit.common.text import listed
from autosplit.hardware.host import available_ram
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.split_text import parse_split
from autosplit.solver.longest import longest_context, plan_or_enlarge_cache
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
    has_longer_cache: bool = False  # than was asked for
    warnings: tuple[str, ...] = ()


def solve(request: Request, *, whole_plan: bool = True) -> Solution:
    """Unless the caller takes the `whole_plan`, it cannot learn of a context or a cache that we choose.

    A request that states no context then gets the loader's default.
    """
    context = request.asked_context or (best_context(request) if whole_plan else request.default_context)
    settings, saved = request.settings_at(context), request.profile
    if saved is None:
        return _search(request, settings, whole_plan)

    changes = list(changes_since(saved, request))
    if not changes:
        verdict = judge_profile(request, settings, saved)
        if verdict.fits:
            return solution_of(request, verdict)._replace(from_profile=True, verified=is_still_verified(saved, request))
        what = "" if request.hosted else " the free memory"
        changes = [f"its split {saved.profile.split} has ceased to fit{what}"]
    whose = "this load's" if request.hosted else "its"
    warning = f"Since the profile was saved, {listed(changes)}. It was planned again with {whose} settings."
    return _search(request, settings, whole_plan)._replace(warnings=(warning,))


def _search(request: Request, settings: Settings, whole_plan: bool) -> Solution:
    verdict = plan_or_enlarge_cache(request.planner, settings) if whole_plan else request.planner.plan(settings)
    return solution_of(request, verdict)._replace(has_longer_cache=verdict.settings != settings)


def judge_profile(request: Request, settings: Settings, saved: ProfileInUse) -> Verdict:
    cards = len(request.machine.cards)
    split = saved.device_map(request.loader, cards) or parse_split(saved.profile.split, cards, shares=True).text
    return request.planner.judge(settings, split, saved.companion_splits(cards))


def solution_of(request: Request, verdict: Verdict, *, checked: bool = False, of_saved_map: bool = False) -> Solution:
    """Adds the longest context to a verdict and, for a miss, the remedies."""
    remedies, syntax = [], request.loader.info.split
    if not verdict.fits:
        split = None
        if checked and not of_saved_map:
            split = CheckedSplit(verdict.split, syntax.flag, may_be_fixed=syntax.kind is SplitKind.DEVICE_MAP)
        remedies = find_remedies(request.planner, verdict.settings, partial(available_ram, request.machine), split)
    longest = longest_context(request.planner, request.settings)
    return Solution(request, verdict, remedies, max_context(request), longest, checked, of_saved_map)


def max_context(request: Request) -> int:
    """The longest that fits, up to the one that the model was made for."""
    longest = longest_context(request.planner, request.settings)
    return min(longest, request.model_max_context or longest)


def best_context(request: Request) -> int:
    """The context for a request that states none: the model's own, or else the longest that fits."""
    own = min(request.model_max_context or request.default_context, request.planner.context_limit(request.settings))
    return min(own, max(longest_context(request.planner, request.settings), LEAST_CHOSEN_CONTEXT))
