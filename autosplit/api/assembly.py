"""From a verdict to the `Plan` that users get, and the recipe inside it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autosplit.adapters.recipe import Recipe
from autosplit.api import explain
from autosplit.api.gpu_plans import gpu_plans
from autosplit.api.options import peer_fix_from
from autosplit.api.origin import Origin, known_peers, needs_fix
from autosplit.api.result import Plan
from autosplit.loaders.base import Loader, Settings
from autosplit.loaders.rule import runs
from autosplit.solver.planner import Verdict
from autosplit.solver.remedies import Remedy, find_remedies

if TYPE_CHECKING:
    from autosplit.api.job import Job


def assemble(job: Job, verdict: Verdict, *, judged: bool, saved_map: bool) -> Plan:
    planner, loader = job.planner, job.planner.loader
    asked, checkpoint = (
        replace(verdict.shown.settings, attention=job.settings.attention, closely=False),
        loader.checkpoint,
    )
    settings, gpus = loader.as_run(asked), gpu_plans(planner, verdict)
    proven = settings.context * verdict.fits  # it may lie between two of the round contexts that were tried
    split = verdict.split if verdict.fits or judged else None
    recipe = _recipe(job, verdict, settings)
    fix_flags, fix_env = (loader.peer_fix_flags, loader.peer_fix_env) if recipe.peer_fix else ((), {})
    limits = dict(enumerate(f"{number}GiB" for number in verdict.split.split(",")))
    draft = job.loaders[-1].checkpoint if verdict.draft else None
    remedies = []
    if not verdict.fits:
        remedies = find_remedies(planner, asked, judged=verdict.split if judged and not saved_map else None)
    if saved_map:  # whatever is added to `check`, it judges the same map
        commands = (" ".join(["autosplit plan --profile ...", *each.flags]) for each in remedies)
        remedies = [Remedy(f"{each.description}: `{line}`") for each, line in zip(remedies, commands, strict=True)]
    return Plan(
        fits=verdict.fits,
        problem=None if verdict.fits else explain.problem(planner, verdict, gpus, our_options=not job.hosted),
        model=checkpoint.name,
        format=checkpoint.format_label,
        loader=loader.name,
        context=settings.context,
        cache=settings.cache,
        batch=settings.batch,
        cache_tokens=settings.tokens_cached,
        chunk=settings.chunk or None,
        gpu_layers=settings.gpu_layers,
        cpu_moe=settings.cpu_moe if loader.offloads_to_host else None,
        strategy=planner.strategy,
        vision=settings.vision,
        split=split,
        device_map=recipe.device_map if split else None,
        max_memory=limits if split and loader.takes_map else None,
        draft_model=draft.name if draft else None,
        draft_split=verdict.draft.split if verdict.draft and split else None,
        flags=[*loader.flags(settings, split), *job.kernels.flags, *fix_flags] if split else [],
        env={**recipe.env, **fix_env},
        peer_fix=recipe.peer_fix,
        max_context=max(job.usable_up_to(job.model_limit), min(proven, job.model_limit or proven)),
        model_max_context=job.model_limit,
        memory_max_context=max(job.memory_limit, proven),
        cache_bytes_per_token=sum(each.cache_bytes_per_token(settings.cache) for each in job.loaders),
        host_bytes=sum(each.host_bytes(settings) for each in job.loaders),
        gpus=gpus,
        remedies=remedies,
        assumptions=list(explain.assumptions(job, settings, judged)),
        warnings=[
            *(() if job.hosted or saved_map else explain.about_max_memory(planner, verdict, judged=judged)),
            *explain.warnings(job, verdict, gpus, recipe),
        ],
        _origin=Origin(job.options, checkpoint, job.machine, job.software, recipe, verdict.shown.placement, draft),
    )


def _recipe(job: Job, verdict: Verdict, settings: Settings) -> Recipe:
    loader, wanted = job.planner.loader, peer_fix_from(job.options)
    recipe = Recipe(
        loader=loader.name,
        context=settings.context,
        cache=settings.cache,
        batch=settings.batch,
        cache_tokens=settings.cache_tokens,
        chunk=settings.chunk,
        flash_attn=bool(job.options.get("flash_attn")),
        cards=[(card.uuid, card.name) for card in job.machine.cards],
        env=explain.card_order(job.machine) | loader.environment(),
        peer_fix=bool(wanted) and loader.uses_torch,
        flags=loader.flags(settings, verdict.split),
        vision=settings.vision,
        draft=_of_one_model(job.loaders[-1], verdict.draft, settings) if verdict.draft else None,
        **_of_one_model(loader, verdict, settings),
    )
    if wanted is not None or not loader.uses_torch:
        return recipe
    return replace(recipe, peer_fix=needs_fix(known_peers(job.measurements, job.machine, recipe.used_cards)))


def _of_one_model(loader: Loader, verdict: Verdict, settings: Settings) -> dict[str, Any]:
    headers = loader.checkpoint.headers
    placements = [
        [card for card, (start, stop) in enumerate(runs(outcome.placement)) for _ in range(start, stop)]
        for outcome in verdict.outcomes
    ]
    device_map = {
        name: card for block, card in zip(loader.blocks, placements[0], strict=True) for name in block.modules
    }
    return {
        "folder": str(headers.path) if headers.path else None,
        "files": list(headers.files),
        "split": [float(number) for number in verdict.split.split(",")],
        "kernels": list(dict.fromkeys(outcome.settings.attention for outcome in verdict.outcomes)),
        "placements": [list(device_map.values())] if device_map else placements,
        "device_map": device_map or None,
        "options": loader.adapter_options(settings),
    }
