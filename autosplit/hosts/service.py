"""The planner's side of a hooked load. It runs in autosplit's own interpreter, with the host's variables and folder.

One request comes on standard input, and one answer goes to standard output. `hook/session.py` is the other side.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, cast

from autosplit.api.hosted import Hosted
from autosplit.api.job import LEAST_CHOSEN_CONTEXT, Job
from autosplit.api.options import Options, count_of
from autosplit.api.planning import plan_job
from autosplit.api.result import Plan
from autosplit.api.saving import Saved
from autosplit.common.errors import AutosplitError, without_options
from autosplit.common.split_words import AUTO, profile_in, word_in
from autosplit.common.text import close_match, listed
from autosplit.common.units import format_size
from autosplit.hardware.machine import Holding
from autosplit.hardware.measurements import Measurements
from autosplit.hosts.hook.webui_llama import CONTEXT_WITH_LAYERS
from autosplit.loaders import loader_named
from autosplit.loaders.software import software_on
from autosplit.solver.remedies import shortened

Request = Mapping[str, Any]


def serve() -> None:
    json.dump(answer(json.load(sys.stdin)), sys.stdout)


def answer(request: Request) -> dict[str, Any]:
    """The outcome: "planned", "refused", or "unplanned" (left to the host); for numbers "checked" or "misspelt"."""
    word = word_in(request["value"])
    profile = profile_in(word) if word else None
    try:
        if profile is not None:
            Saved.open(profile)
    except AutosplitError as error:
        return {"outcome": "refused", "message": str(error)}
    try:
        job = _job(request, profile)
        return _planned(job, request) if word else _checked(job, request)
    except AutosplitError as error:
        return {"outcome": "unplanned", "message": without_options(error).removeprefix("--draft: ")}


def _job(request: Request, profile: str | None) -> Job:
    options = {**request["launch"]["options"], **request["options"], "profile": profile}
    software = software_on(request["path"], options.get("assume"))
    seen = {name: release for name, release in request["seen"].items() if name not in software.assumed}
    releases = {name: (software.release(name) or "imported") if there else None for name, there in seen.items()}
    software = replace(software, releases={**software.releases, **releases})
    draft = dict(request["draft_settings"])
    if "cache" in draft:
        draft["cache"] = loader_named(options["loader"]).cache_named(draft["cache"])
    hosted = Hosted(software, request["samples_on_first_card"], request["settings"], draft, request["has_settings"])
    job = _with_context(Job.prepare(request["model"], cast(Options, options), hosted=hosted))
    held = {int(card): Holding(*sizes) for card, sizes in request["holdings"].items()}
    in_process = job.planner.loader.uses_torch  # another program cannot share the host's CUDA context
    if request["all_freed"] or (not in_process and any(holding.releasable for holding in held.values())):
        # A child's share is not known everywhere. This is only a look ahead, and the real plan follows.
        cards = job.machine.cards
        return job.with_cards([replace(card, free_bytes=card.free_bytes + card.used_bytes) for card in cards])
    return job.with_contexts_paid(job.machine, request["pid"], held) if in_process else job


def _with_context(job: Job) -> Job:
    """By default the model's own, which llama-server divides among its slots. Never more than TabbyAPI's cache."""
    shared_by = 1 if job.planner.loader.uses_torch else job.settings.batch
    context = count_of(job.options, "context") or (job.model_limit or job.default_context) // shared_by
    cache = job.settings.cache_tokens or context
    settings = replace(job.settings, cache_tokens=cache if cache > context else None)
    return replace(job, options={**job.options, "context": min(context, cache)}, settings=settings)


def _planned(job: Job, request: Request) -> dict[str, Any]:
    plan, notes = plan_job(job), []
    if (
        not plan.fits
        and (request["launch"]["fit_context"] or request["may_shorten"])
        and (shorter := _with_fitting_context(job))
    ):
        asked, plan = plan, plan_job(shorter)
        notes.append(
            f"{asked.cache_tokens:,} tokens do not fit, so this load uses a context of {plan.context:,}"
            + f" and a cache of {plan.cache_tokens:,}" * (plan.cache_tokens != plan.context)
            + "."
        )
    if not plan.fits and request["may_shorten"] and plan.context > CONTEXT_WITH_LAYERS:  # nobody asked for that much
        job = replace(job, options={**job.options, "context": CONTEXT_WITH_LAYERS})
        plan = plan_job(job)
    if not plan.fits:
        return {"outcome": "refused", "message": _miss(job, plan, request, f"{plan.model} does not fit")}
    if job.saved and (saved := job.saved.profile.settings).context != plan.context:
        notes.append(f"The profile was saved for {saved.context} tokens, and the host's own {plan.context} are used.")
    room = listed(f"{format_size(gpu.headroom_bytes)} on GPU {gpu.index}" for gpu in plan.gpus if gpu.contents)
    layers = " + ".join(str(gpu.layers) for gpu in plan.gpus)
    split = "a device map" if plan.device_map else f"{job.planner.loader.split_flag} {plan.split}"
    split += f" and {plan.draft_split} for the draft" * bool(plan.draft_split)
    message = f"{plan.model} gets {split} for {_settings(plan)}: {layers} layers, leaving {room}."
    return _with_recipe(plan, request, "planned", message, notes)


def _checked(job: Job, request: Request) -> dict[str, Any]:
    try:
        split = job.planner.loader.parse_split(request["value"], len(job.machine.cards))
    except AutosplitError as error:
        return {"outcome": "misspelt", "message": f"{error}{close_match(str(request['value']), [AUTO])}"}
    verdict = job.judge(job.asked_settings, split.text)
    plan = job.result(verdict, judged=True)
    miss = _miss(
        job, plan, request, f"warning: your split {split.text} is left as it is, but {plan.model} will not fit"
    )
    return _with_recipe(replace(plan, warnings=list(split.warnings)), request, "checked", "" if plan.fits else miss, [])


def _with_recipe(plan: Plan, request: Request, outcome: str, message: str, notes: list[str]) -> dict[str, Any]:
    origin = plan._origin
    recipe, measurements = origin.recipe, Measurements(origin.machine)
    if request["probe"] and loader_named(plan.loader).uses_torch:
        recipe, _ = origin.with_peers_tested(request["python"], measurements, again=False)
    # The host's cards are numbered as ours are, and its own variables are not ours to change.
    env = {name: value for name, value in recipe.env.items() if name != "CUDA_VISIBLE_DEVICES"}
    if recipe.peer_fix:
        notes = [*notes, "Copies between the cards go through the host: direct ones are not known to work here."]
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


def _with_fitting_context(job: Job) -> Job | None:
    asked = job.asked_settings
    shorter = shortened(job.planner, asked)
    if shorter is None or shorter.context < min(asked.context, LEAST_CHOSEN_CONTEXT):
        return None
    options: Options = {**job.options, "context": shorter.context}
    return replace(job, options=options, settings=shorter)


def _settings(plan: Plan) -> str:
    cache = f"{plan.cache_tokens:,} in the " * (plan.cache_tokens != plan.context) or "the "
    return f"{plan.context:,} tokens with {cache}{plan.cache.upper()} cache"


def _miss(job: Job, plan: Plan, request: Request, opening: str) -> str:
    remedies = list(_remedies(plan, request["spellings"])) or ["Add a card, or use a smaller model"]
    if not request["launch"]["fit_context"] and plan.split is None and _with_fitting_context(job):
        remedies.append("Have the context shortened whenever it does not fit: autosplit run --fit-context")
    return "\n".join([f"{opening} at {_settings(plan)}. {plan.problem} What would fit:", *(f"- {x}" for x in remedies)])


def _remedies(plan: Plan, spellings: Mapping[str, str]) -> Iterator[str]:
    """In the host's words. What it has no setting for is no remedy."""
    for remedy in plan.remedies:
        if len(remedy.flags) % 2:  # a switch of our own
            continue
        changes = dict(zip(remedy.flags[::2], remedy.flags[1::2], strict=True))
        if "--context" in changes and not loader_named(plan.loader).uses_torch:  # llama-server shares it among slots
            changes["--context"] = str(int(changes["--context"]) * plan.batch)
        if "--reserve" in changes:
            yield f"{remedy.description}: leave --reserve and --reserve-last out"
        elif changes.keys() <= spellings.keys():
            if "--context" in changes and "--cache-tokens" in spellings:  # which may have been set to the same
                changes.setdefault("--cache-tokens", changes["--context"])
            yield ": ".join(filter(None, [remedy.description, _spelled(changes, spellings)]))


def _spelled(changes: Mapping[str, str], spellings: Mapping[str, str]) -> str:
    """Flags, or else the keys of a YAML file, whose cache types are in capitals."""
    words = {spellings[flag]: "auto" if flag.endswith("-split") else value for flag, value in changes.items()}
    if all(name.startswith("-") for name in words):
        return " ".join(name.format(value) if "{" in name else f"{name} {value}" for name, value in words.items())
    return ", ".join(f"{name}: {value if value == 'auto' else value.upper()}" for name, value in words.items())
