"""The second step: from a `Request` to a `Solution`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from autosplit.api.confirming import can_ask, costs_changed, costs_changed_on_a_closer_look
from autosplit.api.profile_changes import changes_since, is_still_verified
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request
from autosplit.api.small_cards import without_small_cards
from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.loaders import choose_loader
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.split_text import parse_split
from autosplit.options import with_keywords
from autosplit.solver.largest_cache import best_plan, with_full_cache
from autosplit.solver.longest import longest_context, plan_or_enlarge_cache
from autosplit.solver.offload import most_offload_within_ram, plan_with_least_offload
from autosplit.solver.remedies import CheckedSplit, Remedy, find_remedies, remedies_for_ram
from autosplit.solver.verdict import Verdict

LEAST_CHOSEN_CONTEXT = 2048  # a shorter one is offered as a remedy, and never picked for the user
LEAST_CONTEXT_WITH_OFFLOAD = 8192  # where no context is given, we offload rather than go below this
_MOST_ROUNDS = 12  # of planning and asking. Two or three are usual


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
    return confirmed(lambda: _solve(request, whole_plan))


def confirmed(attempt: Callable[[], Solution]) -> Solution:
    """It is attempted again until neither the loader nor its own program has anything to add."""
    for _ in range(_MOST_ROUNDS):
        solution = attempt()
        planner = solution.request.planner
        to_reexamine = _promised(solution) if planner.loader.can_reexamine else ()
        if any(costs_changed_on_a_closer_look(planner, verdict) for verdict in to_reexamine):
            continue
        if not (can_ask(planner) and costs_changed(planner, list(_promised(solution)))):
            return solution
    raise AutosplitError(f"{planner.loader.info.title} needed more each time it was asked. Try another build of it.")


def _promised(solution: Solution) -> Iterator[Verdict]:
    """The plan itself, and those behind its longest context and its remedies."""
    request, verdict = solution.request, solution.verdict
    yield verdict
    if (longest := at_longest_context(solution)) and longest is not verdict:
        yield request.planner.plan(request.loader.leanest(longest.settings))  # which decides whether it fits
    for remedy in solution.remedies:
        if remedy.flags:
            yield request.planner.plan(with_keywords(verdict.settings, remedy.options))


def at_longest_context(solution: Solution) -> Verdict | None:
    """The plan behind `max_context`, or None if no context fits."""
    request, verdict, context = solution.request, solution.verdict, solution.max_context
    if not context:
        return None
    if verdict.fits and context == verdict.settings.context:
        return verdict
    settings = replace(_with_offload_of(request, verdict), context=context)
    return best_plan(request.planner, settings)


def _solve(request: Request, whole_plan: bool) -> Solution:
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
    verdict = best_verdict(request, settings, whole_plan=whole_plan)
    has_longer_cache = verdict.settings.cache_tokens != settings.cache_tokens and not request.loader.info.fills_cards
    return solution_of(request, verdict)._replace(has_longer_cache=has_longer_cache)


def check_split_suffices(request: Request) -> None:
    """For a caller that takes only the split."""
    if request.planner.policy.free_offloads:
        raise AutosplitError("A split alone cannot say what `auto` keeps in system RAM. Take the plan's flags instead.")


def best_verdict(request: Request, settings: Settings, *, whole_plan: bool = True) -> Verdict:
    planner = request.planner
    if planner.policy.free_offloads:
        return within_ram(request, plan_with_least_offload(planner, settings))
    if request.loader.info.fills_cards:  # a bare split cannot say in which order the cards go
        return best_plan(planner if whole_plan else planner.in_order(planner.orders(settings)[0]), settings)
    return within_ram(request, plan_or_enlarge_cache(planner, settings) if whole_plan else planner.plan(settings))


def within_ram(request: Request, verdict: Verdict) -> Verdict:
    """An offload has to fit in RAM, unless the user asked for it and the loader can read the rest from disk."""
    loader = request.loader
    in_ram = loader.in_ram(verdict.settings)
    is_ours = request.planner.policy.free_offloads and in_ram != loader.in_ram(request.settings)
    if loader.pages_from_disk and not is_ours:
        return verdict
    return verdict._replace(ram_shortfall=ram_shortfall(request, verdict.settings))


def ram_shortfall(request: Request, settings: Settings) -> int:
    if not request.loader.in_ram(settings) or (ram := request.loader.target.available_ram()) is None:
        return 0
    return max(0, request.planner.ram_bytes(settings) - ram)


def judge_profile(request: Request, settings: Settings, saved: ProfileInUse) -> Verdict:
    cards = len(request.machine.cards)
    split = saved.device_map(request.loader, cards) or parse_split(saved.profile.split, cards, shares=True).text
    with_offload = saved.with_chosen_offload(settings) if request.planner.policy.free_offloads else settings
    planner = saved.in_saved_order(request.planner)
    return within_ram(request, planner.judge(with_offload, split, saved.companion_splits(cards)))


def solution_of(request: Request, verdict: Verdict, *, checked: bool = False, of_saved_map: bool = False) -> Solution:
    """Adds the longest context to a verdict and, for a miss, the remedies."""
    remedies, syntax = [], request.loader.info.split
    if not verdict.fits:
        split = None
        if checked and not of_saved_map:
            split = CheckedSplit(verdict.split, syntax.flag, may_be_fixed=syntax.kind is SplitKind.DEVICE_MAP)
        if verdict.ram_shortfall:
            asked = replace(request.settings, context=verdict.settings.context)
            remedies = remedies_for_ram(request.planner, asked, _with_offload_of(request, verdict), verdict, split)
        else:
            remedies = find_remedies(request.planner, verdict.settings, split)
        remedies = [_with_the_same_loader(request, remedy) for remedy in remedies]
        if not checked:
            remedies = [*without_small_cards(request, verdict.settings), *remedies]
    longest = longest_with_offload_of(request, verdict)
    verdict = with_full_cache(request.planner, verdict)
    return Solution(request, verdict, remedies, max_context(request, longest), longest, checked, of_saved_map)


def _with_the_same_loader(request: Request, remedy: Remedy) -> Remedy:
    """Without tensor parallelism the default loader may be another one, for which the remedy does not hold."""
    loader = request.loader
    if remedy.options.get("tensor_parallel") is not False or request.options.get("loader"):
        return remedy
    usual = choose_loader(loader.model, None, loader.target._replace(tensor_parallel=False))
    return remedy if usual.info is loader.info else replace(remedy, flags=(*remedy.flags, "--loader", loader.info.name))


def longest_with_offload_of(request: Request, verdict: Verdict) -> int:
    return longest_context(request.planner, _with_offload_of(request, verdict))


def _with_offload_of(request: Request, verdict: Verdict) -> Settings:
    """The request's settings with the offload that we chose, or with the most that system RAM has room for."""
    if not request.planner.policy.free_offloads:
        return request.settings
    if not verdict.ram_shortfall:
        return verdict.settings
    return most_offload_within_ram(request.planner, replace(request.settings, context=verdict.settings.context))


def max_context(request: Request, longest: int) -> int:
    """The longest that fits, up to the one that the model was made for."""
    return min(longest, request.model_max_context or longest)


def best_context(request: Request) -> int:
    """The context for a request that states none: the model's own, or else the longest that fits."""
    own = min(request.model_max_context or request.default_context, request.planner.context_limit(request.settings))
    least = LEAST_CONTEXT_WITH_OFFLOAD if request.planner.policy.free_offloads else LEAST_CHOSEN_CONTEXT
    return min(own, max(longest_context(request.planner, request.settings), least))
