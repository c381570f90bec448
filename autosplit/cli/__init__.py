"""The `autosplit` command: options and rendering over the library."""

from __future__ import annotations

import sys

from autosplit.cli.commands import app
from autosplit.cli.output import note
from autosplit.errors import AutosplitError

BAD_INPUT = 2


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="autosplit")
    except AutosplitError as error:
        note("error", str(error))
        sys.exit(BAD_INPUT)
