"""The third step: from a `Solution` to the `Plan` that users get, and the recipe inside it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autosplit.adapters.recipe import Recipe
from autosplit.api import explain
from autosplit.api.caveats import assumptions, assumptions_in_brief, is_checked_at_default_context, warnings
from autosplit.api.faster import faster_plan
from autosplit.api.gpu_plans import gpu_plans
from autosplit.api.origin import Origin, card_order, known_peers, needs_fix, stage_order
from autosplit.api.request import Request
from autosplit.api.result import Plan
from autosplit.api.solving import Solution, at_longest_context
from autosplit.common.shell import command_line
from autosplit.loaders.contract.info import PeerFix, SplitKind
from autosplit.loaders.contract.layout import CPU, Device
from autosplit.loaders.contract.loader import Launch
from autosplit.options import value_of
from autosplit.solver.remedies import Remedy
from autosplit.solver.speed import speed_of
from autosplit.solver.verdict import Outcome, Verdict


def present(solution: Solution) -> Plan:
    request, verdict = solution.request, solution.verdict
    loader, info, deployment = request.loader, request.loader.info, request.planner.deployment
    launch, gpus = _main_launch(request, verdict), gpu_plans(request.planner, verdict)
    settings, recipe, draft = launch.settings, _recipe(request, verdict, launch), verdict.companion("draft")
    split = verdict.split if verdict.fits or solution.checked else None
    # With no split there are no flags, so what the search chose needs no explaining.
    described = verdict.settings if split else replace(request.settings, context=settings.context)
    notes = loader.notes(described, hosted=request.hosted is not None)
    peer_fix = info.peer_fix if recipe.peer_fix else PeerFix()
    max_memory = dict(enumerate(f"{number}GiB" for number in verdict.split.split(",")))
    costs = request.planner.costs(verdict.settings)
    draft_model = draft.member.loader.model if draft else None
    speed, longest = speed_of(request.planner, verdict), at_longest_context(solution)
    in_brief = assumptions_in_brief(
        request, speed_uses_ram=speed.uses_ram, default_context=is_checked_at_default_context(solution)
    )
    return Plan(
        fits=verdict.fits,
        problem=None if verdict.fits else explain.problem(request, verdict, gpus),
        model=loader.model.name,
        format=loader.model.format_label,
        loader=info.name,
        context=settings.context,
        cache=settings.cache,
        batch=settings.batch,
        cache_tokens=settings.tokens_cached,
        chunk=settings.chunk or None,
        gpu_layers=settings.gpu_layers,
        cpu_moe=settings.cpu_moe if "cpu_moe" in info.options else None,
        strategy=request.planner.policy.strategy,
        vision=deployment.companion("vision") is not None,
        split=split,
        device_map=recipe.device_map if split else None,
        max_memory=max_memory if split and info.split.kind is SplitKind.DEVICE_MAP else None,
        draft_model=draft_model.name if draft_model else None,
        draft_split=draft.split if draft and split else None,
        flags=[*recipe.flags, *launch.kernel_flags, *peer_fix.flags] if split else [],
        env={**recipe.env, **peer_fix.env} if split or info.split.kind is not SplitKind.LAYERS else {},
        peer_fix=recipe.peer_fix,
        max_context=solution.max_context,
        model_max_context=request.model_max_context,
        memory_max_context=solution.memory_max_context,
        cache_bytes_per_token=sum(each.cache_bytes_per_token for each in costs),
        host_bytes=request.planner.ram_bytes(verdict.settings),
        gpus=gpus,
        remedies=[_for_a_new_plan(each) for each in solution.remedies] if solution.of_saved_map else solution.remedies,
        assumptions=list(assumptions(solution, notes, speed)),
        warnings=[
            *solution.warnings,
            *explain.other_readings(solution),
            *warnings(solution, launch, notes, gpus, recipe),
        ],
        verified=solution.verified,
        mtp=settings.mtp,
        tensor_parallel=settings.tensor_parallel,
        override_tensor=settings.override_tensor or None,
        basis="asked" if any(each.loader.basis == "asked" for each in deployment.with_own_split) else "calculated",
        tokens_per_second=speed.empty,
        tokens_per_second_full=speed.full,
        max_context_split=longest.split if longest else None,
        faster=None if solution.checked else faster_plan(request, verdict),
        _uses_ram=bool(loader.in_ram(verdict.settings)),
        _assumed_in_brief=list(in_brief),
        _from_profile=solution.from_profile,
        _origin=Origin(
            request.options,
            loader.model,
            request.machine,
            request.software,
            recipe,
            verdict.shown.placement,
            draft_model,
            solution.has_longer_cache,
        ),
    )


def _main_launch(request: Request, verdict: Verdict) -> Launch:
    budgets = request.planner.budgets
    if not (request.planner.policy.reserve_last or any(budget.reserve for budget in budgets)):
        return _launch_of(verdict)
    rooms = [budgets[index].room(Device.of(index, budgets[index].card)) for index in verdict.order]
    return request.loader.launch_within(verdict.settings, verdict.split, rooms)


def _for_a_new_plan(remedy: Remedy) -> Remedy:
    """Whatever flags are added to `check`, it judges the profile's device map again."""
    command = command_line(["autosplit", "plan", "--profile", "...", *remedy.flags])
    return Remedy(f"{remedy.description}: `{command}`")


