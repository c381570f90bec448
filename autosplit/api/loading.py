"""`load`: from a folder to a model that is ready to use."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from autosplit.adapters import cuda
from autosplit.adapters.table import ADAPTERS, adapter_for
from autosplit.api.job import Job
from autosplit.api.options import Options, PathLike
from autosplit.api.origin import log
from autosplit.api.planning import plan_job
from autosplit.api.result import DoesNotFit, Plan
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress, progress_bar
from autosplit.common.text import listed
from autosplit.hardware import find_machine
from autosplit.hardware.machine import Card, Holding, Machine
from autosplit.solver.planner import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Loaded:
    model: Any
    cache: Any  # None where `generate` makes its own
    tokenizer: Any  # None if the folder has no tokenizer files
    plan: Plan
    draft_model: Any = None
    draft_cache: Any = None
    vision_model: Any = None  # None where the tower is a part of the model


@dataclass(frozen=True)
class _RanOut:
    """All that is kept of an out-of-memory error, whose traceback would keep the model alive."""

    message: str
    usable: dict[int, int]  # what PyTorch could have had on each card at that moment


def load(model: PathLike | None = None, **options: Unpack[Options]) -> Loaded:
    """Plan for this process, load, and make the cache and tokenizer.

    If memory runs out all the same, everything is freed and the plan is made once more from the cards as they are then.
    """
    if options.get("python"):
        raise AutosplitError("load runs in this interpreter. Leave python= out, or call it from that one.")
    progress = options.pop("progress", None)
    job = Job.prepare(model, options, here=True)
    job = with_weights(_with_contexts_paid(job, job.machine))
    last_try = False
    while True:
        plan = plan_job(job)
        if not plan.fits:
            raise DoesNotFit(plan)
        with progress_bar("Loading") as bar:
            result = _attempt(plan, progress or bar)
        if isinstance(result, Loaded):
            return result
        if last_try or not job.machine.live:
            _give_up(job, plan, result)
        log().warning("Memory ran out while loading. Reading the cards again for a new plan.")
        job, last_try = _with_contexts_paid(job, find_machine()), True


def with_weights(job: Job) -> Job:
    """A hub model is downloaded, but only once it is known to fit."""
    if not ADAPTERS[job.planner.loader.name].in_python:
        adapter_for(plan_job(job)._origin.recipe).require()
    absent = [loader for loader in job.loaders if not loader.checkpoint.headers.path]
    for headers in (loader.checkpoint.headers for loader in absent):
        if not headers.revision:
            raise AutosplitError(f"A snapshot has no weights. Give the folder of {headers.name}.")
    if absent and not (plan := plan_job(job)).fits:
        raise DoesNotFit(plan)
    for loader in absent:
        from autosplit.profiler.sources.hub import download

        headers = loader.checkpoint.headers
        loader.checkpoint = replace(loader.checkpoint, headers=replace(headers, path=download(headers)))
    return job


def _attempt(plan: Plan, progress: Progress | None) -> Loaded | _RanOut:
    adapter = plan._adapter()
    adapter.start_cuda()  # before the loader's import can start CUDA
    try:
        models = adapter.load_all(progress)
        if not adapter.has_tokenizer():
            log().warning(
                "%s has no %s, so there is no tokenizer.", plan.model, listed(adapter.tokenizer_files, last="or")
            )
        tokenizer = adapter.make_tokenizer(models["model"]) if adapter.has_tokenizer() else None
        loaded = Loaded(tokenizer=tokenizer, plan=plan, **models)
        adapter.hand_over()
        return loaded
    except BaseException as error:
        models = {}
        usable = {card: cuda.usable_bytes(card) or 0 for card in adapter.recipe.used_cards}
        cuda.drop_locals(error)
        adapter.discard()
        if not cuda.is_out_of_memory(error):
            raise
        return _RanOut(str(error), usable)


def _with_contexts_paid(job: Job, now: Machine) -> Job:
    return job.with_contexts_paid(now, os.getpid(), {card: Holding(*sizes) for card, sizes in cuda.holdings().items()})


def _give_up(job: Job, plan: Plan, failure: _RanOut) -> NoReturn:
    """Judge the split that failed by the memory that was really there."""

    def as_found(index: int, slot: Slot) -> Card:
        return replace(
            slot.card, free_bytes=min(slot.card.free_bytes, failure.usable.get(index, 2**60) + slot.overhead)
        )

    job = job.with_cards([as_found(index, slot) for index, slot in enumerate(job.planner.slots)])
    verdict = job.judge(job.settings_at(plan.context), plan.split or "", plan._origin.placement, plan.draft_split)
    if not verdict.fits:
        raise DoesNotFit(job.result(verdict, judged=False))
    raise AutosplitError(
        f"{plan.model} ran out of memory although its plan fits. Leave room with reserve='1GB', and please report the "
        f"output of `autosplit verify --json`. PyTorch said: {failure.message}"
    )
