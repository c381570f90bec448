"""The shared options and arguments, as typer takes them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from autosplit.options import OPTIONS, table

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, a weights file, a hub id or a header snapshot.")]
OptionalModel = Annotated[
    str | None,
    Argument(
        metavar="MODEL", help="A folder, a weights file, a hub id or a header snapshot. By default, the profile's."
    ),
]
Save = Annotated[str | None, Option(metavar="NAME", help="Save the plan as a profile, for --profile.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no assumptions. Warnings are still shown.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show every assumption, and not just a summary.")]


def _annotation(row: table.Option) -> Any:
    option = Option(*row.spellings, metavar=row.kind.metavar, help=row.help, hidden=not row.help, show_default=False)
    if row.repeats:
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option] if row.kind.metavar else Annotated[bool | None, option]


Command = Callable[..., None]


def with_options(*names: str) -> Callable[[Command], Command]:
    """Give a command the shared options (all, or those named), gathered in its `options` argument."""
    names = names or tuple(OPTIONS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**arguments: Any) -> None:
            options = {name: value for name in names if (value := arguments.pop(name)) is not None}
            command(options=options, **arguments)

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "options"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            *own,
            *(inspect.Parameter(n, keyword, default=None, annotation=_annotation(OPTIONS[n])) for n in names),
        ]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathered

    return decorate
