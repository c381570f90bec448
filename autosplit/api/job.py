"""One request, read once: the model, the machine, the loader and the settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import cast

from autosplit.api.assembly import assemble
from autosplit.api.hosted import Hosted
from autosplit.api.options import (
    Options,
    PathLike,
    check_keywords,
    count_of,
    peer_fix_from,
    refuse_tensor_parallel,
    reserve_last_from,
    settings_from,
    slots_from,
    strategy_from,
)
from autosplit.api.result import Plan
from autosplit.api.saving import Saved
from autosplit.common.errors import AutosplitError, OptionError, without_options
from autosplit.common.progress import Progress
from autosplit.hardware import find_machine
from autosplit.hardware.host import available_ram
from autosplit.hardware.machine import Card, Holding, Machine
from autosplit.hardware.measurements import Measurements
from autosplit.loaders import choose_loader, loader_named
from autosplit.loaders.base import Kernels, Loader, Settings, Target
from autosplit.loaders.rule import Placement
from autosplit.loaders.sampling import ASYNC_ALLOCATOR_MARGIN, sampling_bytes
from autosplit.loaders.software import Software, find_software
from autosplit.loaders.vision import Tower, tower_modules
from autosplit.profiler import read_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.solver.draft import DraftPlanner
from autosplit.solver.planner import Planner, Verdict

LEAST_CHOSEN_CONTEXT = 2048  # a shorter one is offered as a remedy, never picked for the user


@dataclass(frozen=True)
class Job:
    options: Options
    machine: Machine
    software: Software
    kernels: Kernels
    planner: Planner
    settings: Settings  # all but the context
    loader_choice: str | None
    measurements: Measurements
    saved: Saved | None
    hosted: Hosted | None = None

    @staticmethod
    def prepare(
        model: PathLike | ModelSpec | None,
        options: Options,
        *,
        machine: Machine | None = None,
        here: bool = False,
        hosted: Hosted | None = None,
    ) -> Job:
        """With `here`, the loader runs in this interpreter, whichever one a profile names."""
        check_keywords(options)
        options = cast(Options, {name: value for name, value in options.items() if value is not None})
        if (profile := options.get("profile")) is None:
            return Job._read(model, options, machine, None, here, hosted)
        saved = Saved.open(profile)
        try:
            return Job._read(model, options, machine, saved, here, hosted)
        except AutosplitError as error:
            hint = f"The profile in use is {saved.path}. A model or an option given beside it overrides it."
            if isinstance(error, OptionError):
                raise OptionError(error.cause, f"{error.advice}\n{hint}") from None
            raise AutosplitError(f"{error}\n{hint}") from None

    @staticmethod
    def _read(
        model: PathLike | ModelSpec | None,
        options: Options,
        machine: Machine | None,
        saved: Saved | None,
        here: bool,
        hosted: Hosted | None,
    ) -> Job:
        progress = options.pop("progress", None)
        if saved:
            machine = machine or saved.machine(options)
            options = saved.options(machine, hosted=bool(hosted and hosted.has_settings)) | options
            if model is None:
                model, revision = saved.model()
                options["revision"] = options.get("revision") or revision
        if model is None:
            raise AutosplitError("Give a model (a folder, a weights file, a hub id or a snapshot), or a --profile.")
        if here:
            options.pop("python", None)
        for check_early in (
            refuse_tensor_parallel,
            strategy_from,
            peer_fix_from,
            lambda given: count_of(given, "context"),
        ):
            check_early(options)
        software = hosted.software if hosted else find_software(options.get("python"), options.get("assume"))
        checkpoint = model if isinstance(model, ModelSpec) else read_model(model, options.get("revision"), progress)
        if hosted and not tower_modules(checkpoint):  # the hosts go on without one
            options.pop("vision", None)
        if options.get("vision"):
            Tower.of(checkpoint)
        machine = machine or find_machine(options.get("gpus"), options.get("platform"))
        target = Target(software, machine.platform, machine.cards)
        needs = [name for name in ("draft", "vision") if options.get(name)]
        loader, loader_choice = choose_loader(checkpoint, options.get("loader"), target, *needs)
        measurements = Measurements(machine)
        kernels = loader.kernels(options.get("flash_attn"))
        overheads = [measurements.overhead_to_plan(card, software.release("torch")) for card in machine.cards]
        settings = replace(settings_from(options, loader, loader.default_context), attention=kernels.choices[0])
        settings = hosted.applied_to(settings) if hosted else settings
        loader.check_settings(settings)
        slots = slots_from(options, machine, overheads)
        if software.allocates_asynchronously and loader.uses_torch:
            slots = tuple(replace(slot, beside=ASYNC_ALLOCATOR_MARGIN) for slot in slots)
        if hosted and hosted.samples_on_first_card:
            sampling = sampling_bytes(
                checkpoint.dimensions.vocabulary, count_of(options, "context") or settings.context
            )
            slots = (replace(slots[0], beside=slots[0].beside + sampling, opened=True), *slots[1:])
        strategy = strategy_from(options, cards_differ=machine.cards_differ)
        planner = Planner(
            loader,
            slots,
            kernels.choices,
            strategy,
            reserve_last_from(options),
            host_room=partial(available_ram, machine),
        )
        if draft := options.get("draft"):
            planner = _with_draft(planner, draft, options, progress)
            planner = replace(planner, differences=hosted.draft_settings if hosted else {})
        return Job(options, machine, software, kernels, planner, settings, loader_choice, measurements, saved, hosted)

    def with_cards(self, cards: Sequence[Card]) -> Job:
        """The same cards, with other amounts free."""
        slots = tuple(replace(slot, card=card) for slot, card in zip(self.planner.slots, cards, strict=True))
        machine = replace(self.machine, cards=tuple(cards))
        return replace(self, machine=machine, planner=replace(self.planner, slots=slots))

    def with_contexts_paid(self, now: Machine, pid: int, held: Mapping[int, Holding]) -> Job:
        """The free memory lacks the CUDA contexts of the process that will load, and the overhead counts them too."""
        if not now.live:
            return self
        cards = enumerate(zip(now.cards, self.planner.slots, strict=True))
        return self.with_cards(
            [card.without_context(pid, held[i], slot.overhead) if i in held else card for i, (card, slot) in cards]
        )

    @property
    def loaders(self) -> list[Loader]:
        """The main model's, then the draft's."""
        return [self.planner.loader, *([self.planner.draft.loader] if isinstance(self.planner, DraftPlanner) else [])]

    def differing_options(self, others: Options) -> list[str]:
        """The options whose values here mean something else than in `others`."""

        def meaning(options: Options) -> dict[str, object]:
            loader = loader_named(options.get("loader") or self.planner.loader.name)
            slots = slots_from(options, self.machine, [-1] * len(self.machine.cards))
            return {
                **asdict(settings_from(options, loader, count_of(options, "context") or 0)),
                "reserve": [slot.reserve for slot in slots],
                "overhead": [slot.overhead for slot in slots],
                "reserve_last": reserve_last_from(options),
                "strategy": strategy_from(options),
                "flash_attn": options.get("flash_attn"),
            }

        ours, theirs = meaning(self.options), meaning(others)
        return [f"--{name.replace('_', '-')}" for name in ours if ours[name] != theirs[name]]

    @property
    def model_limit(self) -> int | None:
        return self.planner.loader.checkpoint.dimensions.max_context

    @property
    def default_context(self) -> int:
        return min(self.settings.context, self.settings.cache_tokens or self.settings.context)

    @property
    def asked_settings(self) -> Settings:
        return self.settings_at(count_of(self.options, "context") or self.default_context)

    @cached_property
    def memory_limit(self) -> int:
        return self.planner.longest_context(self.settings)

    def usable_up_to(self, limit: int | None) -> int:
        """Packing can make a context miss by a hair although a longer one fits, so the limit is tried too."""
        if limit is None or self.memory_limit <= limit:
            return self.memory_limit
        fits = self.planner.fits(replace(self.settings, context=limit))
        return limit if fits else self.planner.longest_context(self.settings, limit)

    def best_context(self) -> int:
        own = min(self.model_limit or self.default_context, self.planner.context_limit(self.settings))
        longest = self.usable_up_to(own)  # first, as in `plan`
        if self.planner.fits(replace(self.settings, context=own)):
            return own
        return max(longest, min(own, LEAST_CHOSEN_CONTEXT))

    def settings_at(self, context: int) -> Settings:
        settings = replace(self.settings, context=context)
        if settings.cache_tokens and context > settings.cache_tokens:
            raise AutosplitError(f"A context of {context:,} needs at least as many --cache-tokens. Raise that.")
        if context > (limit := self.planner.context_limit(settings)):
            chunks, fix = (f" with chunks of {settings.chunk}", ", or raise --chunk") if settings.chunk else ("", "")
            raise OptionError(
                f"{self.planner.loader.title} cannot run more than {limit:,} tokens of this model{chunks}, "
                "whatever the memory.",
                f"Lower --context{fix}.",
            )
        return settings

    def plan(self, settings: Settings) -> Verdict:
        """A miss gets a second chance with the longest context's split, and with a closer look at its own."""
        longest = self.memory_limit  # first, so that what it finds does not depend on the context asked for
        verdict = self.planner.plan(settings)
        if not verdict.fits and settings.context < longest:  # packing can hide a placement from the search
            known = self.planner.plan(replace(settings, context=longest))
            if (again := self.judge(settings, known.split, known.shown.placement)).fits:
                return again
        if verdict.fits or not self.planner.loader.can_cost_closely(settings):
            return verdict
        closer = self.judge(settings, verdict.split)
        return closer if closer.fits else verdict

    def judge(
        self, settings: Settings, split: str, placement: Placement | None = None, draft_split: str | None = None
    ) -> Verdict:
        """An earlier plan brings its draft's split, and its placement: a device map's split only came close."""
        planner = self.planner
        if draft_split and isinstance(planner, DraftPlanner):
            verdict = planner.judge_both(settings, split, draft_split)
        elif placement and planner.loader.takes_map:
            verdict = planner.placed(settings, placement)
        else:
            verdict = planner.judge(settings, split)
        if verdict.fits or settings.closely or not planner.loader.can_cost_closely(settings):
            return verdict
        return self.judge(replace(settings, closely=True), split, placement, draft_split)

    def result(self, verdict: Verdict, *, judged: bool, saved_map: bool = False) -> Plan:
        return assemble(self, verdict, judged=judged, saved_map=saved_map)


def _with_draft(planner: Planner, draft: PathLike, options: Options, progress: Progress | None) -> DraftPlanner:
    main = planner.loader
    try:
        loader, _ = choose_loader(read_model(draft, None, progress), main.name, main.target)
    except AutosplitError as error:
        raise AutosplitError(f"--draft: {without_options(error)}") from None
    drafter = Planner(loader, planner.slots, loader.kernels(options.get("flash_attn")).choices)
    return DraftPlanner(main, planner.slots, planner.kernels, planner.strategy, planner.reserve_last, draft=drafter)
