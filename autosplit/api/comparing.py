"""A plan for each of the GGUF quants in one place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from autosplit.api.job import Job
from autosplit.api.options import Options, count_of
from autosplit.common.errors import AutosplitError
from autosplit.hardware import find_machine
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.quants import Quant
from autosplit.profiler.sources.source import in_parallel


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


def compare(quants: list[Quant], options: Options) -> tuple[list[QuantPlan], Job]:
    """Also the job of the largest that fits, or else of the smallest."""
    machine, progress = find_machine(options.get("gpus"), options.get("platform")), options.get("progress")
    found = [_read(quants[0])]  # the others can then skip its vocabulary
    for checkpoint in in_parallel(_read, quants[1:]):
        found.append(checkpoint)
        if progress:
            progress(len(found), len(quants))
    plans, errors = [], []
    jobs: list[Job] = []
    for quant, checkpoint in zip(quants, found, strict=True):
        known = (quant.name, quant.files[0], quant.nbytes)
        try:
            if isinstance(checkpoint, AutosplitError):
                raise checkpoint
            job = Job.prepare(checkpoint, cast(Options, dict(options)), machine=machine)
            settings = job.settings_at(count_of(job.options, "context") or job.best_context())
        except AutosplitError as error:
            errors.append(error)
            plans.append(QuantPlan(*known, problem=str(error)))
            continue
        verdict, longest = job.plan(settings), job.usable_up_to(job.model_limit)
        jobs += [job] * (verdict.fits or not jobs)
        plans.append(
            QuantPlan(*known, verdict.fits, settings.context, longest, verdict.split if verdict.fits else None)
        )
    if len(errors) == len(quants):  # such as a mistake in the options
        raise errors[0]
    return plans, jobs[-1]


def _read(quant: Quant) -> ModelSpec | AutosplitError:
    try:
        return describe_model(quant.read(None))
    except AutosplitError as error:
        return error
