"""The commands. Exit status: 0 fits, 1 does not fit, 2 bad input."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

import autosplit
from autosplit.api.inspection import sizes_of_model
from autosplit.api.machines import machine_for
from autosplit.api.result import DoesNotFit
from autosplit.api.verification import not_attempted, run_verification
from autosplit.cli import compare_command, doctor_command, offload_command, profile_commands, reports
from autosplit.cli.notes import Detail, show_notes
from autosplit.cli.options import Json, Model, OptionalModel, Quiet, Save, Verbose, with_options
from autosplit.cli.output import note, show, show_json
from autosplit.cli.plan_command import PRINTABLE, READING, answer, save_if_it_fits, show_plan
from autosplit.common.errors import AutosplitError
from autosplit.common.files import user_path
from autosplit.common.progress import progress_bar
from autosplit.common.text import listed
from autosplit.options import OPTIONS, Options
from autosplit.profiler import read_model
from autosplit.profiler.sources.snapshot import write_snapshot

app = typer.Typer(
    help="Find the GPU split that loads a model the first time and runs it at full context.",
    no_args_is_help=True,
    rich_markup_mode=None,  # its tables cut long option names short
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(profile_commands.app, name="profile")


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
        str | None, typer.Option("--print", metavar="WHAT", help=f"Print only {listed(PRINTABLE, last='or')}.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="HOST", help="Spell it for webui, tabbyapi, llama-server, koboldcpp or llama-cpp-python."
        ),
    ] = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Find the split. With no --context: the model's own, or else the longest that fits."""
    show_plan(options, model, save, only, host, as_json, Detail.of(quiet=quiet, verbose=verbose))


app.command()(compare_command.compare)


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
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Judge a split, and offer the right one. With no --context: the loader's default."""
    detail = Detail.of(quiet=quiet, verbose=verbose)
    with progress_bar(READING) as options["progress"]:
        # Unquoted, "17 24" reaches us as two words.
        result = autosplit.check(model, gpu_split and " ".join([gpu_split, *invocation.args]), **options)
    answer(result, as_json, detail, judged=True, saved_map=gpu_split is None)


@app.command()
@with_options(*(name for name in OPTIONS if name not in ("gpus", "platform")))
def verify(
    options: Options,
    model: OptionalModel = None,
    save: Save = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Load for real, fill the context, and compare with the plan. Later plans use what it measures."""
    detail = Detail.of(quiet=quiet, verbose=verbose)
    if save is not None:
        from autosplit.profiles import path_for

        path_for(save)  # a bad name should not cost a whole load
    try:
        result = run_verification(model, options, lambda phase: None if as_json else note("verify", f"{phase}..."))
    except DoesNotFit as miss:
        result = not_attempted(miss.plan)
    if result.ok:
        save_if_it_fits(save, result.plan)
    elif save is not None:
        note("warning", "The plan failed, so no profile was saved.")
    if as_json:
        show_json(result.to_dict())
    else:
        show((reports.verification_report(result) if result.plan.fits else reports.plan_report(result.plan)) + "\n")
        show_notes(replace(result.plan, warnings=[*result.warnings, *result.plan.warnings]), detail)
    raise typer.Exit(0 if result.ok else 1)


@app.command(context_settings={"allow_interspersed_args": False})
@with_options("gpus", "platform", "assume", *(name for name, option in OPTIONS.items() if option.about_cards))
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="After --, how you start the host.")],
    options: Options,
    fit_context: Annotated[
        bool, typer.Option("--fit-context", help="Shorten a context that does not fit, instead of refusing the load.")
    ] = False,
) -> None:
    """Start text-generation-webui, TabbyAPI, llama-server or vLLM so that the split `auto` works in it."""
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
    with progress_bar(READING) as progress:
        spec = read_model(model, options.get("revision"), progress)
    if save is not None:
        write_snapshot(spec.headers, user_path(save))
    description = sizes_of_model(spec)
    if as_json:
        show_json(description)
    else:
        show(reports.inspection_report(description))
    if save is not None:
        note("saved", save)


@app.command()
@with_options("gpus", "rpc", "platform", "llama_cpp")
def gpus(options: Options, as_json: Json = False) -> None:
    """Show the cards as the loader will see them. --json prints a machine file."""
    if as_json and options.get("rpc"):
        raise AutosplitError(
            "A machine file holds one machine's cards. Run `autosplit gpus --json` there, with no --rpc."
        )
    machine = machine_for(options)
    if as_json:
        from autosplit.hardware.machine_file import machine_document

        show_json(machine_document(machine))
    else:
        show(reports.machine_report(machine))
    for warning in machine.warnings:
        note("warning", warning)


app.command()(doctor_command.doctor)
app.command()(offload_command.offload)
