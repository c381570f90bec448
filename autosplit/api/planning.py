"""`plan` and `check`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from autosplit.api import explain
from autosplit.api.options import (
    Options,
    PathLike,
    check_names,
    count_of,
    settings_from,
    size_from,
    slots_from,
    strategy_from,
)
from autosplit.api.result import DoesNotFit, Plan
from autosplit.errors import AutosplitError
from autosplit.hardware import find_machine
from autosplit.hardware.machine import Machine
from autosplit.loaders import choose_loader
from autosplit.loaders.base import Kernels, Settings
from autosplit.loaders.split_text import parse_split
from autosplit.profiler import read_checkpoint
from autosplit.software import Software, find_software
from autosplit.solver.planner import Planner, Verdict
from autosplit.solver.remedies import find_remedies

if TYPE_CHECKING:
    from typing_extensions import Unpack

LEAST_CHOSEN_CONTEXT = 2048  # a shorter one is offered as a remedy, never picked for the user


def plan(model: PathLike, **options: Unpack[Options]) -> Plan:
    """Find the split that loads `model` and runs it at full context. Raises DoesNotFit, with remedies."""
    result = find_plan(model, options)
    if not result.fits:
        raise DoesNotFit(result)
    return result


def check(model: PathLike, gpu_split: str | float | Sequence[float | str], **options: Unpack[Options]) -> Plan:
    """Judge a split. One that doesn't fit is an answer, not an error: see `fits`, `problem` and `remedies`."""
    job = Job.prepare(model, options)
    split = parse_split(gpu_split, len(job.machine.cards))
    settings = job.settings_at(count_of(options, "context") or job.default_context)
    verdict = job.planner.judge(settings, split.text)
    result = job.result(verdict, judged=True)
    warnings = [*split.warnings, *explain.idle_cards(split.numbers, result.gpus), *result.warnings]
    return replace(result, warnings=warnings)


def find_plan(model: PathLike, options: Options, *, choose_context: bool = True) -> Plan:
    """Like `plan`, but a miss is returned. Without `choose_context`, the loader's default context is assumed."""
    job = Job.prepare(model, options)
    context = count_of(options, "context") or (job.best_context() if choose_context else job.default_context)
    return job.result(job.planner.plan(job.settings_at(context)), judged=False)


@dataclass(frozen=True)
class Job:
    """A model, a machine and a loader, read once."""

    options: Options
    machine: Machine
    software: Software
    kernels: Kernels
    planner: Planner
    settings: Settings  # all but the context
    loader_choice: str | None

    @staticmethod
    def prepare(model: PathLike, options: Options) -> Job:
        check_names(options)
        count_of(options, "context")  # cheap mistakes first
        strategy, reserve_last = strategy_from(options), size_from(options.get("reserve_last") or 0, "--reserve-last")
        software = find_software(options.get("python"), options.get("assume"))
        checkpoint = read_checkpoint(model, options.get("revision"), options.get("progress"))
        loader, loader_choice = choose_loader(checkpoint, options.get("loader"), software)
        machine = find_machine(options.get("gpus"), options.get("platform"))
        kernels = loader.kernels(options.get("flash_attn"), software, machine.cards)
        planner = Planner(loader, slots_from(options, machine), kernels.choices, strategy, reserve_last)
        settings = replace(settings_from(options, loader, loader.default_context), attention=kernels.choices[0])
        return Job(options, machine, software, kernels, planner, settings, loader_choice)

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
            flags=[*loader.flags(settings, split), *self.kernels.flags] if split else [],
            env=explain.environment(self.machine),
            max_context=max(self.usable_up_to(self.model_limit), min(proven, self.model_limit or proven)),
            model_max_context=self.model_limit,
            memory_max_context=max(self.memory_limit, proven),
            cache_bytes_per_token=loader.cache_bytes_per_token(settings.cache),
            host_bytes=2 * checkpoint.embedding.inputs * checkpoint.embedding.outputs,
            gpus=gpus,
            remedies=[] if verdict.fits else find_remedies(self.planner, settings, with_split=judged),
            assumptions=list(explain.assumptions(self, settings, judged)),
            warnings=list(explain.warnings(self, verdict, gpus)),
        )
