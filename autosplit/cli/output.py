"""Writing to a terminal, a pipe or a Windows console."""

from __future__ import annotations

import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

from autosplit.common.shell import ANY_SHELL, command_lines, is_for_windows, posix_word, variable_lines
from autosplit.common.text import printable

WIDTH = 80
# What stays on one line: all up to a space that is outside quotes, and before a flag or after a comma.
_PIECE = re.compile(r"""(?:'[^']*'|"[^"]*"|[^ ]|(?<!,) (?!-))+""")
_SEPARATOR = re.compile(r"(?<! ) · ")  # in a title. In the bars' legend the dot has two spaces before it
_PLAIN = str.maketrans("·█▓▒░", ".#=+-")


def wrap(text: str, first: str = "", rest: str = "") -> str:
    """Wrap text without breaking paths or flags, so that they can be copied."""
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def continued(line: str, platform: str | None = None, indent: str = "  ") -> Iterator[str]:
    """Break a long command into lines that end in a backslash, which both Python and a POSIX shell accept.

    A flag stays on the same line as its values. Windows' shells share no such mark, so there the line stays whole.
    """
    return iter([f"{indent}{line}"]) if is_for_windows(platform) else _in_pieces(line, indent)


def _in_pieces(line: str, indent: str) -> Iterator[str]:
    first, *pieces = _PIECE.findall(line) or [""]
    current = f"{indent}{first}"
    for piece in pieces:
        if len(current) + len(piece) + 3 > WIDTH:
            yield f"{current} \\"
            current = f"{indent}   "
        current += f" {piece}"
    yield current


def lines_to_paste(words: Iterable[str], platform: str | None = None, indent: str = "  ") -> Iterator[str]:
    """A command or its flags, for a report. Where the shells differ, each line has a heading."""
    for shell, line in command_lines(words, platform).items():
        if shell != ANY_SHELL:
            yield f"{indent}In {shell}:"
        yield from continued(line, platform, indent)


def shell_command_to_paste(variables: Mapping[str, str], words: Iterable[str]) -> Iterator[str]:
    """For a program that runs only on Linux, so always in a POSIX shell."""
    yield from (f"  {name}={posix_word(value)} \\" for name, value in variables.items())
    yield from _in_pieces(" ".join(map(posix_word, words)), "  ")


def variables_to_paste(variables: Mapping[str, str], platform: str) -> Iterator[str]:
    """Likewise for environment variables."""
    spelled = [variable_lines(name, value, platform) for name, value in variables.items()]
    for shell in spelled[0] if spelled else ():
        if shell != ANY_SHELL:
            yield f"  In {shell}:"
        yield from (f"  {lines[shell]}" for lines in spelled)


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "ascii"
    text = printable(text)
    if not encoding.lower().startswith("utf"):
        text = _SEPARATOR.sub(" | ", text).translate(_PLAIN)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def note(kind: str, text: str) -> None:
    """Logs get each message on one line; only a terminal gets it wrapped."""
    lines = f"{kind}: {text}".split("\n")
    if sys.stderr.isatty():
        lines = [wrap(line, rest="  ") for line in lines]
    show("\n".join(lines), sys.stderr)


def note_to_paste(kind: str, lines: Mapping[str, str]) -> None:
    """A note for each shell's line. It is never wrapped."""
    for shell, line in lines.items():
        show(f"{kind}: {line}" if shell == ANY_SHELL else f"{kind} in {shell}: {line}", sys.stderr)


def show_json(content: dict[str, Any]) -> None:
    show(json.dumps(content, indent=2))
