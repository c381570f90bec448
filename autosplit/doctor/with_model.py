"""With the model at hand, a plan settles whether the split, the context or the size is at fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from autosplit.api.hosted import Hosted
from autosplit.api.presenting import present
from autosplit.api.request import Request, read_request
from autosplit.api.result import Plan
from autosplit.api.solving import solve
from autosplit.common.errors import AutosplitError, Unsupported
from autosplit.common.units import GIB, MIB
from autosplit.doctor.causes import failure_position
from autosplit.doctor.evidence import TORCH_MESSAGE, Figures, Setting
from autosplit.doctor.finding import Finding
from autosplit.doctor.fixes import ABOUT_FIT, fix_for, with_allocator_advice
from autosplit.doctor.llama_settings import LoggedSettings, llama_settings
from autosplit.doctor.log_text import Log, shortened
from autosplit.doctor.logged_cards import LoggedCard, logged_cards
from autosplit.doctor.programs import LM_STUDIO, OLLAMA, VLLM
from autosplit.doctor.spelling import plan_in_words, remedies_in_words
from autosplit.doctor.timeline import Timeline
from autosplit.hardware import find_machine
from autosplit.hardware.catalogue import describe_card, hidden_bytes
from autosplit.hosts.hook.llama_arguments import DRAFT_SOURCES, PROJECTOR_SOURCES
from autosplit.loaders.software import find_software
from autosplit.options import Options, check_values, flag_of
from autosplit.profiler import read_model

_SHORTEST_CONTEXT = 512  # if not even this fits, the weights are at fault
_SAME_SIZE = 0.05  # CUDA's total is within this share of the catalogue's
_SETTINGS_IN_WORDS = {
    "sequences": "{} slots that share the context",
    "swa_full": "a full-size cache for the sliding layers",
    "context_shift": "context shifting",
}


def check_options(given: Options) -> None:
    """A mistake in an option is bad input, where a model that cannot be planned only leaves the plan out."""
    check_values(given)
    if "gpus" in given:
        find_machine(given["gpus"], given.get("platform"))


def with_plan(
    findings: list[Finding], log: Log, setting: Setting, model: str, given: Options
) -> tuple[list[Finding], Plan | None]:
    """Raises if the model cannot be planned."""
    try:
        spec = read_model(model, given.get("revision"))
    except AutosplitError as error:
        if findings and findings[0].cause == "bad-download" and not isinstance(error, Unsupported):
            return [replace(findings[0], fix=f"{error} {findings[0].fix}"), *findings[1:]], None
        raise
    if setting.program is VLLM and "loader" not in given:
        raise Unsupported("doctor does not read vLLM's settings from a log. Run `autosplit plan MODEL --loader vllm`.")

    shown = _logged_settings(log, setting, is_gguf=spec.format == "gguf")
    logged = {name: value for name, value in shown.options.items() if name not in given}
    notes = [_note(name, value) for name, value in logged.items()]
    for name in ("cache", "chunk"):
        if name not in logged and name not in given:
            notes.append(f"The log does not show the {name}, so the usual one is planned. {flag_of(name)} sets it.")
    if "gpus" not in given and (cards := _cards_from(log, setting)):
        logged["gpus"] = cards
        notes.append(f"The cards are taken from the log: {cards}. --gpus overrides it.")
    own = {name: value for name, value in shown.settings.items() if not (name == "sequences" and "batch" in given)}
    notes += [f"The log shows {_SETTINGS_IN_WORDS[name].format(value)}." for name, value in own.items()]
    hosted = Hosted(find_software(given.get("python"), given.get("assume")), False, own, {}, True) if own else None

    request = read_request(spec, cast(Options, {**logged, **given}), hosted=hosted)
    plan = present(solve(request, whole_plan=False))
    blames_context = not findings or findings[0].cause == "context"
    if not (plan.fits or blames_context or request.asked_context) and plan.max_context >= _SHORTEST_CONTEXT:
        # The load failed before it showed its context, so the loader's default must not take the blame.
        notes.append("The log shows no context, so this is the longest that fits. --context overrides it.")
        request = read_request(spec, cast(Options, {**logged, **given, "context": plan.max_context}), hosted=hosted)
        plan = present(solve(request, whole_plan=False))
    left_out = list(_left_out(shown, given))
    if findings and not left_out:
        left_out = list(_unplanned_companion(findings[0], setting, request.options))
    plan = replace(plan, assumptions=[*notes, *plan.assumptions], warnings=[*left_out, *plan.warnings])
    if not findings or (left_out and plan.fits):  # that a smaller load fits says nothing about the one that failed
        return findings, plan
    return _settled(findings, request, plan, setting, shown.split or ""), plan


def _logged_settings(log: Log, setting: Setting, *, is_gguf: bool) -> LoggedSettings:
    if not is_gguf:
        options = {"loader": setting.loader, "context": setting.context, "cache": setting.cache, "chunk": setting.chunk}
        split = ",".join(map(str, setting.split))
        return LoggedSettings({name: value for name, value in options.items() if value}, {}, split, [])
    timeline = Timeline(log)
    shown = llama_settings(log, setting.program, timeline, failure_position(log, setting, timeline))
    if setting.context and "batch" not in shown.options:  # from a settings file, or the user's own words
        shown.options.setdefault("context", setting.context)
    return shown


def _note(name: str, value: Any) -> str:
    if name == "flash_attn":
        state, other = ("on", "--no-flash-attn") if value else ("off", "--flash-attn")
        return f"The log shows flash attention {state}. {other} overrides it."
    if name == "mtp":
        return "The log shows drafting with MTP."
    what = {"override_tensor": "-ot", "gpu_layers": "-ngl", "cpu_moe": "-ncmoe"}.get(name, f"the {name}")
    return f"The log shows {what} {shortened(str(value))}. {flag_of(name)} overrides it."


def _left_out(shown: LoggedSettings, given: Options) -> Iterator[str]:
    for argument in shown.left_out:
        advice = ""
        if argument.name in DRAFT_SOURCES | PROJECTOR_SOURCES:
            option = "draft" if argument.name in DRAFT_SOURCES else "mmproj"
            if option in given:
                continue
            advice = f" Add {flag_of(option)} with its file to plan it too."
        yield f"The log shows {shortened(' '.join(argument.words))}, which this plan leaves out.{advice}"


def _unplanned_companion(finding: Finding, setting: Setting, options: Options) -> Iterator[str]:
    """For a log that shows what did not fit beside the main model, but not the flag that loaded it."""
    for companion, names in (("projector", {"mmproj", "reserve"}), ("second model", {"draft", "mtp", "reserve"})):
        if finding.fix == fix_for(companion, setting) and not names & options.keys():
            flags = " or ".join(map(flag_of, sorted(names)))
            yield f"The log shows a {companion}, for which this plan leaves no room. Add {flags}."


def _cards_from(log: Log, setting: Setting) -> str | None:
    """The cards in the log, if this machine has none."""
    with suppress(AutosplitError):
        find_machine()
        return None
    listed = [_described(card, setting) for _, card in sorted(logged_cards(log).items())]
    if listed and all(listed):
        return ",".join(filter(None, listed))
    totals = (Figures.read(log, match).total for match in log.latest(TORCH_MESSAGE))
    if (total := next(filter(None, totals), None)) is None:
        return None
    return f"{setting.cards or 1}x{_size_in_words(total, setting)}"


def _described(card: LoggedCard, setting: Setting) -> str | None:
    """By name where the catalogue agrees with the log, since a name also gives the card's generation."""
    with suppress(AutosplitError):
        usual = describe_card(card.name).total_bytes
        if card.total is None or abs(usual - card.total) < _SAME_SIZE * usual:
            return card.name
    return _size_in_words(card.total, setting) if card.total else None


