"""`autosplit offload`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autosplit.cli.notes import notes
from autosplit.cli.options import Json, with_options
from autosplit.cli.output import continued, show, show_json, wrap
from autosplit.cli.reports import remedy_lines, table, title
from autosplit.common.units import GIB, format_size, parse_count
from autosplit.hardware.host import parse_platform
from autosplit.options import Options

if TYPE_CHECKING:
    from autosplit.offload import Offload

_COUNTS = ("context", "chunk", "batch", "prompt_len", "gen_len")


def _own(engines: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    """Make an option that only some engines take. Its help text starts with their names."""
    return typer.Option(metavar=metavar, help=f"{engines}: {text}", **more)


@with_options("gpus", "platform", "pinned_limit", "reserve", "overhead", "revision")
def offload(
    system: Annotated[str, typer.Argument(metavar="SYSTEM", help="flexgen, mixtral-offloading or mlc.")],
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As for plan, or a name: opt-30b, mixtral-8x7b.")],
    options: Options,
    context: Annotated[str | None, _own("mlc, mixtral-offloading", "the longest text.", "TOKENS")] = None,
    chunk: Annotated[str | None, _own("mlc", "the prefill chunk.", "TOKENS")] = None,
    quantization: Annotated[str | None, _own("mlc", "such as q4f16_1. By default, the best that fits.", "NAME")] = None,
    offload_per_layer: Annotated[int | None, _own("mixtral-offloading", "a value to judge.", "N", min=0)] = None,
    percent: Annotated[str | None, _own("flexgen", "six shares to judge, in quotes.", "SHARES")] = None,
    batch: Annotated[str | None, _own("flexgen", "its --gpu-batch-size. 4 by default.", "N")] = None,
    prompt_len: Annotated[str | None, _own("flexgen", "512 by default.", "TOKENS")] = None,
    gen_len: Annotated[str | None, _own("flexgen", "32 by default.", "TOKENS")] = None,
    compress_weight: Annotated[bool | None, _own("flexgen", "4-bit weights.", show_default=False)] = None,
    compress_cache: Annotated[bool | None, _own("flexgen", "a 4-bit cache.", show_default=False)] = None,
    copy_threads: Annotated[int | None, _own("flexgen", "if you edit its 4.", "N", min=0, max=64)] = None,
    as_json: Json = False,
) -> None:
    """Find the settings for an engine that uses one card and the host's memory."""
    given = dict(locals())
    from autosplit.offload import ENGINES, plan_offload

    names = {name for engine in ENGINES.values() for name in engine.options if given[name] is not None}
    choices = {
        name: parse_count(given[name], "--" + name.replace("_", "-")) if name in _COUNTS else given[name]
        for name in names
    }
    result = plan_offload(system, model, options, choices)
    if as_json:
        show_json(result.to_dict())
    else:
        platform = parse_platform(named) if (named := options.get("platform")) else None
        show("\n".join(_lines(result, ENGINES[result.system].title, platform)) + "\n")
        notes(result.warnings, result.assumptions)
    raise typer.Exit(0 if result.fits else 1)


def _lines(result: Offload, engine: str, platform: str | None) -> Iterator[str]:
    yield from (title(result.model, engine, result.gpu), "")
    if result.fits:
        for line in result.lines:
            yield from continued(line, platform)
    else:
        closest = ", ".join(f"{name}={value}" for name, value in list(result.settings.items())[:1])
        yield wrap(f"No setting works. The closest has {closest}. {result.problem}", "  ", "  ")
    limit = "no limit known" if result.pinned_limit_bytes is None else f"of {format_size(result.pinned_limit_bytes)}"
    rows = [
        ["Memory", "GiB", ""],
        ["On the GPU, with CUDA", _gib(result.gpu_bytes), f"of {format_size(result.gpu_available_bytes)}"],
    ]
    if result.pinned_bytes:
        rows.append(["Pinned in system RAM", _gib(result.pinned_bytes), limit])
    if result.host_bytes:
        rows.append(["In system RAM, in all", _gib(result.host_bytes), ""])
    rows += [["The parts, wherever they lie", "", ""]]
    rows += [[f"  {name}", _gib(size), ""] for name, size in result.sizes.items() if size]
    yield from ("", *(line.rstrip() for line in table(rows, left=1)))
    yield from remedy_lines(result.remedies)


def _gib(size: int) -> str:
    return f"{size / GIB:.3f}"
