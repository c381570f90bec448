"""The `autosplit` command: options and rendering over the library."""

from __future__ import annotations

import gc
import os
import sys

from autosplit.errors import AutosplitError

BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141
_OBJECTS_PER_COLLECTION = 200_000  # importing and planning make many objects, and hardly any cycles


def main(args: list[str] | None = None) -> None:
    if args is None:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        _dispatch(args)
    except AutosplitError as error:
        from autosplit.cli.output import note

        note("error", str(error))
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
        sys.exit(BROKEN_PIPE)
    finally:
        if args is None:
            gc.freeze()  # spares the collections at exit


def _dispatch(args: list[str] | None) -> None:
    from autosplit.cli.plan_command import plain_arguments, show_plan

    words = sys.argv[1:] if args is None else args
    if words[:1] == ["plan"] and (arguments := plain_arguments(words[1:])):
        show_plan(**arguments)
    from autosplit.cli.commands import app

    app(args, prog_name="autosplit")
