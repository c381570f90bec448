"""The planner's side of a hooked load. It runs in autosplit's own interpreter, with the host's variables and folder.

One question comes on standard input, and one answer goes to standard output. `hook/session.py` is the other side.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, cast

from autosplit.api.hosted import Hosted
from autosplit.api.presenting import present
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request, read_request
from autosplit.api.result import Plan
from autosplit.api.solving import LEAST_CHOSEN_CONTEXT, Solution, confirmed, solution_of, solve
from autosplit.common.errors import AutosplitError, without_options
from autosplit.common.split_words import AUTO, profile_in, word_in
from autosplit.common.text import close_match, listed
from autosplit.common.units import format_size
from autosplit.hardware.machine import Holding
from autosplit.hardware.measurements import Measurements
from autosplit.hardware.rpc_addresses import ServerUnusable
from autosplit.hosts import llama_service
from autosplit.hosts.hook.llama_wishes import LlamaWishes
from autosplit.hosts.hook.webui_llama import CONTEXT_WITH_LAYERS
from autosplit.hosts.refusals import miss_message, settings_in_words
from autosplit.hosts.unloading import without_model, without_server
from autosplit.loaders import loader_named
from autosplit.loaders.software import software_on
from autosplit.options import Options
from autosplit.solver.offload import judge_with_least_offload
from autosplit.solver.remedies import shortened

Question = Mapping[str, Any]


def serve() -> None:
    json.dump(answer(json.load(sys.stdin)), sys.stdout)


def answer(question: Question) -> dict[str, Any]:
    """The outcome: "planned", "refused", or "unplanned" (left to the host); for numbers "checked" or "misspelt"."""
    word = word_in(question["value"])
    profile = profile_in(word) if word else None
    try:
        if profile is not None:
            ProfileInUse.open(profile)
    except AutosplitError as error:
        return {"outcome": "refused", "message": str(error)}
    try:
        if question["llama"] and not word and (question["llama"]["servers"] or "rpc" in question["launch"]["options"]):
            raise AutosplitError("Numbers are not checked beside RPC servers, whose cards llama.cpp counts first")
        if question["llama"]:
            wishes = LlamaWishes.from_json(question["llama"])
            question = llama_service.with_files(question, wishes) | {"llama": wishes}
        request, free_bytes = _read(question, profile)
        reply = _planned(request, question, profile) if word else _checked(request, question)
        return reply | {"free_bytes": free_bytes}
    except AutosplitError as error:
        if isinstance(error, ServerUnusable) and not question["to_unload"]:  # or the current model may be its client
            return {"outcome": "refused", "message": str(error)}
        return {
            "outcome": "unplanned",
            "message": without_options(error).removeprefix("--draft: ").removeprefix("--mmproj: "),
        }


def _read(question: Question, profile: str | None) -> tuple[Request, list[int]]:
    """The request for the cards with no model on them, and their free bytes as the driver then reports them."""
    options = {**question["launch"]["options"], **question["options"], "profile": profile}
    software = software_on(question["path"], options.get("assume"))
    seen = {name: release for name, release in question["seen"].items() if name not in software.assumed}
    releases = {name: (software.release(name) or "imported") if there else None for name, there in seen.items()}
    software = replace(software, releases={**software.releases, **releases})
    draft = dict(question["draft_settings"])
    if "cache" in draft:
        draft["cache"] = loader_named(options["loader"]).cache_named(draft["cache"])
    hosted = Hosted(
        software, question["samples_on_first_card"], question["settings"], {"draft": draft}, question["has_settings"]
    )
    request = read_request(question["model"], cast(Options, options), hosted=hosted)
    pid, held = question["pid"], {int(card): Holding(*sizes) for card, sizes in question["holdings"].items()}
    if question["to_unload"] and request.machine.live:
        if question["to_unload"] == "server":
            machine, held = without_server(request.machine, pid, held, question["free_before_load"])
        else:
            machine, held = without_model(request.machine, pid, held)
            if question.get("has_workers"):
                machine, held = without_server(machine, pid, held, question["free_before_load"])
        # It is read again, because the allowance for CUDA depends on the free memory under Windows and WSL2.
        request = read_request(request.loader.model, cast(Options, options), machine=machine, hosted=hosted)
    request, free_bytes = _with_context(request), [card.free_bytes for card in request.machine.cards]
    if question["llama"]:
        request = llama_service.with_draft_tokens(request, question["llama"])
    if request.loader.info.uses_torch:  # another program cannot share the host's CUDA context
        request = request.with_open_contexts(request.machine, pid, held)
    return request, free_bytes


def _with_context(request: Request) -> Request:
    """A host that states no context uses the model's own. TabbyAPI never uses more than its cache holds."""
    stated = request.loader.model.dimensions.max_context  # no host multiplies this by the model's RoPE scaling
    shared_by = request.settings.batch if request.loader.info.name == "llama.cpp" else 1
    context = request.asked_context or (stated or request.default_context) // shared_by
    cache = request.settings.cache_tokens or context
    settings = replace(request.settings, cache_tokens=cache if cache > context else None)
    return replace(request, options={**request.options, "context": min(context, cache)}, settings=settings)


