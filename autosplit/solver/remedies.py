"""What would fit instead. Each change of settings is planned before it is offered."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from autosplit.common.text import listed
from autosplit.common.units import format_size
from autosplit.loaders.base import Settings
from autosplit.loaders.software import ALLOCATOR_VARIABLES, EXPANDABLE
from autosplit.solver.planner import Planner
from autosplit.solver.search import last_true

SHORTEST_USEFUL_CONTEXT = 256
_SMALLER_CHUNKS = (1024, 512, 256)
_CONTEXT_STEP = 64
_BITRATE_STEP = 0.05
_LOWEST_BITRATE = 2.2  # about where usable quantizations end


@dataclass(frozen=True)
class Remedy:
    """`flags` are options that make the same command fit. Advice has none."""

    description: str
    flags: tuple[str, ...] = ()


def find_remedies(planner: Planner, settings: Settings, *, judged: str | None) -> list[Remedy]:
    """In order of what they cost the user: speed, other programs, precision, context, then another download.

    With a `judged` split they are for `check`, and carry a split of their own.
    """

    def offer(description: str, changed: Settings, changed_planner: Planner = planner, *more: str) -> Remedy:
        flags = [*_flags(settings, changed), *more]
        if judged is None:
            return Remedy(description, tuple(flags))
        split = changed_planner.plan(changed).split
        if changed_planner.judge(changed, split).fits:
            return Remedy(description, (*flags, planner.loader.split_flag, split))
        # No max_memory gives that placement.
        command = " ".join(["autosplit plan", *flags])
        return Remedy(f"{description.replace('a split', 'a placement')}: the device map from `{command}`")

    remedies = list(_expanding(planner, settings, judged))
    if planner.fits(settings):
        return [offer("Use a split that fits", settings), *remedies, *_same_split(planner, settings, judged)]
    if planner.first_card_short and len(planner.slots) > 1:
        remedies.append(Remedy("Hide GPU 0 from autosplit and the loader with CUDA_VISIBLE_DEVICES, and plan again"))
    if planner.loader.opens_every_card and (full := [i for i, slot in enumerate(planner.slots) if slot.budget < 0]):
        remedies.append(
            Remedy(f"Hide GPU {listed(full)} with CUDA_VISIBLE_DEVICES, and plan again: the loader opens every card")
        )
    if "flash" in planner.kernels and len(planner.kernels) > 1:  # it is not known, so a split has to hold either way
        others = tuple(kernel for kernel in planner.kernels if kernel != "flash")
        for kernels, has, flag in ((("flash",), "has", "--flash-attn"), (others, "lacks", "--no-flash-attn")):
            if (known := planner.with_kernels(kernels)).fits(settings):
                remedies.append(offer(f"If the loader {has} flash-attn, say so", settings, known, flag))
    chunks = [replace(settings, chunk=chunk) for chunk in _SMALLER_CHUNKS if chunk < settings.chunk]
    if smaller := next(filter(planner.fits, chunks), None):
        remedies.append(offer(f"Read prompts {smaller.chunk} tokens at a time, which is slower", smaller))
    if planner.reserve_last or any(slot.reserve for slot in planner.slots):
        free = replace(planner, reserve_last=0, slots=tuple(replace(slot, reserve=0) for slot in planner.slots))
        if free.fits(settings):
            remedies.append(
                offer("Leave no memory in reserve", settings, free, "--reserve", "0", "--reserve-last", "0")
            )
    remedies += _freeing(planner, settings)

    caches = [replace(settings, cache=cache) for cache in planner.loader.smaller_caches(settings)]
    fitting = [changed for changed in caches if planner.fits(changed)]
    remedies += [offer(f"Use the {c.cache.upper()} cache, and keep {c.context:,} tokens", c) for c in fitting]
    if settings.batch > 1:
        batch = last_true(lambda size: planner.fits(replace(settings, batch=size)), 0, settings.batch - 1)
        if batch:
            remedies.append(offer(f"Run a batch of {batch}", replace(settings, batch=batch)))

    # Shorten as it stands; then with the smallest cache, if that was no cure; with small chunks as a last resort.
    starts = [settings, *(caches[-1:] if not fitting else [])]
    longest = 0
    for start in [*starts, *(replace(starts[-1], chunk=changed.chunk) for changed in chunks[-1:])]:
        if start.chunk != settings.chunk and longest:
            break
        shorter = shortened(planner, start)
        if shorter and shorter.tokens_cached > longest:
            longest = shorter.tokens_cached
            remedies.append(offer(_describe_shortening(settings, shorter), shorter))
    remedies += _offloading(planner, settings, offer)
    remedies += _same_split(planner, settings, judged)
    return [*remedies, *_smaller_quantization(planner, settings)] or [
        Remedy("Add a card, or use a smaller model or quantization")
    ]


def _expanding(planner: Planner, settings: Settings, split: str | None) -> Iterator[Remedy]:
    if loader := planner.loader.with_expandable_segments():
        expanding = planner.with_loader(loader)
        if expanding.fits(settings) if split is None else expanding.judge(settings, split).fits:
            yield Remedy(f"Set {ALLOCATOR_VARIABLES[0]}={EXPANDABLE} for autosplit and the loader, which packs better")


def _offloading(planner: Planner, settings: Settings, offer: Callable[[str, Settings], Remedy]) -> Iterator[Remedy]:
    """Of each way, the least that fits."""
    beyond_ram = []
    for variants in planner.loader.offloads(settings):
        if not variants or not planner.fits(variants[-1]):
            continue
        changed = _first_fitting(planner, variants)
        need, room = planner.loader.host_bytes(changed), planner.host_room()
        what = f"Keep {planner.loader.on_host(changed)} on the host"
        if room is None or need <= room:
            yield offer(f"{what}, which is much slower and takes {format_size(need)} of RAM", changed)
        else:
            beyond_ram.append(Remedy(f"{what}, once {format_size(need)} of RAM is available; {format_size(room)} is"))
    yield from beyond_ram[:1]


def _first_fitting(planner: Planner, variants: Sequence[Settings]) -> Settings:
    return variants[-1 - last_true(lambda back: planner.fits(variants[-1 - back]), 0, len(variants) - 1)]


def _same_split(planner: Planner, settings: Settings, split: str | None) -> Iterator[Remedy]:
    """For a host that takes nothing but a max_memory."""
    if split is not None and planner.loader.takes_map:

        def fits(steps: int) -> bool:
            return planner.judge(replace(settings, context=steps * _CONTEXT_STEP), split).fits

        tokens = _CONTEXT_STEP * last_true(fits, 0, settings.context // _CONTEXT_STEP)
        if tokens >= SHORTEST_USEFUL_CONTEXT:
            yield Remedy(
                f"Keep this max_memory, and shorten the context to {tokens:,} tokens", ("--context", str(tokens))
            )


def _flags(before: Settings, after: Settings) -> Iterator[str]:
    for name in ("context", "cache_tokens", "cache", "batch", "chunk", "gpu_layers", "cpu_moe"):
        if getattr(before, name) != getattr(after, name):
            yield from (f"--{name.replace('_', '-')}", str(getattr(after, name)))


def shortened(planner: Planner, settings: Settings) -> Settings | None:
    """With the longest cache that fits. The context gives way only where it is longer than that."""
    longest = min(settings.context, planner.loader.checkpoint.dimensions.max_context or settings.context)

    def at(tokens: int) -> Settings:
        return replace(settings, context=min(tokens, longest), cache_tokens=settings.cache_tokens and tokens)

    tokens = planner.longest(at, settings.cache_tokens or min(longest, planner.context_limit(settings)))
    return at(tokens) if tokens >= SHORTEST_USEFUL_CONTEXT else None


def _describe_shortening(before: Settings, after: Settings) -> str:
    changes = [f"the {after.cache.upper()} cache"] * (after.cache != before.cache)
    changes += [f"chunks of {after.chunk}"] * (after.chunk != before.chunk)
    if after.context < before.context:
        main = f"Shorten the context to {after.context:,} tokens"
    else:
        main = f"Keep {after.tokens_cached:,} tokens in the cache"
    return f"{main}, with {listed(changes)}" if changes else main


def _freeing(planner: Planner, settings: Settings) -> Iterator[Remedy]:
    def fits_with(freed: list[int]) -> bool:
        cards = (replace(s.card, free_bytes=s.card.free_bytes + n) for s, n in zip(planner.slots, freed, strict=True))
        slots = tuple(replace(slot, card=card) for slot, card in zip(planner.slots, cards, strict=True))
        return replace(planner, slots=slots).fits(settings)

    held: dict[str, list[int]] = {}
    for index, slot in enumerate(planner.slots):
        for process in slot.card.processes:
            sizes = held.setdefault(f"{process.name} (PID {process.pid})", [0] * len(planner.slots))
            sizes[index] += process.used_bytes or 0
    names = sorted(held, key=lambda name: -sum(held[name]))
    used = [max(slot.card.used_bytes, sum(n[i] for n in held.values())) for i, slot in enumerate(planner.slots)]
    if not any(used) or not fits_with(used):
        return
    for count in range(1, len(names) + 1):
        freed = [sum(sizes) for sizes in zip(*(held[name] for name in names[:count]), strict=True)]
        if fits_with(freed):
            yield Remedy(f"Close {listed(names[:count])} to free {format_size(sum(freed))}")
            return
    where = listed(f"{format_size(size)} on GPU {index}" for index, size in enumerate(used) if size)
    yield Remedy(f"Close the other programs that hold {where}" + (f": {listed(names, most=4)}" if names else ""))


def _smaller_quantization(planner: Planner, settings: Settings) -> Iterator[Remedy]:
    bits = planner.loader.checkpoint.bits_per_weight
    if bits is None or not planner.loader.smaller_format or planner.loader.on_host(settings):
        return

    def fits(steps: int) -> bool:
        return replace(planner, fewer_bits=bits - steps * _BITRATE_STEP).has_room(settings)

    lowest, highest = round(_LOWEST_BITRATE / _BITRATE_STEP), math.ceil(min(bits, 8.01) / _BITRATE_STEP) - 1
    if lowest <= highest and fits(lowest):
        best = last_true(fits, lowest, highest) * _BITRATE_STEP
        yield Remedy(f"Download {planner.loader.smaller_format} of at most about {best:.2f} bits per weight")
