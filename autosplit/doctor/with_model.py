"""With the model at hand, a plan settles whether the split, the context or the size is at fault."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from autosplit.api.presenting import present
from autosplit.api.request import Request, read_request
from autosplit.api.result import Plan, remedy_in_one_line
from autosplit.api.solving import solve
from autosplit.common.errors import AutosplitError
from autosplit.common.units import GIB, MIB
from autosplit.doctor.causes import TORCH_MESSAGE
from autosplit.doctor.evidence import Figures, Setting
from autosplit.doctor.finding import Finding
from autosplit.doctor.log_text import Log
from autosplit.hardware import find_machine
from autosplit.hardware.catalogue import hidden_bytes
from autosplit.hosts.hook.llama_arguments import Given, in_words
from autosplit.hosts.hook.llama_load import llama_load
from autosplit.hosts.hook.session import Unplanned
from autosplit.loaders.contract.info import SplitKind
from autosplit.options import Options
from autosplit.profiler import read_model

_ABOUT_FIT = ("split", "context", "vram", "unknown")


def with_plan(
    findings: list[Finding], log: Log, setting: Setting, model: str, given: Options
) -> tuple[list[Finding], Plan | None]:
    if findings and findings[0].cause == "bad-download":
        try:
            read_model(model, given.get("revision"))
        except AutosplitError as error:
            return [replace(findings[0], fix=str(error)), *findings[1:]], None
    logged: dict[str, Any] = {"context": setting.context, "cache": setting.cache, "loader": setting.loader}
    spec = read_model(model, given.get("revision"))
    if spec.format == "gguf":
        logged |= _llama_options(log)
    logged = {name: value for name, value in logged.items() if value and name not in given}
    notes = [
        f"The log shows the {name} {value}. --{name.replace('_', '-')} overrides it." for name, value in logged.items()
    ]
    if "gpus" not in given and (cards := _cards_from(log, setting)):
        logged["gpus"] = cards
        notes.append(f"The cards are taken from the log: {cards}. --gpus overrides it.")
    request = read_request(spec, cast(Options, {**logged, **given}))
    plan = present(solve(request, whole_plan=False))
    plan = replace(plan, assumptions=[*notes, *plan.assumptions])
    if not findings or findings[0].cause not in _ABOUT_FIT:
        return findings, plan
    return _settled(findings, request, plan, setting), plan


def _llama_options(log: Log) -> dict[str, Any]:
    """The options of the last llama.cpp command line in the log."""
    lines = (line.split() for line in reversed(log.text.splitlines()) if " -" in line)
    given = next((found for words in lines if len(found := Given(in_words(words))) > 1 and "MODEL" in found), None)
    with suppress(Unplanned):
        options = llama_load(given, {}).options if given else {"loader": "llama.cpp"}
        options.pop("draft", None)  # its file may be on another machine
        return {name: value for name, value in options.items() if value is not None and (name, value) != ("batch", 1)}
    return {"loader": "llama.cpp"}


def _cards_from(log: Log, setting: Setting) -> str | None:
    """The cards in the log, if this machine has none. PyTorch gives their sizes less what the driver hides."""
    with suppress(AutosplitError):
        find_machine()
        return None
    totals = (Figures.read(log, match).total for match in log.find_all(TORCH_MESSAGE))
    if (total := next(filter(None, totals), None)) is None:
        return None
    whole = -(-total // GIB) * GIB if not (setting.windows or setting.wsl) else total
    return f"{setting.cards or 1}x{min(whole, total + hidden_bytes(whole) + 10 * MIB) // MIB}MB"


def _settled(findings: list[Finding], request: Request, plan: Plan, setting: Setting) -> list[Finding]:
    first, tokens = findings[0], f"{plan.context:,} tokens"
    known = "context" in request.options
    if plan.fits:
        way = "the device map below" if plan.device_map else f"--gpu-split {plan.split}"
        way = " ".join(plan.flags) if request.loader.info.split.kind is SplitKind.SHARES else way
        fix = f"Use {way} for {tokens}. The longest context that fits is {plan.max_context:,} tokens."
        numbers = ",".join(map(str, setting.split))
        was_wrong = (
            1 < len(setting.split) <= len(plan.gpus) and not request.planner.judge(request.asked_settings, numbers).fits
        )
        cause = "split" if was_wrong and (known or first.cause != "context") else first.cause
        if cause == "vram" and len(plan.gpus) > 1:
            cause = "split"
        summary = f"The model fits these cards at {tokens}, but not as it was split."
    else:
        fix = ". Or: ".join(map(remedy_in_one_line, plan.remedies)) + "."
        cause = "context" if plan.max_context >= 512 else "vram"
        summary = f"No split runs this model at {tokens}. {plan.problem}"
    if first.cause == "unknown" and cause == "unknown":
        return findings
    settled = Finding(cause, first.summary if cause == first.cause else summary, fix, first.evidence)
    return [settled, *(each for each in findings if each.cause not in _ABOUT_FIT)]
