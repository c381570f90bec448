"""A plan for each of the GGUF quants in one place."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.api.confirming import can_ask
from autosplit.api.machines import machine_for
from autosplit.api.request import Request, read_request
from autosplit.api.solving import best_context, best_verdict, longest_with_offload_of, max_context, ram_shortfall, solve
from autosplit.common.errors import AutosplitError
from autosplit.options import Options
from autosplit.profiler import read_models
from autosplit.profiler.sources.quants import Quant


@dataclass(frozen=True)
class QuantPlan:
    name: str
    file: str
    size_bytes: int
    fits: bool = False
    context: int | None = None
    max_context: int | None = None
    split: str | None = None
    problem: str | None = None  # why it could not be planned at all


def plan_each(quants: list[Quant], options: Options) -> tuple[list[QuantPlan], Request]:
    """Also returns the request for the largest that fits, or else for the smallest."""
    machine, models = machine_for(options), read_models([quant.read for quant in quants], options.get("progress"))
    plans, errors, best = [], [], None
    for quant, model in zip(quants, models, strict=True):
        known = (quant.name, quant.files[0], quant.nbytes)
        try:
            if isinstance(model, AutosplitError):
                raise model
            request = read_request(model, options, machine=machine)
            if can_ask(request.planner):
                solve(request)  # which leaves the costs as the loader's program has confirmed them
            settings = request.settings_at(request.asked_context or best_context(request))
        except AutosplitError as error:
            errors.append(error)
            plans.append(QuantPlan(*known, problem=str(error)))
            continue
        verdict = best_verdict(request, settings)
        longest = max_context(request, longest_with_offload_of(request, verdict))
        if shortfall := ram_shortfall(request, verdict.settings):  # it would run, but from disk, so it is no choice
            verdict, longest = verdict._replace(ram_shortfall=shortfall), longest if verdict.ram_shortfall else 0
        if verdict.fits or best is None:
            best = request
        split = verdict.split if verdict.fits else None
        plans.append(QuantPlan(*known, verdict.fits, settings.context, longest, split))
    if best is None:  # every one failed, as with a mistake in the options
        raise errors[0]
    return plans, best