def _recipe(request: Request, verdict: Verdict, launch: Launch) -> Recipe:
    info, settings, draft = request.loader.info, launch.settings, verdict.companion("draft")
    visible = card_order(request.machine)
    if info.split.kind is SplitKind.LAYERS:
        visible = stage_order(request.machine, verdict.used_cards)
    used = {card for each in (verdict, *verdict.companions) for card in each.used_cards}
    flags = [*request.loader.card_flags(settings, used), *launch.flags]
    recipe = Recipe(
        loader=info.name,
        context=settings.context,
        cache=settings.cache,
        batch=settings.batch,
        cache_tokens=settings.cache_tokens,
        chunk=settings.chunk,
        flash_attn=bool(settings.flash_attn),
        cards=[(card.uuid, card.name) for card in request.machine.cards],
        env={**visible, **launch.env},
        peer_fix=False,
        keywords=dict(launch.keywords),
        flags=[*flags, *(flag for each in verdict.companions for flag in _launch_of(each).flags_for_main)],
        vision=request.planner.deployment.companion("vision") is not None,
        draft=_of_one_member(draft) if draft else None,
        **_of_one_member(verdict),
    )
    if not info.uses_torch:  # our fix is a change to PyTorch
        return recipe
    if (wanted := value_of(request.options, "peer_fix")) is None:
        wanted = needs_fix(known_peers(request.measurements, request.machine, recipe.used_cards))
    return replace(recipe, peer_fix=wanted)


def _of_one_member(verdict: Verdict) -> dict[str, Any]:
    """The fields of a recipe in which a draft differs from the main model."""
    loader = verdict.member.loader
    headers, placements = loader.model.headers, [_card_of_each_block(outcome) for outcome in verdict.outcomes]
    device_map = {name: card for block, card in placements[0].items() for name in loader.blocks[block].modules}
    return {
        "folder": str(headers.path) if headers.path else None,
        "files": list(headers.files),
        "split": [float(number) for number in verdict.split.split(",")],
        "kernels": list(dict.fromkeys(outcome.kernel for outcome in verdict.outcomes)),
        "placements": [list(each.values()) for each in ([device_map] if device_map else placements)],
        "device_map": device_map or None,
        "sharing_cards": verdict.used_cards if verdict.settings.tensor_parallel else [],
        "options": dict(_launch_of(verdict).adapter_options),
    }


def _launch_of(verdict: Verdict) -> Launch:
    return verdict.member.loader.launch(verdict.settings, verdict.split)


def _card_of_each_block(outcome: Outcome) -> dict[int, int | None]:
    """Empty under tensor parallelism."""
    cards = ((device, shards) for device, shards in outcome.layout.items() if device != CPU and outcome.placement)
    return {block: device.ordinal for device, shards in cards for shard in shards for block in shard.blocks}
