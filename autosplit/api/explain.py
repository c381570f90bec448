"""A verdict in words: the problem, the assumptions and the warnings."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from autosplit.adapters.recipe import Recipe
from autosplit.api.options import pinned_limit_from
from autosplit.api.origin import known_peers
from autosplit.api.result import GpuPlan
from autosplit.common.text import listed
from autosplit.common.units import format_size
from autosplit.hardware.machine import Machine
from autosplit.hardware.pinned import WAYS_OUT, PinnedLimit
from autosplit.loaders.base import Settings
from autosplit.loaders.rule import Landing, runs
from autosplit.loaders.sampling import ASYNC_ALLOCATOR_MARGIN
from autosplit.loaders.software import ALLOCATOR_VARIABLES
from autosplit.loaders.vision import Tower, tower_modules
from autosplit.solver.planner import Planner, Verdict

if TYPE_CHECKING:
    from autosplit.api.job import Job

_PEER_FAULTS = ("corrupt", "hung")
_PLATFORMS = {"linux": "Linux", "windows": "Windows", "wsl2": "WSL2"}


def problem(planner: Planner, verdict: Verdict, gpus: Sequence[GpuPlan], *, our_options: bool) -> str:
    outcome = verdict.shown
    settings, sentences = outcome.settings, []
    unsure = any(other.fits for other in verdict.outcomes) and not outcome.fits
    if outcome.numbers_short:
        sentences.append(planner.loader.refusal(format_size(outcome.numbers_short)))
    if short := sorted((gpu for gpu in gpus if gpu.headroom_bytes < 0), key=lambda gpu: gpu.headroom_bytes):
        verb = "may be" if unsure else "is"
        misses = [f"GPU {gpu.index} ({gpu.name}) {verb} short by {format_size(-gpu.headroom_bytes)}" for gpu in short]
        gpu = short[0]
        knobs = listed(
            ["--cache-tokens" if settings.cache_tokens else "--context", *["--batch"] * (settings.batch > 1), "--cache"]
        )
        prompt = f"--chunk {settings.chunk}" if settings.chunk else "the whole --context in one pass"
        size, item, set_by = max(
            (gpu.weights_bytes, f"weights ({gpu.layers} layers of {planner.loader.checkpoint.format_label})", ""),
            (gpu.cache_bytes, "cache", f"{settings.tokens_cached:,} tokens in {settings.cache.upper()}: {knobs}"),
            (gpu.working_bytes, "working memory", f"{prompt}, --batch {settings.batch}"),
            (gpu.overhead_bytes, "CUDA's own memory", "--overhead"),
            (gpu.reserve_bytes, "reserve", "--reserve and --reserve-last"),
            (planner.slots[gpu.index].card.used_bytes, "memory that other programs hold", ""),
        )
        item += f" ({set_by})" if set_by and our_options else ""
        sentences.append(
            f"{listed(misses, most=4)}. The largest item on GPU {gpu.index} is {format_size(size)} of {item}."
        )
    if planner.first_card_short:
        sentences.append(f"{planner.loader.title} opens a CUDA context on GPU 0 even if it puts nothing there.")
    if unsure:
        case = (
            "at one end of where its trial may stop"
            if planner.loader.places_by_trial
            else f"with {settings.attention} attention"
        )
        sentences.append(f"That is {case}, which could not be ruled out.")
    elif planner.loader.places_by_trial and (most := max(each.short for each in verdict.outcomes)) > outcome.short:
        sentences.append(f"Depending on where its trial stops, up to {format_size(most)} may be lacking.")
    if verdict.draft and not verdict.draft.fits and not sentences:
        sentences.append("The draft model does not fit.")
    return " ".join(sentences)


def idle_cards(numbers: Sequence[float], gpus: Sequence[GpuPlan], *, shares: bool) -> Iterator[str]:
    for number, gpu in zip(numbers, gpus, strict=False):
        if number and not gpu.layers:
            takes = f"gets no layers, only the {gpu.contents}" if gpu.contents else "gets no layers"
            earlier = not shares and any(other.layers for other in gpus[: gpu.index])
            why = "the loader fills the cards before it first" if earlier else "its number is too small for one"
            yield f"GPU {gpu.index} is listed but {takes}: {why}."


def about_max_memory(planner: Planner, verdict: Verdict, *, judged: bool) -> Iterator[str]:
    """What a loader that takes a map makes of the split, which is not always what it says."""
    loader, settings = planner.loader, verdict.shown.settings
    if not loader.takes_map:
        return
    from autosplit.loaders.hf.max_memory import DealingRule, MaxMemoryRule

    rule = loader.rule(settings)
    assert isinstance(rule, MaxMemoryRule)
    numbers = [float(number) for number in verdict.split.split(",")]
    numbers += [0.0] * (len(planner.slots) - len(numbers))
    (usual,), in_sequence = rule.replay(numbers), rule.in_sequence(numbers)

    def fate(landing: Landing) -> str:
        layers = (
            sum(block.has_cache for block in loader.blocks[start:stop]) for start, stop in runs(landing.placement)
        )
        fits = planner.outcome(settings, landing).fits
        return f"{' + '.join(map(str, layers))} layers, which {'fits' if fits else 'does not fit'}"

    if isinstance(rule, DealingRule):
        if judged or usual.placement != verdict.shown.placement:
            yield f"{loader.title} ignores max_memory. Without a device map it deals out in turn {fate(usual)}."
    elif judged and usual != in_sequence:
        yield f'max_memory gets rebalanced, as judged here. device_map="sequential" gives {fate(in_sequence)}.'
    elif not judged and verdict.fits and usual.placement != verdict.shown.placement:
        yield f'Use the device map, or device_map="sequential". Alone, this max_memory is rebalanced to {fate(usual)}.'


def card_order(machine: Machine) -> dict[str, str]:
    """Among unequal cards only their UUIDs fix the order, under any CUDA_DEVICE_ORDER."""
    uuids = [card.uuid for card in machine.cards if card.uuid]
    return (
        {"CUDA_VISIBLE_DEVICES": ",".join(uuids)} if machine.cards_differ and len(uuids) == len(machine.cards) else {}
    )


def assumptions(job: Job, settings: Settings, judged: bool) -> Iterator[str]:
    loader, machine = job.planner.loader, job.machine
    if job.loader_choice:
        yield job.loader_choice
    if job.software.release(loader.package):
        yield f"{job.software.describe(loader.package)}."
    elif loader.uses_torch:
        where = "the --python given" if job.options.get("python") else "this Python (--python names another)"
        yield f"{loader.title} is not in {where}, so its release {loader.checked_releases[0]} is assumed."
    yield from job.kernels.assumptions
    if job.options.get("context") is None and settings.context == job.default_context and judged:
        yield f"The context is {loader.title}'s default, {settings.context:,} tokens. --context sets it."
    if job.options.get("overhead") is None:
        sizes = listed(dict.fromkeys(format_size(slot.overhead) for slot in job.planner.slots), last="or")
        measured = any(slot.overhead != machine.default_overhead(slot.card) for slot in job.planner.slots)
        source = "here, going by `autosplit verify`" if measured else f"on {_PLATFORMS[machine.platform]}"
        yield f"CUDA takes {sizes} per card {source}. --overhead sets it."
    if not machine.live and not any(card.uuid or card.used_bytes for card in machine.cards):
        order = " and are listed in CUDA's order" * machine.cards_differ
        yield f"The described cards are empty{order}. --reserve leaves room for a desktop."
    if job.software.allocates_asynchronously and loader.uses_torch:
        yield f"cudaMallocAsync was not measured, so each card keeps {format_size(ASYNC_ALLOCATOR_MARGIN)} more for it."
    if settings.vision:
        yield Tower.of(loader.checkpoint).assumption
    if len(job.loaders) > 1 and not job.hosted:
        yield "The draft model loads first, with the main model's context and cache type."
    if settings.batch > 1 and loader.uses_torch and not loader.takes_map:
        yield "The sequences of a batch need no padding mask, as with a paged generator."


def _about_pinning(job: Job, size: int) -> Iterator[str]:
    stated = pinned_limit_from(job.options)
    if size and (stated is not None or job.machine.platform == "wsl2"):
        limit = PinnedLimit.of(job.machine, stated)
        if not limit.allows(size):
            yield f"{limit.excess(size)} Expect 'out of memory' with the cards half empty. {WAYS_OUT}."
        elif doubt := limit.doubt(size):
            yield doubt


def warnings(job: Job, verdict: Verdict, gpus: Sequence[GpuPlan], recipe: Recipe) -> Iterator[str]:
    loader = job.planner.loader
    settings = loader.as_run(verdict.shown.settings)
    yield from job.machine.warnings
    yield from job.measurements.warnings
    yield from job.kernels.warnings
    # A host is handed its settings, and needs no word on how to make them.
    yield from loader.notes(Settings(settings.context, state_slots=1) if job.hosted else settings)
    if ".".join(map(str, loader.version)) not in loader.checked_releases:
        yield (
            f"autosplit was checked against {loader.package} {listed(loader.checked_releases)}, "
            f"not {job.software.release(loader.package)}, which may place or allocate differently."
        )
    if len({each.checkpoint.dimensions.vocabulary for each in job.loaders}) > 1:
        yield "The draft's vocabulary has another size than the main model's. It helps only if their tokens agree."
    for name, each in zip(("model", "draft"), job.loaders, strict=False):
        if (limit := each.checkpoint.dimensions.max_context) and settings.context > limit:
            yield f"The {name} was made for {limit:,} tokens. Beyond that it needs RoPE scaling to make sense."
    checkpoint = loader.checkpoint
    if loader.takes_vision and not (loader.takes_map or settings.vision or job.hosted) and tower_modules(checkpoint):
        yield "The vision tower is left out. text-generation-webui's ExLlamav3 always loads it: add --vision for that."
    if verdict.draft and verdict.fits and not job.hosted:
        yield (
            "The draft needs its own split and loads first, as in TabbyAPI, autosplit.load and --print python. "
            "The loader's scripts have no flag for that, and the web UI needs `autosplit run`."
        )
    if any(module.name.startswith(f"{checkpoint.layer_prefix}.") for module in checkpoint.others):
        yield f"The weights have more layers than the {len(checkpoint.layers)} in config.json, which are all that load."
    yield from _about_pinning(job, loader.pinned_bytes(settings))
    if not verdict.fits:
        return
    if away := loader.on_host(settings):
        need, room = loader.host_bytes(settings), job.planner.host_room()
        short = (
            f" Only {format_size(room)} is available, so it will read from disk for every token."
            if room is not None and room < need
            else ""
        )
        yield f"The host keeps {away}, which is much slower and takes {format_size(need)} of RAM.{short}"
    if settings.context == settings.chunk**2 == job.planner.context_limit(settings):
        yield f"Chunks of {settings.chunk} limit the context to their square. A larger --chunk lifts that."
    if job.planner.strategy == "spread" and (idle := [gpu.index for gpu in gpus if not gpu.layers]):
        yield f"No split that fits gives every card a layer, so GPU {listed(idle)} has none."
    peers = known_peers(job.measurements, job.machine, recipe.used_cards)
    faults = [f"{result} from GPU {a} to GPU {b}" for (a, b), result in peers.items() if result in _PEER_FAULTS]
    if faults and not job.hosted:
        fix = " ".join([*loader.peer_fix_flags, *map("=".join, loader.peer_fix_env.items())])
        fix = fix or (
            "autosplit.load or the program from --print python" if loader.uses_torch else "a build without them"
        )
        yield f"Direct copies were {listed(faults)} when tested. Expect gibberish unless you use {fix}."
    if job.planner.strategy == "speed" and job.machine.cards_differ and not all(c.bandwidth for c in job.machine.cards):
        yield "The speed of some cards is unknown, so they count as the slowest. Name them, as in --gpus 4090,3060."
    if job.machine.platform != "linux":
        yield "When a card overflows, Windows' driver spills to system RAM: expect a slow model rather than an error."
    allocator = next((name for name in ALLOCATOR_VARIABLES if os.environ.get(name) and loader.uses_torch), None)
    risk = loader.fragmentation_risk(settings)
    if allocator and loader.expandable and not job.hosted:
        yield f"The plan holds only with the expandable segments that {allocator} asks for."
    elif allocator and not (loader.places_by_trial or loader.expandable):
        yield f"{allocator} is set, and the plan was made for PyTorch's default allocator settings."
    elif not allocator and any(gpu.layers and gpu.headroom_bytes + gpu.reserve_bytes < risk for gpu in gpus):
        yield (
            f"A long chat, unlike one long prompt, can strand another {format_size(risk)} per card in PyTorch's "
            "allocator. Prevent that with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (Linux), "
            "or leave room with --reserve."
        )
