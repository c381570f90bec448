"""The commands. Exit status: 0 fits, 1 does not fit, 2 bad input."""

from __future__ import annotations

from typing import Annotated

import typer

import autosplit
from autosplit.api.inspection import describe_checkpoint
from autosplit.api.options import Options
from autosplit.api.planning import find_plan
from autosplit.api.result import DoesNotFit, Plan
from autosplit.cli import reports
from autosplit.cli.options import Json, Model, with_options
from autosplit.cli.output import header_progress, note, show, show_json
from autosplit.errors import AutosplitError
from autosplit.files import user_path
from autosplit.hardware import find_machine
from autosplit.profiler import read_checkpoint
from autosplit.profiler.snapshot import write_snapshot
from autosplit.text import listed

app = typer.Typer(
    help="Find the GPU split that loads a model the first time and runs it at full context.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PRINTABLE = ("split", "flags")


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"autosplit {autosplit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
@with_options()
def plan(
    model: Model,
    options: Options,
    only: Annotated[
        str | None, typer.Option("--print", metavar="WHAT", help=f"Print only {listed(_PRINTABLE, last='or')}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the split. With no --context: the model's own, or else the longest that fits."""
    only = only if only is None else only.strip().lower()
    if only is not None and (only not in _PRINTABLE or as_json):
        raise AutosplitError(f"--print takes {listed(_PRINTABLE, last='or')}, and does not go with --json.")
    with header_progress() as options["progress"]:
        # A bare split has nowhere to say which context it was made for.
        result = find_plan(model, options, choose_context=only != "split")
    if only is None:
        _answer(result, as_json, judged=False)
    if result.split:
        show(result.split if only == "split" else " ".join(result.flags))
        if only == "split" and "context" not in options:
            note("assumed", f"The context is the loader's default, {result.context:,} tokens. --context sets it.")
        _notes(result)
    else:
        note("error", str(DoesNotFit(result)))
    raise typer.Exit(0 if result.fits else 1)


@app.command(context_settings={"allow_extra_args": True})
@with_options()
def check(
    invocation: typer.Context,
    model: Model,
    gpu_split: Annotated[
        str, typer.Option("--gpu-split", "--gpu_split", "-gs", metavar="SPLIT", help="The split to judge: 17.2,24.")
    ],
    options: Options,
    as_json: Json = False,
) -> None:
    """Judge a split, and offer the right one. With no --context: the loader's default."""
    with header_progress() as options["progress"]:
        # Unquoted, "17 24" reaches us as two words.
        result = autosplit.check(model, " ".join([gpu_split, *invocation.args]), **options)
    _answer(result, as_json, judged=True)


@app.command()
@with_options("revision")
def inspect(
    model: Model,
    options: Options,
    save: Annotated[str | None, typer.Option(metavar="FILE", help="Write a header snapshot to plan from.")] = None,
    as_json: Json = False,
) -> None:
    """Show a model's per-layer sizes."""
    with header_progress() as progress:
        checkpoint = read_checkpoint(model, options.get("revision"), progress)
    if save is not None:
        write_snapshot(checkpoint.headers, user_path(save))
    description = describe_checkpoint(checkpoint)
    show_json(description) if as_json else show(reports.inspection_report(description))
    if save is not None:
        note("saved", save)


@app.command()
@with_options("gpus", "platform")
def gpus(options: Options, as_json: Json = False) -> None:
    """Show the cards as the loader will see them. --json prints a machine file."""
    machine = find_machine(options.get("gpus"), options.get("platform"))
    if as_json:
        from autosplit.hardware.machine_file import machine_document

        show_json(machine_document(machine))
    else:
        show(reports.machine_report(machine))
    for warning in machine.warnings:
        note("warning", warning)


def _answer(result: Plan, as_json: bool, *, judged: bool) -> None:
    if as_json:
        show_json(result.to_dict())
    else:
        show(reports.plan_report(result, judged=judged) + "\n")
        _notes(result)
    raise typer.Exit(0 if result.fits else 1)


def _notes(result: Plan) -> None:
    for kind, texts in (("warning", result.warnings), ("assumed", result.assumptions)):
        for text in texts:
            note(kind, text)
