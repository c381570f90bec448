"""`autosplit doctor`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autosplit.api.result import SCHEMA_VERSION
from autosplit.cli.notes import notes
from autosplit.cli.options import Json, with_options
from autosplit.cli.output import note, show, show_json, wrap
from autosplit.cli.reports import plan_report
from autosplit.common.errors import AutosplitError
from autosplit.common.files import unreadable, user_path
from autosplit.options import Options

if TYPE_CHECKING:
    from autosplit.doctor.finding import Finding

_PLANNING = (
    "loader",
    "gpus",
    "platform",
    "flash_attn",
    "revision",
    "context",
    "cache",
    "batch",
    "chunk",
    "gpu_layers",
    "cpu_moe",
    "override_tensor",
    "ram",
    "draft",
    "mtp",
    "mmproj",
    "llama_cpp",
    "reserve",
    "overhead",
)


@with_options("python", "assume", *_PLANNING)
def doctor(
    options: Options,
    log: Annotated[
        str | None,
        typer.Argument(
            metavar="LOG", help="A failure's log, or - for standard input. By default, this machine is checked."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="With a log: plan it too.")] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Also test peer copies, a CUDA context and pinned memory.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check this machine, or explain a failure's log."""
    if log is not None and probe:
        raise AutosplitError("--probe tests this machine, and does not go with a log. Run the two apart.")
    if log is None and model is not None:
        raise AutosplitError("--model goes with a log. Without one, use `autosplit plan MODEL`.")
    if model is None and (unused := [name for name in _PLANNING if name in options]):
        raise AutosplitError(f"--{unused[0].replace('_', '-')} is for planning, so it needs a log and --model.")
    findings = _examine(options, probe, as_json) if log is None else _explain(log, model, options, as_json)
    has_fault = any(finding.severity == "fault" for finding in findings)
    raise typer.Exit(1 if has_fault else 0)


def _examine(options: Options, probe: bool, as_json: bool) -> Sequence[Finding]:
    from autosplit.doctor.machine import check_machine
    from autosplit.doctor.probes import run_probes
    from autosplit.loaders.software import find_interpreter, find_software

    def announce(step: str) -> None:
        if not as_json:
            note("probe", f"{step}...")

    python = options.get("python")
    checkup = check_machine(find_software(python, options.get("assume")))
    if probe and checkup.machine:
        interpreter = find_interpreter(python) if python else sys.executable
        run_probes(checkup, checkup.machine, interpreter, announce)
    findings = sorted(checkup.findings, key=lambda finding: finding.severity)
    if as_json:
        show_json(_document(findings, checks=checkup.seen))
    else:
        seen = (wrap(text, f"  {name:<15}", " " * 17) for name, text in checkup.seen.items())
        found = _lines(findings) if findings else ["  Nothing is wrong."]
        show("\n".join(["This machine", "", *seen, "", *found]))
    return findings


def _explain(path: str, model: str | None, options: Options, as_json: bool) -> Sequence[Finding]:
    from autosplit.doctor.causes import diagnose
    from autosplit.doctor.evidence import Setting
    from autosplit.doctor.fixes import without_model_advice
    from autosplit.doctor.log_text import LARGEST_LOG, Log, decode
    from autosplit.doctor.with_model import check_options, with_plan

    if path == "-" and sys.stdin.isatty():
        note("doctor", "Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).")
    try:
        with sys.stdin.buffer if path == "-" else user_path(path).open("rb") as file:
            log = Log(decode(file.read(LARGEST_LOG + 1), "The log" if path == "-" else path))
    except OSError as error:
        raise unreadable(path, error) from None
    setting = Setting.read(log)
    findings, plan, why_no_plan = diagnose(log, setting), None, None
    if model is not None:
        check_options(options)
        try:
            findings, plan = with_plan(findings, log, setting, model, options)
        except AutosplitError as error:  # the diagnosis holds without a plan
            why_no_plan = str(error)
        findings = [replace(finding, fix=without_model_advice(finding.fix)) for finding in findings]
    if as_json:
        show_json(_document(findings, plan=plan and plan.to_dict(), why_no_plan=why_no_plan))
    else:
        show("\n".join(_lines(findings) if findings else ["This log shows no failure."]))
        if why_no_plan:
            show("\n" + wrap(f"There is no plan. {why_no_plan}"))
        if plan:
            show(f"\n{plan_report(plan)}\n")
            notes(plan.warnings, plan.assumptions)
    return findings


def _document(findings: Sequence[Finding], **more: Any) -> dict[str, Any]:
    return {"schema_version": SCHEMA_VERSION, "findings": [asdict(finding) for finding in findings], **more}


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    quoted: set[str] = set()
    for number, finding in enumerate(findings, 1):
        if number > 1:
            yield ""
        label = f"{finding.cause} (note)" if finding.severity == "note" else finding.cause
        yield wrap(f"{label}: {finding.summary}", f"{number}. ", "   ")
        yield from (wrap(line, "   > ", "   > ") for line in finding.evidence if line not in quoted)
        yield wrap(f"Fix: {finding.fix}", "   ", "   ")
        quoted.update(finding.evidence)
