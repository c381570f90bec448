"""`autosplit plan`. Importing typer can take as long as planning, so a plain command line is read without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import autosplit
from autosplit.api.planning import miss_without_map
from autosplit.api.presenting import present
from autosplit.api.request import read_request
from autosplit.api.result import DoesNotFit, Plan
from autosplit.api.solving import check_split_suffices, solve
from autosplit.cli import reports
from autosplit.cli.notes import Detail, show_notes
from autosplit.cli.output import note, note_to_paste, show, show_json
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import progress_bar
from autosplit.common.shell import command_lines, variable_lines
from autosplit.common.text import listed, one_line
from autosplit.options import OPTIONS, Options, flag_of
from autosplit.profiler.sources.quants import SeveralQuants

PRINTABLE = ("split", "flags", "python")
READING = "Reading headers"
_VALUES = {flag_of(name): name for name, option in OPTIONS.items() if option.kind.metavar}
_VALUES |= {"--save": "save", "--print": "only", "--for": "host"}
_OWN_SWITCHES = {"--json": "as_json", "--quiet": "quiet", "--verbose": "verbose"}
_SWITCHES = {flag: (name, True) for flag, name in _OWN_SWITCHES.items()} | {  # a spelling is --on, or --on/--off
    word: (name, position == 0)
    for name, option in OPTIONS.items()
    for spelling in option.spellings
    for position, word in enumerate(spelling.split("/"))
}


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
    if only is not None and (only not in PRINTABLE or as_json):
        raise AutosplitError(f"--print takes {listed(PRINTABLE, last='or')}, and does not go with --json.")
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
    has_default_context = only == "split" and not {"context", "profile"} & set(options)
    save_if_it_fits(save, result)
    if has_default_context and save is not None and result.fits:
        _say_which_context_was_saved(result)
    if only is None:
        answer(result, as_json, detail, judged=False)
    if only == "flags" and result.split and not result.flags:
        raise AutosplitError(f"{result.loader} has no flags, only a device map. Use --print python or --json.")
    if only != "python" and (miss := miss_without_map(request, result)):
        note("error", miss)
        raise SystemExit(1)
    if result.split:
        platform = result._origin.machine.platform
        (_, flags), *for_other_shells = command_lines(result.flags, platform).items()
        show({"split": result.split, "flags": flags}.get(only or "") or result.to_python())
        if only == "flags":
            note_to_paste("flags", dict(for_other_shells))
        if only == "python" and not result._origin.recipe.folder:
            note("warning", "The weights are not on this machine. Put their folder in place of path/to/model.")
        if only != "python":  # the program sets them itself
            for name, value in result.env.items():
                note_to_paste("set", variable_lines(name, value, platform))
        if only in ("split", "flags") and result.draft_split:
            note("draft split", result.draft_split)
        if has_default_context and detail is not Detail.QUIET:
            note("assumed", f"The context is the loader's default, {result.context:,} tokens. --context sets it.")
        show_notes(result, detail)
    else:
        note("error", str(DoesNotFit(result)))
    raise SystemExit(0 if result.fits else 1)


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
