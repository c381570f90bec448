"""`plan` and `check`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from autosplit.api import explain
from autosplit.api.job import Job
from autosplit.api.options import Options, PathLike, count_of
from autosplit.api.result import DoesNotFit, Plan
from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.loaders.split_text import Given, parse_split

if TYPE_CHECKING:
    from typing_extensions import Unpack


def plan(model: PathLike | None = None, **options: Unpack[Options]) -> Plan:
    """Find the split that loads `model` and runs it at full context. Raises DoesNotFit, with remedies."""
    result = plan_job(Job.prepare(model, options))
    if not result.fits:
        raise DoesNotFit(result)
    return result


def check(
    model: PathLike | None = None,
    gpu_split: Given | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Judge a split, or a profile's. A miss is an answer, not an error: see `fits`, `problem` and `remedies`."""
    if gpu_split is None and options.get("profile") is None:
        raise AutosplitError("Give the split to judge, as in --gpu-split 17.2,24, or a --profile.")
    job, notes, placement, draft_split = Job.prepare(model, options), [], None, None
    if job.saved and gpu_split is None:
        gpu_split = job.saved.profile.split
        if changes := list(job.saved.changes(job)):
            notes.append(f"Since the profile was saved, {listed(changes)}.")
        if len(job.saved.profile.cards) > len(job.machine.cards):
            raise AutosplitError(f"{notes[0]} Its split is for more cards. `autosplit plan --profile` makes a new one.")
        placement, draft_split = job.saved.placement(job), job.saved.draft_split(job)
    split = job.planner.loader.parse_split("" if gpu_split is None else gpu_split, len(job.machine.cards))
    verdict = job.judge(job.asked_settings, split.text, placement, draft_split)
    result = job.result(verdict, judged=True, saved_map=bool(placement))
    idle = explain.idle_cards(split.numbers, result.gpus, shares=job.planner.loader.takes_shares)
    return replace(result, warnings=[*notes, *split.warnings, *idle, *result.warnings])


def miss_without_map(job: Job, result: Plan) -> str | None:
    """Why the bare numbers would fail, for a plan that is a device map."""
    if not (result.fits and result.device_map and result.split):
        return None
    verdict = job.planner.judge(job.settings_at(result.context), result.split)
    if verdict.fits:
        return None
    judged = job.result(verdict, judged=True)
    others = [f"- {remedy.description}: {' '.join(remedy.flags)}" for remedy in judged.remedies[-1:] if remedy.flags]
    return "\n".join(
        [
            f"The closest max_memory, {result.split}, does not fit as the loader would place it. {judged.problem}",
            "- Use the device map, from --print python or --json",
            *others,
        ]
    )


def plan_job(job: Job, *, choose_context: bool = True) -> Plan:
    """Like `plan`, but a miss is returned. Without `choose_context`, the loader's default context is assumed."""
    context = count_of(job.options, "context") or (job.best_context() if choose_context else job.default_context)
    settings = job.settings_at(context)
    if job.saved is None:
        return job.result(job.plan(settings), judged=False)

    profile, changes = job.saved.profile, list(job.saved.changes(job))
    if not changes:
        split = parse_split(profile.split, len(job.machine.cards), shares=True).text
        verdict = job.judge(settings, split, job.saved.placement(job), job.saved.draft_split(job))
        if verdict.fits:
            return replace(
                job.result(verdict, judged=False), verified=job.saved.still_verified(job), _from_profile=True
            )
        changes = [f"its split {profile.split} has ceased to fit{' the free memory' * (not job.hosted)}"]
    result = job.result(job.plan(settings), judged=False)
    whose = "this load's" if job.hosted else "its"
    note = f"Since the profile was saved, {listed(changes)}. It was planned again with {whose} settings."
    return replace(result, warnings=[note, *result.warnings])