def _fitted(request: Request, question: Question, profile: str | None) -> tuple[Request, Plan, list[str]]:
    """The plan, with a shorter context or an offload where those are needed and allowed, and notes that say so."""
    plan = present(solve(request, whole_plan=False))
    if plan.fits:
        return request, plan, []
    wishes: LlamaWishes | None = question["llama"]
    offload = llama_service.offload_options(request, wishes) if wishes else {}
    least_context = 0  # we would rather offload than go below it
    if wishes and offload and question["may_shorten"]:
        least_context = wishes.least_context or CONTEXT_WITH_LAYERS

    notes = []
    shorter = _with_fitting_context(request) if question["launch"]["fit_context"] or question["may_shorten"] else None
    if shorter and shorter.settings.context >= least_context:
        asked, plan = plan, present(solve(shorter, whole_plan=False))
        cache = f" and a cache of {plan.cache_tokens:,}" if plan.cache_tokens != plan.context else ""
        notes.append(
            f"{asked.cache_tokens:,} tokens do not fit, so this load uses a context of {plan.context:,}{cache}."
        )
    modest_context = least_context or CONTEXT_WITH_LAYERS
    if not plan.fits and question["may_shorten"] and plan.context > modest_context:  # the user did not choose it
        request = replace(request, options={**request.options, "context": modest_context})
        plan = present(solve(request, whole_plan=False))
    if not plan.fits and wishes and offload:
        options = {**question["options"], **offload, "context": plan.context}
        request, _ = _read({**question, "options": options}, profile)
        solution = solve(request, whole_plan=False)
        if solution.verdict.ram_shortfall and wishes.fits_by_itself:  # llama.cpp would start, and read from disk
            solution = solution_of(request, solution.verdict._replace(ram_shortfall=0))
        plan, in_ram = present(solution), request.loader.in_ram(solution.verdict.settings)
        notes.append(f"It does not fit the cards alone, so system RAM holds {in_ram}, which is slower.")
    return request, plan, notes


def _kept_promise(request: Request, miss: Plan) -> tuple[Request, Plan, list[str]]:
    """For a load that fitted in the look ahead and does not now. The old model is gone, so any context beats none."""
    if (shorter := shortened(request.planner, request.asked_settings)) is None:
        return request, miss, []
    request = replace(request, options={**request.options, "context": shorter.context}, settings=shorter)
    plan = present(solve(request, whole_plan=False))
    note = (
        f"warning: The unload left less memory free than expected, so {miss.cache_tokens:,} tokens no longer fit. "
        f"This load uses {settings_in_words(plan)}."
    )
    return request, plan, [note]


def _with_room_for_growth(request: Request, miss: Plan) -> tuple[Request, Plan]:
    """The loaded model may answer prompts before a remedy is sent, and so make buffers that outlast its unload."""
    lasting = request.loader.lasting_bytes
    budgets = [budget._replace(margin=budget.margin + lasting) for budget in request.planner.budgets]
    tighter = replace(request, planner=request.planner.changed(budgets))
    plan = present(solve(tighter, whole_plan=False))
    return (request, miss) if plan.fits else (tighter, replace(miss, remedies=plan.remedies))


