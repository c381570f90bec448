"""The `autosplit` command: options and rendering over the library."""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from itertools import takewhile
from typing import NoReturn

from autosplit.cli.output import note, show_json
from autosplit.cli.streams import guarded_streams
from autosplit.common.errors import AutosplitError, Unsupported

BAD_INPUT, INTERRUPTED = 2, 130
_SYSTEM_FIX = "Check the permissions and the free space there."
_OBJECTS_PER_COLLECTION = 200_000  # importing and planning make many objects, and hardly any cycles


@guarded_streams()
def main(args: list[str] | None = None) -> None:
    if args is None:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    words = sys.argv[1:] if args is None else args
    try:
        _dispatch(words)
    except SystemExit:
        _warn_of_second_gpus(words)
        raise
    except AutosplitError as error:
        _warn_of_second_gpus(words)
        _fail("unsupported" if isinstance(error, Unsupported) else "bad_input", str(error), words)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except MemoryError:
        _fail("system", "autosplit ran out of system RAM. Free some, or raise this process's limit.", words)
    except OSError as error:  # such as a full disk, or a folder that may not be entered
        where = f": {error.filename}" if error.filename else ""
        _fail("system", f"{error.strerror or error}{where}. {_SYSTEM_FIX}", words)
    finally:
        if args is None:
            gc.freeze()  # skips garbage collection at exit, which saves time


def _fail(kind: str, message: str, words: list[str]) -> NoReturn:
    note("error", message)
    if "--json" in _own_flags(words):
        with suppress(AutosplitError):  # the error may be that the output cannot be written
            show_json({"error": {"kind": kind, "message": message}})
    sys.exit(BAD_INPUT)


def _own_flags(words: list[str]) -> list[str]:
    """Without the command that `run` starts."""
    return [word.partition("=")[0] for word in takewhile(lambda word: word != "--", words)]


def _warn_of_second_gpus(words: list[str]) -> None:
    if _own_flags(words).count("--gpus") > 1:
        note("warning", "Only the last --gpus counted. List all cards in one, as in --gpus 4090,3060.")


def _dispatch(words: list[str]) -> None:
    from autosplit.cli.plan_command import plain_arguments, show_plan

    if words[:1] == ["plan"] and (arguments := plain_arguments(words[1:])):
        show_plan(**arguments)
    from autosplit.cli.commands import app

    if "--json" not in _own_flags(words):
        app(words, prog_name="autosplit")
    try:
        sys.exit(app(words, prog_name="autosplit", standalone_mode=False) or 0)
    except Exception as error:  # a mistake in the flags, for which typer's releases share no class
        if hasattr(error, "format_message"):
            raise AutosplitError(error.format_message()) from None
        raise
