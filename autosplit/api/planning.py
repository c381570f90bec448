"""`plan` and `check`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from autosplit.api import explain
from autosplit.api.presenting import present
from autosplit.api.profile_changes import changes_since
from autosplit.api.request import Request, read_request
from autosplit.api.result import DoesNotFit, Plan, remedy_in_one_line
from autosplit.api.solving import (
    Solution,
    check_split_suffices,
    confirmed,
    judge_profile,
    solution_of,
    solve,
    within_ram,
)
from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.split_text import Given
from autosplit.options import Options, PathLike
from autosplit.solver.offload import judge_with_least_offload

if TYPE_CHECKING:
    from typing_extensions import Unpack


def plan(model: PathLike | None = None, **options: Unpack[Options]) -> Plan:
    """Find the split that loads `model` and runs it at full context. Raises DoesNotFit, with remedies."""
    return fitting_plan(read_request(model, options))


def check(
    model: PathLike | None = None,
    gpu_split: Given | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Judge a split, or a profile's. A miss is an answer, not an error: see `fits`, `problem` and `remedies`."""
    if gpu_split is None and options.get("profile") is None:
        raise AutosplitError("Give the split to judge, as in --gpu-split 17.2,24, or a --profile.")
    if options.get("only_gpu") is not None:
        raise AutosplitError("The split that is judged says which cards are used. Leave --only-gpu out.")
    request = read_request(model, options)
    cards, syntax, saved = len(request.machine.cards), request.loader.info.split, request.profile
    warnings, device_map, companion_splits = [], None, {}
    is_saved_split = gpu_split is None
    if saved and is_saved_split:
        gpu_split = saved.profile.split
        if changes := list(changes_since(saved, request)):
            warnings.append(f"Since the profile was saved, {listed(changes)}.")
        if len(saved.profile.cards) > cards:
            raise AutosplitError(
                f"{warnings[0]} Its split is for more cards. `autosplit plan --profile` makes a new one."
            )
        device_map, companion_splits = saved.device_map(request.loader, cards), saved.companion_splits(cards)
    split = syntax.parse("" if gpu_split is None else gpu_split, cards)

    def judge() -> Solution:
        if request.planner.policy.free_offloads and saved and is_saved_split:
            verdict = judge_profile(request, request.asked_settings, saved)
        elif request.planner.policy.free_offloads:
            verdict = within_ram(request, judge_with_least_offload(request.planner, request.asked_settings, split.text))
        else:
            planner = saved.in_saved_order(request.planner) if saved and is_saved_split else request.planner
            verdict = planner.judge(request.asked_settings, device_map or split.text, companion_splits)
            verdict = within_ram(request, verdict)
        return solution_of(request, verdict, checked=True, of_saved_map=device_map is not None)

    result = present(confirmed(judge))
    idle = explain.idle_cards(split.numbers, result.gpus, shares=syntax.kind is SplitKind.SHARES)
    return replace(result, warnings=[*warnings, *split.warnings, *idle, *result.warnings])


def fitting_plan(request: Request, *, whole_plan: bool = True) -> Plan:
    """Raises DoesNotFit."""
    if not whole_plan:
        check_split_suffices(request)
    result = present(solve(request, whole_plan=whole_plan))
    if not result.fits:
        raise DoesNotFit(result)
    return result


def miss_without_map(request: Request, result: Plan) -> str | None:
    """Why the bare numbers would fail, for a plan that is a device map."""
    if not (result.fits and result.device_map and result.split):
        return None
    verdict = request.planner.judge(request.settings_at(result.context), result.split)
    if verdict.fits:
        return None
    checked = present(solution_of(request, verdict, checked=True))
    lines = [
        f"The closest max_memory, {result.split}, does not fit as the loader would place it. {checked.problem}",
        "- Use the device map, from --print python or --json",
    ]
    # The last remedy, if it has flags, is the one that keeps these numbers.
    lines += [f"- {remedy_in_one_line(remedy)}" for remedy in checked.remedies[-1:] if remedy.flags]
    return "\n".join(lines)
