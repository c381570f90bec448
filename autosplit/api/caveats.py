"""A plan's assumptions and warnings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autosplit.adapters.recipe import Recipe
from autosplit.api.origin import known_peers
from autosplit.api.request import Request
from autosplit.api.result import GpuPlan
from autosplit.api.solving import Solution
from autosplit.common.text import listed
from autosplit.common.units import format_size
from autosplit.hardware.catalogue import about_unknown_cards
from autosplit.hardware.machine import CUDA, Card, Machine
from autosplit.hardware.pinned import WAYS_OUT, PinnedLimit
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.contract.loader import Launch, Notes
from autosplit.loaders.software import ALLOCATOR_VARIABLES
from autosplit.options import value_of
from autosplit.profiler.model.spec import ModelSpec
from autosplit.solver.speed import USUAL_RAM_BANDWIDTH, Speed

_PEER_FAULTS = ("corrupt", "hung")
_PLATFORMS = {"linux": "Linux", "windows": "Windows", "wsl2": "WSL2"}


def assumptions(solution: Solution, notes: Notes, speed: Speed) -> Iterator[str]:
    request, settings = solution.request, solution.verdict.settings
    info = request.loader.info
    yield from _about_the_loader(request)
    yield from notes.assumptions
    if is_checked_at_default_context(solution):
        yield f"The context is {info.title}'s default, {settings.context:,} tokens. --context sets it."
    yield from _about_the_cards(request)
    for each in _companion_notes(solution):
        yield from each.assumptions
    if settings.batch > 1 and info.split.kind is SplitKind.SIZES:
        yield "The sequences of a batch need no padding mask, as with a paged generator."
    yield from _about_the_speed(request, speed.uses_ram)


def assumptions_of_any_plan(request: Request, *, speed_uses_ram: bool) -> Iterator[str]:
    """Those that hold whatever the settings."""
    yield from _about_the_loader(request)
    yield from _about_the_cards(request)
    yield from _about_the_speed(request, speed_uses_ram)


def assumptions_in_brief(request: Request, *, speed_uses_ram: bool, default_context: bool = False) -> Iterator[str]:
    """A few words for each of those that a user is likeliest to have to correct."""
    info, machine = request.loader.info, request.machine
    release = request.software.release(info.package)
    if release or not info.uses_torch:
        yield f"{info.title} {release or info.checked_releases[0]}"
    else:
        yield f"{info.title} {info.checked_releases[0]}, which is not installed here"
    if default_context:
        yield f"its default context of {request.default_context:,}"
    if request.options.get("overhead") is None:
        sizes = dict.fromkeys(format_size(budget.overhead) for budget in request.planner.budgets)
        taker = "CUDA" if all(card.is_local_cuda for card in machine.cards) else "the driver"
        yield f"{listed(sizes, last='or')} a card for {taker}"
    if _cards_taken_as_empty(machine):
        yield "empty cards"
    if unknown := [index for index, card in enumerate(machine.cards) if not card.capability and card.backend == CUDA]:
        yield f"an RTX 30 (Ampere) for GPU {listed(unknown)}"
    if any(_about_the_speed(request, speed_uses_ram)):
        yield f"RAM of {USUAL_RAM_BANDWIDTH} GB/s"


def _about_the_speed(request: Request, uses_ram: bool) -> Iterator[str]:
    if uses_ram and request.planner.policy.ram_bandwidth is None and not request.hosted:
        yield f"The estimate of the speed is for system RAM of {USUAL_RAM_BANDWIDTH} GB/s. --ram-bandwidth sets it."


def is_checked_at_default_context(solution: Solution) -> bool:
    request, context = solution.request, solution.verdict.settings.context
    return solution.checked and request.asked_context is None and context == request.default_context


def _cards_taken_as_empty(machine: Machine) -> list[Card]:
    described = [card for card in machine.cards if not card.is_reported and (card.server or not machine.live)]
    return [] if any(card.uuid or card.used_bytes for card in described) else described


def warnings(
    solution: Solution, launch: Launch, notes: Notes, gpus: Sequence[GpuPlan], recipe: Recipe
) -> Iterator[str]:
    request, loader, settings = solution.request, solution.request.loader, launch.settings
    yield from request.machine.warnings
    yield from request.measurements.warnings
    for index, budget in enumerate(request.planner.budgets):
        if budget.why_unusable:
            yield f"{loader.info.title} cannot use GPU {index} ({budget.card.name}): {budget.why_unusable}."
    yield from notes.warnings
    if ".".join(map(str, loader.version)) not in loader.info.checked_releases:
        yield (
            f"autosplit was checked against {loader.info.package} {listed(loader.info.checked_releases)}, "
            f"not {request.software.release(loader.info.package)}, which may place or allocate differently."
        )
    yield from _about_the_models(solution)
    yield from _about_pinning(request, launch.pinned_bytes)
    if not solution.verdict.fits:
        return
    if solution.has_longer_cache:
        yield (
            f"This split needs a cache of {settings.tokens_cached:,} tokens, which is more than the context. With a "
            f"smaller one, {loader.info.title} might put a layer too many on a card."
        )
    if in_ram := loader.in_ram(solution.verdict.settings):
        need, ram = request.planner.costs(solution.verdict.settings)[0].ram.total, loader.target.available_ram()
        warning = f"System RAM keeps {in_ram}, which is slower and takes {format_size(need)} there."
        if ram is not None and ram < need:
            warning += f" Only {format_size(ram)} is available, so it will read from disk for every token."
        yield warning
    if settings.context == settings.chunk**2 == request.planner.context_limit(settings):
        yield f"Chunks of {settings.chunk} limit the context to their square. A larger --chunk lifts that."
    yield from _about_the_placement(request, gpus, recipe)
    if loader.info.uses_torch:
        yield from _about_the_allocator(request, notes, gpus)


def _companion_notes(solution: Solution) -> list[Notes]:
    request, settings, hosted = solution.request, solution.verdict.settings, solution.request.hosted is not None
    members = reversed(request.planner.deployment.companions)
    return [request.loader.companion_notes(each.role, each.loader, settings, hosted=hosted) for each in members]


def _about_the_loader(request: Request) -> Iterator[str]:
    info, is_installed = request.loader.info, request.software.release(request.loader.info.package)
    if not request.options.get("loader"):
        why = "is installed and reads" if is_installed else "reads"
        yield f"The loader is {info.title}, which {why} this model. --loader sets it."
    if is_installed:
        yield f"{request.software.describe(info.package)}."
    elif info.uses_torch or info.fills_cards:
        where = "the --python given" if request.options.get("python") else "this Python (--python names another)"
        yield f"{info.title} is not in {where}, so its release {info.checked_releases[0]} is assumed."


def _about_the_cards(request: Request) -> Iterator[str]:
    machine, budgets = request.machine, request.planner.budgets
    if request.options.get("overhead") is None:
        sizes = listed(dict.fromkeys(format_size(budget.overhead) for budget in budgets), last="or")
        margins = [request.loader.extra_overhead(index, request.settings) for index in range(len(budgets))]
        is_measured = any(
            budget.overhead != machine.default_overhead(budget.card) + sum(own.values())
            for budget, own in zip(budgets, margins, strict=True)
        )
        source = "here, going by `autosplit verify`" if is_measured else f"on {_PLATFORMS[machine.platform]}"
        if not all(card.is_local_cuda for card in machine.cards):
            yield f"The driver and the kernels take {sizes} of each card's free memory. --overhead sets it."
            for name in dict.fromkeys(name for own in margins for name in own):
                yield f"That includes up to {format_size(max(own.get(name, 0) for own in margins))} for {name}."
        else:
            yield f"CUDA takes {sizes} per card {source}. --overhead sets it."
        if margins[0] and not is_measured and machine.cards[0].backend == CUDA:
            terms = listed(f"{format_size(max(own[name] for own in margins))} for {name}" for name in margins[0])
            yield f"That includes margins from published logs: up to {terms}. `autosplit verify` corrects them."
    yield from about_unknown_cards(machine)
    if described := _cards_taken_as_empty(machine):
        whose = "CUDA's" if all(card.backend == CUDA for card in described) else "llama.cpp's"
        order = f" and are listed in {whose} order" if machine.cards_differ else ""
        yield f"The described cards are empty{order}. --reserve leaves room for a desktop."
    if margin := budgets[0].margin:
        yield f"cudaMallocAsync was not measured, so each card keeps {format_size(margin)} more for it."


def _about_the_models(solution: Solution) -> Iterator[str]:
    request, verdict = solution.request, solution.verdict
    model, info, deployment = request.loader.model, request.loader.info, request.planner.deployment
    if len({member.loader.model.dimensions.vocabulary for member in deployment.with_own_split}) > 1:
        yield "The draft's vocabulary has another size than the main model's. It helps only if their tokens agree."
    for member in deployment.with_own_split:
        if member.loader.model is model and member is not deployment.main:  # a part of the main model
            continue
        name = "model" if member is deployment.main else member.role
        yield from about_a_long_context(member.loader.model, name, verdict.settings.context)
    # In a device map, the tower's weights are always placed.
    can_leave_out = "vision" in info.options and info.split.kind is SplitKind.SIZES
    if model.vision_modules and can_leave_out and not deployment.companion("vision") and not request.hosted:
        yield "The vision tower is left out. text-generation-webui's ExLlamav3 always loads it: add --vision for that."
    for each in _companion_notes(solution) if verdict.fits else ():
        yield from each.warnings
    if any(module.name.startswith(f"{model.layer_prefix}.") for module in model.others):
        yield f"The weights have more layers than the {len(model.layers)} in config.json, which are all that load."


def about_a_long_context(model: ModelSpec, name: str, context: int) -> Iterator[str]:
    stated, scaling = model.dimensions.max_context, model.declared.rope_scaling
    if not stated or context <= stated:
        return
    if scaling is None:
        yield f"The {name} was made for {stated:,} tokens. Beyond that it needs RoPE scaling to make sense."
    elif context > scaling.context:
        yield f"The {name}'s RoPE scaling reaches {scaling.context:,} tokens. Beyond that it needs a larger factor."
    elif not scaling.is_certain:
        yield (
            f"The {name} states {stated:,} tokens, and {scaling.kind} RoPE scaling by {scaling.factor:g}. "
            "See in its model card whether that figure is the scaled one already."
        )


def _about_pinning(request: Request, size: int) -> Iterator[str]:
    stated = value_of(request.options, "pinned_limit")
    if size and (stated is not None or request.machine.platform == "wsl2"):
        limit = PinnedLimit.of(request.machine, stated)
        if not limit.allows(size):
            yield f"{limit.excess(size)} Expect 'out of memory' with the cards half empty. {WAYS_OUT}."
        elif doubt := limit.doubt(size):
            yield doubt


def _about_the_placement(request: Request, gpus: Sequence[GpuPlan], recipe: Recipe) -> Iterator[str]:
    machine, info, strategy = request.machine, request.loader.info, request.planner.policy.strategy
    if strategy == "spread" and (idle := [gpu.index for gpu in gpus if not gpu.layers]):
        yield f"No split that fits gives every card a layer, so GPU {listed(idle)} has none."
    if (used := [gpu.index for gpu in gpus if gpu.layers]) != sorted(used):
        yield f"The split's numbers are for GPU {listed(used)}, in that order, which CUDA_VISIBLE_DEVICES has to give."
    peers = known_peers(request.measurements, machine, recipe.used_cards)
    faults = [f"{result} from GPU {a} to GPU {b}" for (a, b), result in peers.items() if result in _PEER_FAULTS]
    if faults and not request.hosted:
        own_fix = " ".join([*info.peer_fix.flags, *map("=".join, info.peer_fix.env.items())])
        our_fix = "autosplit.load or the program from --print python" if info.uses_torch else "a build without them"
        yield f"Direct copies were {listed(faults)} when tested. Expect gibberish unless you use {own_fix or our_fix}."
    if strategy == "speed" and machine.cards_differ and not all(card.bandwidth for card in machine.cards):
        yield "The speed of some cards is unknown, so they count as the slowest. Name them, as in --gpus 4090,3060."
    if any(machine.uses_wddm(card) for card in machine.cards):
        yield "When a card overflows, Windows' driver spills to system RAM: expect a slow model rather than an error."


def _about_the_allocator(request: Request, notes: Notes, gpus: Sequence[GpuPlan]) -> Iterator[str]:
    software = request.software
    if software.ignored_allocator_variable and request.loader.info.uses_torch:
        yield (
            f"{software.ignored_allocator_variable} was not counted, because torch reads it only from 2.10 and this "
            f"one is {software.release('torch') or 'unknown'}. Set {ALLOCATOR_VARIABLES[0]}, which every release reads."
        )
    variable = software.allocator_variable
    if not software.allocator:
        if any(gpu.layers and gpu.headroom_bytes + gpu.reserve_bytes < notes.chat_fragmentation for gpu in gpus):
            yield (
                f"A long chat, unlike one long prompt, can strand another {format_size(notes.chat_fragmentation)} per "
                "card in PyTorch's allocator. Prevent that with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True "
                "(Linux), or leave room with --reserve."
            )
    elif notes.needs_expandable_segments and not request.hosted:
        yield f"The plan holds only with the expandable segments that {variable} asks for."
    elif notes.assumes_default_allocator:
        yield f"{variable} is set, and the plan was made for PyTorch's default allocator settings."
