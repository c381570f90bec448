"""From a model and options to a plan for one host, and its spelling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from autosplit.api.presenting import present
from autosplit.api.request import Request, read_request
from autosplit.api.result import Plan
from autosplit.api.solving import best_context, check_split_suffices, solve
from autosplit.common.errors import AutosplitError
from autosplit.hosts.pasting import LLAMA_SERVER, TABBYAPI, VLLM, WEBUI, host_named
from autosplit.hosts.pasting.host import Host, Spelling
from autosplit.loaders import is_hf_variant
from autosplit.options import Options
from autosplit.solver.remedies import Remedy

_USUAL_HOSTS = {"llama.cpp": LLAMA_SERVER, "vllm": VLLM, "exllamav3": TABBYAPI, "exllamav2": WEBUI, "exllama": WEBUI}
# The starts of warnings, and the ends of others, that ask for what every host's spelling has in it.
_ALREADY_SET = ("This split needs a cache of", "The split's numbers are for GPU")
_ALREADY_SET_AT_END = (" Turn it off in the loader.", " Without that flag the server may abort.")


class Pasted(NamedTuple):
    host: Host
    request: Request
    plan: Plan
    spelling: Spelling | None  # None if nothing fits


def plan_for(host: Host | None, model: str | None, options: Options, *, whole_plan: bool = True) -> Pasted:
    """With no `host`, it is for the one in which the model's loader usually runs."""
    if host is None:
        host, request = _read_for_usual_host(model, options)
    else:
        if host.loaders == ("llama.cpp",) and not {"loader", "profile"} & set(options):
            options = {**options, "loader": "llama.cpp"}  # where a place has both kinds of file, this picks the GGUF
        request = read_request(model, options, for_host=host.for_model)
    host.check(request)
    if not whole_plan:
        check_split_suffices(request)
    elif host.longest_context and not request.asked_context and best_context(request) > host.longest_context:
        request = replace(request, options={**request.options, "context": host.longest_context})
    solution = solve(request, whole_plan=whole_plan)
    if not request.loader.info.uses_torch:  # llama.cpp's notes hold no instructions, so none has to be left out
        solution = solution._replace(request=replace(solution.request, hosted=None))
    plan = present(solution)
    spelling = host.spell(plan) if plan.fits else None
    plan = replace(
        plan,
        max_context=min(plan.max_context, host.longest_context or plan.max_context),
        remedies=[remedy for remedy in plan.remedies if _can_take(host, request, remedy)],
        faster=plan.faster if plan.faster and _can_take(host, request, plan.faster) else None,
        warnings=[*_warnings(host, plan), *(spelling.warnings if spelling else ())],
        verified=plan.verified and host.is_loaders_own,  # `verify` starts no other host
    )
    return Pasted(host, request, plan, spelling)


def _can_take(host: Host, request: Request, remedy: Remedy) -> bool:
    """Whether the host could be given the plan that it leads to."""
    options = {"loader": request.loader.info.name, **request.options, **remedy.options}
    return not any(host.refusals(cast(Options, options)))


def _read_for_usual_host(model: str | None, options: Options) -> tuple[Host, Request]:
    request = read_request(model, options)
    info, named = request.loader.info, request.options.get("loader")
    if info.name not in _USUAL_HOSTS:
        raise AutosplitError(
            f"A plan for {info.title} is a device map, which no command takes. "
            "Use --print python, or --for vllm if vLLM reads the model."
        )
    host = host_named(WEBUI if is_hf_variant(named) else _USUAL_HOSTS[info.name])
    if host.is_loaders_own:
        return host, request
    options = {**options, "loader": named or info.name}
    return host, read_request(request.loader.model, options, machine=request.machine, for_host=host.for_model)


def _warnings(host: Host, plan: Plan) -> Iterator[str]:
    for warning in plan.warnings:
        for end in _ALREADY_SET_AT_END:
            warning = warning.removesuffix(end)
        if not warning.startswith(_ALREADY_SET) and (reworded := host.reworded(warning)):
            yield reworded
