"""`load`: from a folder to a model that is ready to use."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from autosplit.adapters import cuda
from autosplit.adapters.table import ADAPTERS, adapter_for
from autosplit.api.origin import log
from autosplit.api.planning import fitting_plan
from autosplit.api.presenting import present
from autosplit.api.request import Request, read_request
from autosplit.api.result import DoesNotFit, Plan
from autosplit.api.solving import solution_of, solve
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress, progress_bar
from autosplit.common.text import listed
from autosplit.hardware import find_machine
from autosplit.hardware.machine import Holding, Machine
from autosplit.options import Options, PathLike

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
    request = read_request(model, options, in_this_python=True)
    if not ADAPTERS[request.loader.info.name].in_python:
        adapter_for(present(solve(request))._origin.recipe).require()
    request = with_weights(_with_open_contexts(request, request.machine))
    last_try = False
    while True:
        plan = fitting_plan(request)
        with progress_bar("Loading") as bar:
            result = _attempt(plan, progress or bar)
        if isinstance(result, Loaded):
            return result
        if last_try or not request.machine.live:
            _give_up(request, plan, result)
        log().warning("Memory ran out while loading. Reading the cards again for a new plan.")
        request, last_try = _with_open_contexts(request, find_machine()), True


def with_weights(request: Request) -> Request:
    """A hub model is downloaded, but only once it is known to fit."""
    loaders = (member.loader for member in request.planner.deployment.with_own_split)
    absent = [loader for loader in loaders if not loader.model.headers.path]
    for headers in (loader.model.headers for loader in absent):
        if not headers.revision:
            raise AutosplitError(f"A snapshot has no weights. Give the folder of {headers.name}.")
    if absent:
        fitting_plan(request)
    for loader in absent:
        from autosplit.profiler.sources.hub import download

        headers = loader.model.headers
        loader.model = replace(loader.model, headers=replace(headers, path=download(headers)))
    return request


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


def _with_open_contexts(request: Request, now: Machine) -> Request:
    holdings = {card: Holding(*sizes) for card, sizes in cuda.holdings().items()}
    return request.with_open_contexts(now, os.getpid(), holdings)


def _give_up(request: Request, plan: Plan, failure: _RanOut) -> NoReturn:
    """Judge the split that failed by the memory that was really there."""
    cards = list(request.machine.cards)
    for index, usable in failure.usable.items():
        free = min(cards[index].free_bytes, usable + request.planner.budgets[index].overhead)
        cards[index] = replace(cards[index], free_bytes=free)
    request = request.with_cards(cards)
    split = plan._origin.placement if plan.device_map else plan.split or ""
    companion_splits = {"draft": plan.draft_split} if plan.draft_split else {}
    verdict = request.planner.judge(request.settings_at(plan.context), split, companion_splits)
    if not verdict.fits:
        raise DoesNotFit(present(solution_of(request, verdict)))
    raise AutosplitError(
        f"{plan.model} ran out of memory although its plan fits. Leave room with reserve='1GB', and please report the "
        f"output of `autosplit verify --json`. PyTorch said: {failure.message}"
    )