def _size_in_words(total: int, setting: Setting) -> str:
    """On Linux, CUDA gives a card's size less what the driver hides."""
    whole = -(-total // GIB) * GIB if not (setting.windows or setting.wsl) else total
    return f"{min(whole, total + hidden_bytes(whole) + 10 * MIB) // MIB}MB"


def _settled(findings: list[Finding], request: Request, plan: Plan, setting: Setting, split: str) -> list[Finding]:
    first, tokens = findings[0], f"{plan.context:,} tokens"
    if first.cause not in (*ABOUT_FIT, "unknown"):
        return findings
    has_own_fix = first.fix != fix_for(first.cause, setting)  # for something that a plan does not show
    if plan.fits:
        if has_own_fix:
            return findings
        cause = first.cause
        if _split_fails(request, plan, split) and ("context" in request.options or cause != "context"):
            cause = "split"
        if cause == "vram" and len(plan.gpus) > 1:
            cause = "split"
        if cause == "unknown":
            return findings
        longest = plan.max_context if plan.context <= plan.max_context else plan.memory_max_context
        summary = f"The model fits these cards at {tokens}, but not as it was split."
        fix = (
            f"Use {plan_in_words(plan, setting.program)} for {tokens}. The longest context that fits is "
            f"{longest:,} tokens."
        )
        if setting.program in (OLLAMA, LM_STUDIO):  # they take no split, and the other settings are those that failed
            fix = f"{fix_for(cause, setting)} With the plan's split, {longest:,} tokens would fit."
    else:
        cause = "context" if plan.max_context >= _SHORTEST_CONTEXT else "vram"
        summary = f"No split runs this model at {tokens}. {plan.problem}"
        fix = ". Or: ".join(remedies_in_words(plan, setting.program)) + "."
        if has_own_fix and cause == first.cause:
            fix = f"{first.fix} The plan does not fit either. {fix}"
    summary = first.summary if cause == first.cause else summary
    settled = replace(first, cause=cause, summary=summary, fix=with_allocator_advice(fix, setting))
    others = [each for each in findings[1:] if each.cause not in (*ABOUT_FIT, "unknown")]
    return [first, settled, *others] if has_own_fix and cause != first.cause else [settled, *others]


def _split_fails(request: Request, plan: Plan, split: str) -> bool:
    if not 1 < len(split.split(",")) <= len(plan.gpus):
        return False
    try:
        return not request.planner.judge(request.asked_settings, split).fits
    except AutosplitError:  # the log's words are no split
        return False
