"""Writing to a terminal, a pipe or a Windows console."""

from __future__ import annotations

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, TextIO

from autosplit.common.text import printable

WIDTH, BROKEN_PIPE = 80, 141
_PLAIN = str.maketrans("·█▓▒░", ".#=+-")


def wrap(text: str, first: str = "", rest: str = "") -> str:
    """Wrap text without breaking paths or flags, so that they can be copied."""
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def continued(line: str) -> Iterator[str]:
    """Break a long command into lines that end in a backslash, which both Python and the shell accept.

    A flag stays on the same line as its values.
    """
    first, *pieces = re.split(r" (?=-)|(?<=,) ", line)
    current = f"  {first}"
    for piece in pieces:
        if len(current) + len(piece) + 3 > WIDTH:
            yield f"{current} \\"
            current = " " * 5
        current += f" {piece}"
    yield current


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "ascii"
    text = printable(text)
    if not encoding.lower().startswith("utf"):
        text = text.replace(" · ", " | ").translate(_PLAIN)
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # typer would make it status 1, which means "does not fit"
        discard_output()
        sys.exit(BROKEN_PIPE)


def discard_output() -> None:
    """Redirect standard output to the null device, so that Python's flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def note(kind: str, text: str) -> None:
    """Logs get each message on one line; only a terminal gets it wrapped."""
    lines = f"{kind}: {text}".split("\n")
    if sys.stderr.isatty():
        lines = [wrap(line, rest="  ") for line in lines]
    show("\n".join(lines), sys.stderr)


def show_json(content: dict[str, Any]) -> None:
    show(json.dumps(content, indent=2))
