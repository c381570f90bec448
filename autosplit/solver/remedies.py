"""What would fit instead. Each change of settings is planned before it is offered."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autosplit.common.shell import command_line
from autosplit.common.text import listed
from autosplit.common.units import format_size
from autosplit.loaders.contract.encoding import numbers_in
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.contract.settings import Settings
from autosplit.options import changed_flags, keywords_of
from autosplit.solver.largest_cache import best_plan
from autosplit.solver.longest import longest
from autosplit.solver.offload import first_that_fits
from autosplit.solver.planner import Planner
from autosplit.solver.search import last_true
from autosplit.solver.speed import fastest_first, tokens_per_second
from autosplit.solver.verdict import Verdict

_SHORTEST_USEFUL_CONTEXT = 256
_CONTEXT_STEP = 64  # in which a context is shortened for a given split
_BITRATE_STEP = 0.05
_LOWEST_BITRATE, _HIGHEST_BITRATE = 2.2, 8.0  # the range of usable quantizations


@dataclass(frozen=True)
class Remedy:
    """`flags` are options that make the same command fit. Advice has none."""

    description: str
    flags: tuple[str, ...] = ()
    tokens_per_second: float | None = field(default=None, compare=False)  # an estimate for the plan that they give
    _uses_ram: bool = field(default=False, repr=False, compare=False)  # for weights, which makes it less sure

    @property
    def options(self) -> dict[str, Any]:
        """The flags as keyword arguments."""
        return keywords_of(self.flags)

    def to_dict(self) -> dict[str, Any]:
        about = {"description": self.description, "flags": list(self.flags), "options": self.options}
        return about | {"tokens_per_second": self.tokens_per_second}


class CheckedSplit(NamedTuple):
    """The split that `check` was given. Each of its remedies then carries a split too."""

    text: str
    flag: str
    may_be_fixed: bool  # some hosts take only this kind of split, which cannot give every placement


def find_remedies(planner: Planner, settings: Settings, checked: CheckedSplit | None = None) -> list[Remedy]:
    """Remedies in order of what they cost the user: speed, other programs, precision, context, another download.

    One that generates clearly faster moves ahead of those with an estimate.
    """
    search = _RemedySearch(planner, settings, checked)
    remedies = list(search.in_another_environment())
    if planner.fits(settings):
        another_split = search.offer("Use a split that fits", settings)
        return [
            *search.with_less_scratch(),
            *search.in_another_order(),
            another_split,
            *remedies,
            *search.with_the_same_split(),
        ]
    remedies += search.without_full_cards()
    remedies += search.with_all_cards()
    remedies += search.with_a_known_kernel()
    remedies += search.with_smaller_chunks()
    remedies += search.with_a_layer_split()
    remedies += search.with_a_limit()
    remedies += search.without_reserve()
    remedies += search.without_other_programs()
    without_drafting = list(search.without_drafting())
    remedies += without_drafting
    remedies += search.with_less_cache()
    remedies += search.with_offloading()
    remedies += search.with_the_same_split()
    remedies += search.with_a_smaller_quantization()
    if remedies == without_drafting:  # nothing so far keeps what the user asked for
        remedies.append(Remedy("Add a card, or use a smaller model or quantization"))
    # Whole layers take their cache to system RAM, so their speed at the start says little of a long context.
    speeds = [None if "gpu_layers" in each.options else each.tokens_per_second for each in remedies]
    return [remedies[position] for position in fastest_first(speeds)]


def remedies_for_ram(
    planner: Planner, asked: Settings, within_ram: Settings, verdict: Verdict, checked: CheckedSplit | None
) -> list[Remedy]:
    """For an offload that we chose, and that system RAM has no room for. `within_ram` is the most that it holds."""
    search, remedies = _RemedySearch(planner, within_ram, None), list[Remedy]()
    if checked is None:  # for a given split, the least offload may be another
        remedies += [*search.with_smaller_chunks(), *search.without_reserve(), *search.without_other_programs()]
        remedies += search.with_less_cache()
    if not verdict.fits_on_cards:
        return remedies or [Remedy("Add a card and RAM, or use a smaller model or quantization")]
    remedies.append(Remedy(f"Free {format_size(verdict.ram_shortfall)} more of RAM, or use a smaller quantization"))
    if planner.loader.pages_from_disk:
        flags = tuple(changed_flags(asked, verdict.settings))
        remedies.append(Remedy("Run it all the same, reading weights from disk for every token", flags))
    return remedies


def shortened(planner: Planner, settings: Settings) -> Settings | None:
    """Finds the longest cache that fits. The context is shortened only where it is longer than that cache."""
    context = min(settings.context, planner.loader.model.max_context or settings.context)

    def with_cache_of(tokens: int) -> Settings:
        return replace(settings, context=min(tokens, context), cache_tokens=tokens if settings.cache_tokens else None)

    tokens = longest(planner, with_cache_of, settings.cache_tokens or min(context, planner.context_limit(settings)))
    return with_cache_of(tokens) if tokens >= _SHORTEST_USEFUL_CONTEXT else None


class _RemedySearch:
    def __init__(self, planner: Planner, settings: Settings, checked: CheckedSplit | None) -> None:
        self._planner, self._settings, self._checked = planner, settings, checked
        self._variants = planner.loader.variants(settings)

    def offer(self, description: str, settings: Settings, planner: Planner | None = None, *more_flags: str) -> Remedy:
        planner, flags = planner or self._planner, [*changed_flags(self._settings, settings), *more_flags]
        speed = tokens_per_second(planner, planner.plan(settings)) if planner.loader.info.speed else None
        offered = Remedy(description, tuple(flags), speed, bool(planner.loader.in_ram(settings)))
        if self._checked is None:
            return offered
        verdict, command = best_plan(planner, settings), command_line(["autosplit", "plan", *flags])
        if verdict.order != planner.orders(settings)[0]:
            if not planner.in_order(planner.orders(settings)[0]).fits(settings):
                return Remedy(f"{description}, with the cards in another order: see `{command}`")
            verdict = best_plan(planner.in_order(planner.orders(settings)[0]), settings)
        if planner.judge(settings, verdict.split).fits:
            return replace(offered, flags=(*flags, self._checked.flag, verdict.split))
        # The plan is a device map, and no max_memory gives its placement.
        return Remedy(f"{description.replace('a split', 'a placement')}: the device map from `{command}`")

    def in_another_order(self) -> Iterator[Remedy]:
        for order in self._planner.orders(self._settings)[1:]:
            if self._checked and self._planner.in_order(order).judge(self._settings, self._checked.text).fits:
                numbers = ",".join(map(str, order))
                yield Remedy(f"Keep this split, with the cards in the order {numbers} (CUDA_VISIBLE_DEVICES or --gpus)")
                return

    def in_another_environment(self) -> Iterator[Remedy]:
        for settings, advice in self._variants.environments:
            if (
                self._planner.judge(settings, self._checked.text).fits
                if self._checked
                else self._planner.fits(settings)
            ):
                yield Remedy(advice)

    def without_full_cards(self) -> Iterator[Remedy]:
        """Remedies for cards that the loader opens although they have no room for a CUDA context."""
        budgets, costs = self._planner.budgets, self._planner.costs(self._settings)[0]
        if budgets[0].shortfall_when_empty and len(budgets) > 1:
            yield Remedy("Hide GPU 0 from autosplit and the loader with CUDA_VISIBLE_DEVICES, and plan again")
        full = [
            index
            for index, budget in enumerate(budgets)
            if budget.available < 0 and costs.card(Device.of(index, budget.card), range(0)) is not None
        ]
        if full and all(budgets[index].card.is_local_cuda for index in full):
            yield Remedy(
                f"Hide GPU {listed(full)} with CUDA_VISIBLE_DEVICES, and plan again: the loader opens every card"
            )
        elif full:
            yield Remedy(f"Leave GPU {listed(full)} out, and plan again: the loader opens every card")

    def with_all_cards(self) -> Iterator[Remedy]:
        budgets = self._planner.budgets
        if any(budget.is_left_out for budget in budgets):
            planner = self._planner.changed([budget._replace(is_left_out=False) for budget in budgets])
            if planner.fits(self._settings):
                yield Remedy("Leave --only-gpu out, to use the other cards too")

    def with_a_known_kernel(self) -> Iterator[Remedy]:
        for settings, description in self._variants.kernels:
            if self._planner.fits(settings):
                yield self.offer(description, settings)

    def with_smaller_chunks(self) -> Iterator[Remedy]:
        if smaller := next(filter(self._planner.fits, self._variants.chunks), None):
            yield self.offer(f"Read prompts {smaller.chunk} tokens at a time, which is slower", smaller)

    def with_a_layer_split(self) -> Iterator[Remedy]:
        if not self._settings.tensor_parallel:
            return
        by_layers = replace(self._settings, tensor_parallel=False)
        planner = self._planner.with_overheads_of(by_layers, instead_of=self._settings)
        if planner.fits(by_layers):
            yield self.offer("Split the model by layers, which generates more slowly", by_layers, planner)
            return
        shorter = shortened(planner, by_layers)
        if shorter and not self._planner.fits(replace(shorter, tensor_parallel=True)):
            description = f"Split the model by layers, and shorten the context to {shorter.context:,} tokens"
            yield self.offer(description, shorter, planner)

    def with_a_limit(self) -> Iterator[Remedy]:
        for settings, description in self._variants.limits:
            planner = self._planner.with_overheads_of(settings, instead_of=self._settings)
            if planner.fits(settings):
                yield self.offer(description, settings, planner)
                return

    def without_reserve(self) -> Iterator[Remedy]:
        budgets, policy = self._planner.budgets, self._planner.policy
        if policy.reserve_last or any(budget.reserve for budget in budgets):
            planner = self._planner.changed(
                [each._replace(reserve=0) for each in budgets], policy._replace(reserve_last=0)
            )
            if planner.fits(self._settings):
                flags = ("--reserve", "0", "--reserve-last", "0")
                yield self.offer("Leave no memory in reserve", self._settings, planner, *flags)

    def without_other_programs(self) -> Iterator[Remedy]:
        budgets = self._planner.budgets
        by_program: dict[str, list[int]] = {}  # the bytes that it holds on each card
        for index, budget in enumerate(budgets):
            for process in budget.card.processes:
                sizes = by_program.setdefault(f"{process.name} (PID {process.pid})", [0] * len(budgets))
                sizes[index] += process.used_bytes or 0
        used = [
            max(budget.card.used_bytes, sum(sizes[index] for sizes in by_program.values()))
            for index, budget in enumerate(budgets)
        ]
        if not any(used) or not self._fits_after_freeing(used):
            return
        largest_first = sorted(by_program, key=lambda name: -sum(by_program[name]))
        for count in range(1, len(largest_first) + 1):
            freed = [sum(sizes) for sizes in zip(*(by_program[name] for name in largest_first[:count]), strict=True)]
            if self._fits_after_freeing(freed):
                yield Remedy(f"Close {listed(largest_first[:count])} to free {format_size(sum(freed))}")
                return
        where = listed(f"{format_size(size)} on GPU {index}" for index, size in enumerate(used) if size)
        names = f": {listed(largest_first, most=4)}" if largest_first else ""
        yield Remedy(f"Close the other programs that hold {where}{names}")

    def without_drafting(self) -> Iterator[Remedy]:
        planner, settings = self._planner, self._settings
        if not (planner.deployment.companion("draft") or settings.mtp):
            return
        drafting = ("draft", *planner.loader.own_components(settings))
        others = tuple(member for member in planner.deployment.companions if member.role not in drafting)
        alone = Planner(planner.deployment._replace(companions=others), planner.budgets, planner.policy)
        plain = replace(settings, mtp=False, draft_tokens=0)
        advice = "Leave --mtp out" if settings.mtp else "Leave the draft out"
        if alone.fits(plain):
            yield Remedy(advice)
        elif not shortened(planner, settings) and (shorter := shortened(alone, plain)):
            yield Remedy(f"{advice}, and shorten the context to {shorter.context:,} tokens")

    def with_less_scratch(self) -> Iterator[Remedy]:
        """For a split that the loader refuses because of what it sets aside for a chunk."""
        if self._checked is None or self._settings.tensor_parallel:
            return
        planner, split = self._planner, self._checked.text
        encoding = planner.costs(self._settings)[0].encoding
        if not encoding.outsized_scratch(numbers_in(split, len(planner.budgets))):
            return
        long_enough = (each for each in self._variants.chunks if each.context <= planner.context_limit(each))
        if smaller := next((each for each in long_enough if planner.judge(each, split).fits), None):
            flags = (*changed_flags(self._settings, smaller), self._checked.flag, split)
            yield Remedy(f"Keep this split, and read prompts {smaller.chunk} tokens at a time", flags)

    def with_less_cache(self) -> Iterator[Remedy]:
        """A cache of fewer bits, fewer sequences, or fewer tokens."""
        planner, settings, variants = self._planner, self._settings, self._variants
        fitting_caches = list(filter(planner.fits, variants.caches))
        for each in fitting_caches:
            yield self.offer(f"Use the {each.cache.upper()} cache, and keep {each.context:,} tokens", each)
        if batch := last_true(lambda size: planner.fits(replace(settings, batch=size)), 0, settings.batch - 1):
            yield self.offer(f"Run a batch of {batch}", replace(settings, batch=batch))

        # The context is shortened as it is, and again with the smallest cache if that alone was not enough.
        to_shorten = [settings] if fitting_caches else [settings, *variants.caches[-1:]]
        most_tokens = 0
        for each in to_shorten:
            if (shorter := shortened(planner, each)) and shorter.tokens_cached > most_tokens:
                most_tokens = shorter.tokens_cached
                yield self.offer(_describe_shortening(settings, shorter), shorter)
        if not most_tokens and variants.chunks:  # the last resort
            with_smallest_chunks = replace(to_shorten[-1], chunk=variants.chunks[-1].chunk)
            if shorter := shortened(planner, with_smallest_chunks):
                yield self.offer(_describe_shortening(settings, shorter), shorter)

    def with_offloading(self) -> Iterator[Remedy]:
        """A remedy for each way to use system RAM, with the least of it that fits."""
        beyond_ram = []
        for way in () if self._settings.tensor_parallel else self._variants.offloads:
            if not way or not self._planner.fits(way[-1]):
                continue
            settings = way[first_that_fits(way, self._planner.fits)]
            need, ram = self._planner.ram_bytes(settings), self._planner.loader.target.available_ram()
            what = f"Keep {self._planner.loader.in_ram(settings)} in system RAM"
            if ram is None or need <= ram:
                yield self.offer(f"{what}, which is slower and takes {format_size(need)} there", settings)
            else:
                beyond_ram.append(Remedy(f"{what}, once {format_size(need)} is available; {format_size(ram)} is"))
        yield from beyond_ram[:1]

    def with_the_same_split(self) -> Iterator[Remedy]:
        if self._checked is None or not self._checked.may_be_fixed:
            return
        split = self._checked.text

        def fits(steps: int) -> bool:
            return self._planner.judge(replace(self._settings, context=steps * _CONTEXT_STEP), split).fits

        tokens = _CONTEXT_STEP * last_true(fits, 0, self._settings.context // _CONTEXT_STEP)
        if tokens >= _SHORTEST_USEFUL_CONTEXT:
            flags = changed_flags(self._settings, replace(self._settings, context=tokens))
            yield Remedy(f"Keep this max_memory, and shorten the context to {tokens:,} tokens", tuple(flags))

    def with_a_smaller_quantization(self) -> Iterator[Remedy]:
        planner = self._planner
        bits, format_name = planner.loader.model.bits_per_weight, planner.loader.info.smaller_format
        if bits is None or not format_name or self._settings.tensor_parallel or planner.costs(self._settings)[0].in_ram:
            return

        def fits(steps: int) -> bool:
            policy = planner.policy._replace(fewer_bits=bits - steps * _BITRATE_STEP)
            return planner.changed(policy=policy).has_room(self._settings)

        lowest = round(_LOWEST_BITRATE / _BITRATE_STEP)
        # A whole step less, since a download that is called 4.0 bpw may measure 4.02.
        highest = math.floor(round(min(bits - _BITRATE_STEP, _HIGHEST_BITRATE) / _BITRATE_STEP, 1))
        if lowest <= highest and fits(lowest):
            best = last_true(fits, lowest, highest) * _BITRATE_STEP
            yield Remedy(f"Download {format_name} of at most about {best:.2f} bits per weight")

    def _fits_after_freeing(self, freed: Sequence[int]) -> bool:
        budgets = [
            budget._replace(card=replace(budget.card, free_bytes=budget.card.free_bytes + size))
            for budget, size in zip(self._planner.budgets, freed, strict=True)
        ]
        return self._planner.changed(budgets).fits(self._settings)


def _describe_shortening(before: Settings, after: Settings) -> str:
    changes = []
    if after.cache != before.cache:
        changes.append(f"the {after.cache.upper()} cache")
    if after.chunk != before.chunk:
        changes.append(f"chunks of {after.chunk}")
    if after.context < before.context:
        main = f"Shorten the context to {after.context:,} tokens"
    else:
        main = f"Keep {after.tokens_cached:,} tokens in the cache"
    return f"{main}, with {listed(changes)}" if changes else main
