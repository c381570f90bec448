"""One request, read once: the model, the machine, the loader and the settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from autosplit.adapters.recipe import Recipe
from autosplit.api import explain
from autosplit.api.options import (
    Options,
    PathLike,
    check_names,
    count_of,
    peer_fix_from,
    reserve_last_from,
    settings_from,
    slots_from,
    strategy_from,
)
from autosplit.api.origin import Origin, known_peers, needs_fix
from autosplit.api.result import Plan
from autosplit.api.saving import Saved
from autosplit.errors import AutosplitError
from autosplit.hardware import find_machine
from autosplit.hardware.machine import Card, Machine
from autosplit.hardware.measurements import Measurements
from autosplit.loaders import choose_loader, loader_named
from autosplit.loaders.base import Kernels, Settings
from autosplit.loaders.rule import runs
from autosplit.profiler import read_checkpoint
from autosplit.software import Software, find_software
from autosplit.solver.planner import Planner, Verdict
from autosplit.solver.remedies import find_remedies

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

    @staticmethod
    def prepare(model: PathLike | None, options: Options, *, machine: Machine | None = None, here: bool = False) -> Job:
        """With `here`, the loader runs in this interpreter, whichever one a profile names."""
        check_names(options)
        options = cast(Options, {name: value for name, value in options.items() if value is not None})
        if (profile := options.get("profile")) is None:
            return Job._read(model, options, machine, None, here)
        saved = Saved.open(profile)
        try:
            return Job._read(model, options, machine, saved, here)
        except AutosplitError as error:
            hint = f"The profile in use is {saved.path}. A model or an option given beside it overrides it."
            raise AutosplitError(f"{error}\n{hint}") from None

    @staticmethod
    def _read(
        model: PathLike | None, options: Options, machine: Machine | None, saved: Saved | None, here: bool
    ) -> Job:
        progress = options.pop("progress", None)
        if saved:
            machine = machine or saved.machine(options)
            options = saved.options(machine) | options
            if model is None:
                model, revision = saved.model()
                options["revision"] = options.get("revision") or revision
        if model is None:
            raise AutosplitError("Give a model (a folder, a weights file, a hub id or a snapshot), or a --profile.")
        if here:
            options.pop("python", None)
        for check_early in (strategy_from, peer_fix_from, lambda given: count_of(given, "context")):
            check_early(options)
        software = find_software(options.get("python"), options.get("assume"))
        checkpoint = read_checkpoint(model, options.get("revision"), progress)
        loader, loader_choice = choose_loader(checkpoint, options.get("loader"), software)
        machine = machine or find_machine(options.get("gpus"), options.get("platform"))
        measurements = Measurements(machine)
        kernels = loader.kernels(options.get("flash_attn"), software, machine.cards)
        overheads = [measurements.overhead_to_plan(card, software.release("torch")) for card in machine.cards]
        slots = slots_from(options, machine, overheads)
        planner = Planner(loader, slots, kernels.choices, strategy_from(options), reserve_last_from(options))
        settings = replace(settings_from(options, loader, loader.default_context), attention=kernels.choices[0])
        return Job(options, machine, software, kernels, planner, settings, loader_choice, measurements, saved)

    def with_cards(self, cards: Sequence[Card]) -> Job:
        """The same cards, with other amounts free."""
        slots = tuple(replace(slot, card=card) for slot, card in zip(self.planner.slots, cards, strict=True))
        machine = replace(self.machine, cards=tuple(cards))
        return replace(self, machine=machine, planner=replace(self.planner, slots=slots))

    def with_folder(self, folder: Path) -> Job:
        """The same model, now that it has been downloaded."""
        loader = self.planner.loader
        checkpoint = replace(loader.checkpoint, headers=replace(loader.checkpoint.headers, path=folder))
        return replace(self, planner=replace(self.planner, loader=type(loader)(checkpoint)))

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
        if self.planner.fits(replace(self.settings, context=own)):
            return own
        return max(self.usable_up_to(own), min(own, LEAST_CHOSEN_CONTEXT))

    def settings_at(self, context: int) -> Settings:
        settings = replace(self.settings, context=context)
        if settings.cache_tokens and context > settings.cache_tokens:
            raise AutosplitError(f"A context of {context:,} needs at least as many --cache-tokens. Raise that.")
        if context > (limit := self.planner.context_limit(settings)):
            raise AutosplitError(
                f"{self.planner.loader.title} cannot run more than {limit:,} tokens of this model with chunks of "
                f"{settings.chunk}, whatever the memory. Lower --context, or raise --chunk."
            )
        return settings

    def result(self, verdict: Verdict, *, judged: bool) -> Plan:
        loader, outcome = self.planner.loader, verdict.shown
        settings, checkpoint = replace(outcome.settings, attention=self.settings.attention), loader.checkpoint
        gpus = explain.gpu_plans(self.planner, outcome)
        proven = settings.context * verdict.fits  # it may lie between two of the round contexts that were tried
        split = verdict.split if verdict.fits or judged else None
        recipe = self._recipe(verdict, settings)
        fix_flags = loader.peer_fix_flags if recipe.peer_fix else ()
        return Plan(
            fits=verdict.fits,
            problem=None if verdict.fits else explain.problem(self.planner, verdict, gpus),
            model=checkpoint.name,
            format=checkpoint.format_label,
            loader=loader.name,
            context=settings.context,
            cache=settings.cache,
            batch=settings.batch,
            cache_tokens=settings.tokens_cached,
            chunk=settings.chunk,
            strategy=self.planner.strategy,
            split=split,
            flags=[*loader.flags(settings, split), *self.kernels.flags, *fix_flags] if split else [],
            env=recipe.env,
            peer_fix=recipe.peer_fix,
            max_context=max(self.usable_up_to(self.model_limit), min(proven, self.model_limit or proven)),
            model_max_context=self.model_limit,
            memory_max_context=max(self.memory_limit, proven),
            cache_bytes_per_token=loader.cache_bytes_per_token(settings.cache),
            host_bytes=2 * checkpoint.embedding.inputs * checkpoint.embedding.outputs,
            gpus=gpus,
            remedies=[] if verdict.fits else find_remedies(self.planner, settings, with_split=judged),
            assumptions=list(explain.assumptions(self, settings, judged)),
            warnings=list(explain.warnings(self, verdict, gpus, recipe)),
            _origin=Origin(self.options, checkpoint, self.machine, self.software, recipe),
        )

    def _recipe(self, verdict: Verdict, settings: Settings) -> Recipe:
        headers = self.planner.loader.checkpoint.headers
        placements = [
            [card for card, (start, stop) in enumerate(runs(outcome.placement)) for _ in range(start, stop)]
            for outcome in verdict.outcomes
        ]
        used, wanted = sorted({card for each in placements for card in each}), peer_fix_from(self.options)
        return Recipe(
            loader=self.planner.loader.name,
            folder=str(headers.path) if headers.path else None,
            files=list(headers.files),
            split=[float(number) for number in verdict.split.split(",")],
            context=settings.context,
            cache=settings.cache,
            batch=settings.batch,
            cache_tokens=settings.cache_tokens,
            chunk=settings.chunk,
            kernels=list(self.kernels.choices),
            flash_attn=bool(self.options.get("flash_attn")),
            placements=placements,
            cards=[(card.uuid, card.name) for card in self.machine.cards],
            env=explain.environment(self.machine),
            peer_fix=needs_fix(known_peers(self.measurements, self.machine, used)) if wanted is None else wanted,
        )
