"""`plan --print`: one thing on standard output, and all else on standard error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from autosplit.api.planning import miss_without_map
from autosplit.api.request import Request
from autosplit.api.result import DoesNotFit, Plan
from autosplit.cli.notes import Detail, show_notes
from autosplit.cli.output import note, note_to_paste, show
from autosplit.common.errors import AutosplitError
from autosplit.common.shell import command_lines, variable_lines


def has_default_context(only: str | None, request: Request) -> bool:
    return only == "split" and request.asked_context is None and request.profile is None


def print_only(only: str, request: Request, result: Plan, detail: Detail) -> NoReturn:
    """The split, the flags of the loader's own program, or a Python program."""
    if only == "flags" and result.split and not result.flags:
        raise AutosplitError(f"{result.loader} has no flags, only a device map. Use --print python or --json.")
    if only != "python" and (miss := miss_without_map(request, result)):
        note("error", miss)
        raise SystemExit(1)
    if not result.split:
        note("error", str(DoesNotFit(result)))
        raise SystemExit(1)
    platform = result._origin.machine.platform
    if only == "python":  # the program sets the variables itself
        show(result.to_python())
        if not result._origin.recipe.folder:
            note("warning", "The weights are not on this machine. Put their folder in place of path/to/model.")
    else:
        if only == "flags":
            print_for_each_shell("flags", command_lines(result.flags, platform))
        else:
            show(result.split)
        note_variables(result.env, platform)
        if result.draft_split:
            note("draft split", result.draft_split)
    if has_default_context(only, request) and detail is not Detail.QUIET:
        note("assumed", f"The context is the loader's default, {result.context:,} tokens. --context sets it.")
    show_notes(result, detail)
    raise SystemExit(0)


def print_for_each_shell(kind: str, texts: Mapping[str, str]) -> None:
    """The first shell's goes to standard output. Where Windows' shells differ, PowerShell's is a note."""
    (_, first), *others = texts.items()
    show(first)
    note_to_paste(kind, dict(others))


def note_variables(variables: Mapping[str, str], platform: str) -> None:
    for name, value in variables.items():
        note_to_paste("set", variable_lines(name, value, platform))
