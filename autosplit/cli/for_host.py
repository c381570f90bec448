"""What `plan --for HOST`, `--print command` and `--print config` show."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

from autosplit.api.result import DoesNotFit
from autosplit.cli import reports
from autosplit.cli.notes import Detail, notes, show_notes
from autosplit.cli.output import lines_to_paste, note, note_to_paste, show, show_json
from autosplit.cli.printing import note_variables, print_for_each_shell, print_only
from autosplit.common.errors import AutosplitError
from autosplit.common.shell import command_lines
from autosplit.hosts.pasting import LLAMA_CPP_PYTHON, LLAMA_SERVER, TABBYAPI, host_named
from autosplit.hosts.pasting.host import Host, Spelling
from autosplit.hosts.pasting.planning import Pasted


def chosen_host(name: str | None, only: str | None) -> Host | None:
    """None leaves the choice to the loader."""
    if name is None:
        return host_named(TABBYAPI) if only == "config" else None
    host = host_named(name)
    if only == "config" and host.name != TABBYAPI:
        raise AutosplitError(f"--print config is TabbyAPI's config.yml. For {host.title}, use --print command.")
    if only == "python" and host.name not in (LLAMA_CPP_PYTHON, LLAMA_SERVER):
        raise AutosplitError(f"--print python has no program for {host.title}. Use --print command, or drop --for.")
    return host


def say_which_host(pasted: Pasted) -> None:
    if not pasted.host.is_loaders_own:
        loader = pasted.request.loader.info.title
        note("note", f"{loader} has no server of its own, so this is for {pasted.host.title}. --for names the host.")


def show_answer(pasted: Pasted, only: str | None, as_json: bool, detail: Detail) -> NoReturn:
    plan, spelling = pasted.plan, pasted.spelling
    if only == "split" and plan.split:
        plan = replace(plan, split=plan.split.replace(",", pasted.host.split_separator))
    if only == "split" or (only == "python" and pasted.host.is_loaders_own):
        print_only(only, pasted.request, plan, detail)
    if as_json:
        show_json(plan.to_dict() | {"for": _for_json(pasted)})
    elif only is None:
        show(_report(pasted) + "\n")
        show_notes(plan, detail)
    elif spelling is None:
        note("error", str(DoesNotFit(plan)))
    else:
        _print(only, spelling)
        show_notes(plan, detail)
    raise SystemExit(0 if plan.fits else 1)


def _report(pasted: Pasted) -> str:
    if (spelling := pasted.spelling) is None:
        return reports.plan_report(pasted.plan)
    lines = [f"  For {pasted.host.title}:", *lines_to_paste(spelling.flags, spelling.platform)]
    return reports.plan_report(replace(pasted.plan, env=spelling.env), settings=lines)


def _print(only: str, spelling: Spelling) -> None:
    if only == "command":
        print_for_each_shell("command", spelling.commands())
    elif only == "flags":
        print_for_each_shell("flags", command_lines(spelling.flags, spelling.platform))
    else:
        show(spelling.config() if only == "config" else spelling.python)
    if only in ("flags", "config"):  # a command and a program have these in them
        note_variables(spelling.env, spelling.platform)
        for download in spelling.downloads:
            note_to_paste("download", command_lines(download, spelling.platform))
    if only != "flags":
        notes(spelling.model_notes, [])


def _for_json(pasted: Pasted) -> dict[str, Any]:
    content: dict[str, Any] = {"name": pasted.host.name, "flags": [], "env": {}, "command": None, "config": None}
    if (spelling := pasted.spelling) is None:
        return content
    notes(spelling.model_notes, [])
    command = next(iter(spelling.commands().values()))
    config = spelling.config() + "\n" if spelling.sections else None
    return content | {"flags": spelling.flags, "env": spelling.env, "command": command, "config": config}
