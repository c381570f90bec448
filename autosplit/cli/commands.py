"""The commands. Exit status: 0 fits, 1 does not fit, 2 bad input."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

import autosplit
from autosplit.api.inspection import describe_checkpoint
from autosplit.api.job import Job
from autosplit.api.options import Options
from autosplit.api.planning import miss_without_map, plan_job
from autosplit.api.result import DoesNotFit, Plan
from autosplit.api.verification import not_attempted, run_verification
from autosplit.cli import doctor_command, offload_command, profile_commands, quant_list, reports
from autosplit.cli.options import SHARED, Json, Model, OptionalModel, Save, with_options
from autosplit.cli.output import note, show, show_json
from autosplit.errors import AutosplitError
from autosplit.files import user_path
from autosplit.hardware import find_machine
from autosplit.profiler import read_checkpoint
from autosplit.profiler.quants import SeveralQuants
from autosplit.profiler.snapshot import write_snapshot
from autosplit.progress import progress_bar
from autosplit.text import listed

app = typer.Typer(
    help="Find the GPU split that loads a model the first time and runs it at full context.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(profile_commands.app, name="profile")
_PRINTABLE = ("split", "flags", "python")
_READING = "Reading headers"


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
    options: Options,
    model: OptionalModel = None,
    save: Save = None,
    only: Annotated[
        str | None, typer.Option("--print", metavar="WHAT", help=f"Print only {listed(_PRINTABLE, last='or')}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the split. With no --context: the model's own, or else the longest that fits."""
    only = only if only is None else only.strip().lower()
    if only is not None and (only not in _PRINTABLE or as_json):
        raise AutosplitError(f"--print takes {listed(_PRINTABLE, last='or')}, and does not go with --json.")
    with progress_bar(_READING) as options["progress"]:
        # A bare split has nowhere to say which context it was made for.
        try:
            job = Job.prepare(model, options)
        except SeveralQuants as several:
            if only or save is not None:
                raise
            quant_list.show_quants(several, options, as_json)
        result = plan_job(job, choose_context=only != "split")
    _save(save, result)
    if only is None:
        _answer(result, as_json, judged=False)
    if only == "flags" and result.split and not result.flags:
        raise AutosplitError(f"{result.loader} has no flags, only a device map. Use --print python or --json.")
    if only != "python" and (miss := miss_without_map(job, result)):
        note("error", miss)
        raise typer.Exit(1)
    if result.split:
        show({"split": result.split, "flags": " ".join(result.flags)}.get(only or "") or result.to_python())
        if only == "python" and not result._origin.recipe.folder:
            note("warning", "The weights are not on this machine. Put their folder in place of path/to/model.")
        if only in ("split", "flags") and result.draft_split:
            note("draft split", result.draft_split)
        if only == "split" and not {"context", "profile"} & set(options):
            note("assumed", f"The context is the loader's default, {result.context:,} tokens. --context sets it.")
        _notes(result)
    else:
        note("error", str(DoesNotFit(result)))
    raise typer.Exit(0 if result.fits else 1)


@app.command(context_settings={"allow_extra_args": True})
@with_options()
def check(
    invocation: typer.Context,
    options: Options,
    model: OptionalModel = None,
    gpu_split: Annotated[
        str | None,
        typer.Option(
            "--gpu-split",
            "--gpu_split",
            "-gs",
            "--max-memory",
            "--tensor-split",
            "-ts",
            metavar="SPLIT",
            help="The split to judge: 17.2,24. Or a max_memory: 24000MB,24000MB.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge a split, and offer the right one. With no --context: the loader's default."""
    with progress_bar(_READING) as options["progress"]:
        # Unquoted, "17 24" reaches us as two words.
        result = autosplit.check(model, gpu_split and " ".join([gpu_split, *invocation.args]), **options)
    _answer(result, as_json, judged=True, saved_map=gpu_split is None)


@app.command()
@with_options(*(name for name in SHARED if name not in ("gpus", "platform")))
def verify(options: Options, model: OptionalModel = None, save: Save = None, as_json: Json = False) -> None:
    """Load for real, fill the context, and compare with the plan. Later plans use what it measures."""
    if save is not None:
        from autosplit.profiles import path_for

        path_for(save)  # a bad name should not cost a whole load
    try:
        result = run_verification(model, options, lambda phase: None if as_json else note("verify", f"{phase}..."))
    except DoesNotFit as miss:
        result = not_attempted(miss.plan)
    if result.ok:
        _save(save, result.plan)
    elif save is not None:
        note("warning", "The plan failed, so no profile was saved.")
    if as_json:
        show_json(result.to_dict())
    else:
        show((reports.verification_report(result) if result.plan.fits else reports.plan_report(result.plan)) + "\n")
        _notes(replace(result.plan, warnings=[*result.warnings, *result.plan.warnings]))
    raise typer.Exit(0 if result.ok else 1)


@app.command(context_settings={"allow_interspersed_args": False})
@with_options("gpus", "platform", "assume", "peer_fix", "reserve", "reserve_last", "overhead", "strategy")
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="How you start the host.")],
    options: Options,
    fit_context: Annotated[
        bool, typer.Option("--fit-context", help="Shorten a context that does not fit, instead of refusing the load.")
    ] = False,
) -> None:
    """Start text-generation-webui, TabbyAPI or llama-server so that the split `auto` works in it."""
    from autosplit.hosts import launch

    raise typer.Exit(launch.run(command, options, lambda doubt: note("autosplit", doubt), fit_context=fit_context))


@app.command()
@with_options("revision")
def inspect(
    model: Model,
    options: Options,
    save: Annotated[str | None, typer.Option(metavar="FILE", help="Write a header snapshot to plan from.")] = None,
    as_json: Json = False,
) -> None:
    """Show a model's per-layer sizes."""
    with progress_bar(_READING) as progress:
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


app.command()(doctor_command.doctor)
app.command()(offload_command.offload)


def _save(name: str | None, result: Plan) -> None:
    if name is not None and result.fits:
        note("saved", str(autosplit.save_profile(name, result)))
    elif name is not None:
        note("warning", "Nothing fits, so no profile was saved.")


def _answer(result: Plan, as_json: bool, *, judged: bool, saved_map: bool = False) -> None:
    if as_json:
        show_json(result.to_dict())
    else:
        show(reports.plan_report(result, judged=judged and not (saved_map and result.device_map)) + "\n")
        _notes(result)
    raise typer.Exit(0 if result.fits else 1)


def _notes(result: Plan) -> None:
    reports.notes(result.warnings, result.assumptions)