def _planned(request: Request, question: Question, profile: str | None) -> dict[str, Any]:
    request, plan, notes = _fitted(request, question, profile)
    if not plan.fits and question["promised"]:
        request, plan, notes = _kept_promise(request, plan)
    notes = [*question.get("notes", []), *notes]
    if not plan.fits:
        if question["to_unload"] and request.loader.lasting_bytes:
            request, plan = _with_room_for_growth(request, plan)
        would_help = not question["launch"]["fit_context"] and _with_fitting_context(request) is not None
        message = miss_message(f"{plan.model} does not fit", request, plan, question, offer_fit_context=would_help)
        return {"outcome": "refused", "message": message}
    if question["llama"]:
        llama_service.check_program_takes(plan.flags, question["llama"])
    if request.profile and (saved := request.profile.profile.settings).context != plan.context:
        notes.append(f"The profile was saved for {saved.context} tokens, and the host's own {plan.context} are used.")
    room = listed(f"{format_size(gpu.headroom_bytes)} on GPU {gpu.index}" for gpu in plan.gpus if gpu.contents)
    layers = " + ".join(str(gpu.layers) for gpu in plan.gpus) + " layers"
    if plan.tensor_parallel:
        layers = " + ".join(f"{gpu.share or 0:.0%}" for gpu in plan.gpus) + " of each layer"
    split = "a device map" if plan.device_map else f"{request.loader.info.split.flag} {plan.split}"
    if plan.draft_split:
        split += f" and {plan.draft_split} for the draft"
    if plan.cpu_moe and not question["llama"]:
        split += f" and {question['spellings']['--cpu-moe']}: {plan.cpu_moe}"
    message = f"{plan.model} gets {split} for {settings_in_words(plan)}: {layers}, leaving {room}."
    return _with_recipe(plan, question, "planned", message, notes)


def _checked(request: Request, question: Question) -> dict[str, Any]:
    try:
        split = request.loader.info.split.parse(question["value"], len(request.machine.cards))
    except AutosplitError as error:
        return {"outcome": "misspelt", "message": f"{error}{close_match(str(question['value']), [AUTO])}"}

    def judge() -> Solution:
        verdict = judge_with_least_offload(request.planner, request.asked_settings, split.text)
        return solution_of(request, verdict, checked=True)

    plan = present(confirmed(judge))
    opening = f"warning: your split {split.text} is left as it is, but {plan.model} will not fit"
    miss = "" if plan.fits else miss_message(opening, request, plan, question)
    warnings = [*split.warnings, *llama_service.pipelining_warnings(plan)]
    return _with_recipe(replace(plan, warnings=warnings), question, "checked", miss, [])


def _with_recipe(plan: Plan, question: Question, outcome: str, message: str, notes: list[str]) -> dict[str, Any]:
    origin = plan._origin
    recipe, measurements = origin.recipe, Measurements(origin.machine)
    if question["probe"] and loader_named(plan.loader).uses_torch:
        recipe, _ = origin.with_peers_tested(question["python"], measurements, again=False)
    # The host's cards are numbered as ours are, and its own variables are not ours to change.
    env = {name: value for name, value in recipe.env.items() if name != "CUDA_VISIBLE_DEVICES"}
    if recipe.peer_fix:
        notes = [*notes, "Copies between the cards go through system RAM: direct ones are not known to work here."]
    return {
        "outcome": outcome,
        "message": message,
        "notes": notes,
        "warnings": [*plan.warnings, *measurements.warnings],
        "assumptions": plan.assumptions,
        "split": plan.split,
        "cache_tokens": plan.cache_tokens,
        "recipe": asdict(replace(recipe, env=env)),
    }


def _with_fitting_context(request: Request) -> Request | None:
    asked = request.asked_settings
    shorter = shortened(request.planner, asked)
    if shorter is None or shorter.context < min(asked.context, LEAST_CHOSEN_CONTEXT):
        return None
    options: Options = {**request.options, "context": shorter.context}
    return replace(request, options=options, settings=shorter)
