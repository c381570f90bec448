"""`autosplit plan`. Importing typer can take as long as planning, so a plain command line is read without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import autosplit
from autosplit.api.presenting import present
from autosplit.api.request import Request, read_request
from autosplit.api.result import Plan
from autosplit.api.solving import check_split_suffices, solve
from autosplit.cli import reports
from autosplit.cli.notes import Detail, show_notes
from autosplit.cli.output import note, show, show_json
from autosplit.cli.printing import has_default_context, print_only
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import progress_bar
from autosplit.common.text import listed, one_line
from autosplit.options import OPTIONS, SWITCHES, Options, flag_of
from autosplit.profiler.sources.quants import SeveralQuants

PRINTABLE = ("split", "flags", "command", "config", "python")
READING = "Reading headers"
_VALUES = {flag_of(name): name for name, option in OPTIONS.items() if option.kind.metavar}
_VALUES |= {"--save": "save", "--print": "only", "--for": "host"}
_OWN_SWITCHES = {"--json": "as_json", "--quiet": "quiet", "--verbose": "verbose"}
_SWITCHES = {flag: (name, True) for flag, name in _OWN_SWITCHES.items()} | SWITCHES


def plain_arguments(words: Sequence[str]) -> dict[str, Any] | None:
    """The arguments for `show_plan`. None if there is a mistake or a call for help, which typer then handles."""
    found: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if word in _SWITCHES:
            found.update([_SWITCHES[word]])
        elif flag in _VALUES:
            name, given = _VALUES[flag], value if equals else next(remaining, None)
            if given is None:
                return None
            found[name] = [*found.get(name, []), given] if name in OPTIONS and OPTIONS[name].repeats else given
        elif word.startswith("-") or "model" in found:
            return None
        else:
            found["model"] = word
    own = {name: found.pop(name, None) for name in ("model", "save", "only", "host")}
    detail = Detail.of(quiet=found.pop("quiet", False), verbose=found.pop("verbose", False))
    return own | {"as_json": found.pop("as_json", False), "detail": detail, "options": found}


def show_plan(
    options: Options,
    model: str | None,
    save: str | None,
    only: str | None,
    host: str | None,
    as_json: bool,
    detail: Detail,
) -> NoReturn:
    only = only if only is None else only.strip().lower()
    if only is not None and only not in PRINTABLE:
        raise AutosplitError(f"--print takes {listed(PRINTABLE, last='or')}, not {only!r}.")
    if only is not None and as_json:
        raise AutosplitError("--print does not go with --json. Give only one of them.")
    if host is not None or only in ("command", "config"):
        _show_for_host(options, model, save, only, host, as_json, detail)
    with progress_bar(READING) as options["progress"]:
        try:
            request = read_request(model, options)
        except SeveralQuants as several:
            if only or save is not None:
                raise
            from autosplit.cli.quant_list import show_quants

            show_quants(several, options, as_json)
        if only == "split":
            check_split_suffices(request)
        # A bare split has nowhere to say which context it was made for, so it gets the loader's default.
        result = present(solve(request, whole_plan=only != "split"))
    _save(save, request, result, only)
    if only is None:
        answer(result, as_json, detail, judged=False)
    print_only(only, request, result, detail)


def _show_for_host(
    options: Options,
    model: str | None,
    save: str | None,
    only: str | None,
    name: str | None,
    as_json: bool,
    detail: Detail,
) -> NoReturn:
    from autosplit.cli import for_host
    from autosplit.hosts.pasting.planning import plan_for

    host = for_host.chosen_host(name, only)
    with progress_bar(READING) as options["progress"]:
        pasted = plan_for(host, model, options, whole_plan=only != "split")
    _save(save, pasted.request, pasted.plan, only)
    if host is None:
        for_host.say_which_host(pasted)
    for_host.show_answer(pasted, only, as_json, detail)


def _save(name: str | None, request: Request, result: Plan, only: str | None) -> None:
    save_if_it_fits(name, result)
    if name is not None and result.fits and has_default_context(only, request):
        _say_which_context_was_saved(result)


def _say_which_context_was_saved(result: Plan) -> None:
    text = (
        f"The profile has a context of {result.context:,} tokens, the loader's default, because --print split "
        "cannot tell the loader of another."
    )
    if result.max_context > result.context:
        text += f" Up to {result.max_context:,} fit: give --context to save that."
    note("warning", text)


def save_if_it_fits(name: str | None, result: Plan) -> None:
    if name is not None and result.fits:
        note("saved", one_line(autosplit.save_profile(name, result)))
    elif name is not None:
        note("warning", "Nothing fits, so no profile was saved.")


def answer(result: Plan, as_json: bool, detail: Detail, *, judged: bool, saved_map: bool = False) -> NoReturn:
    if as_json:
        show_json(result.to_dict())
    else:
        show(reports.plan_report(result, judged=judged and not (saved_map and result.device_map)) + "\n")
        show_notes(result, detail)
    raise SystemExit(0 if result.fits else 1)
