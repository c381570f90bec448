"""A log as people paste it, made searchable.

Terminals and chats wrap lines anywhere, even inside a word. So all white space is taken out and the rest put in lower
case, and patterns are written for that: "outofmemory".
"""

from __future__ import annotations

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from autosplit.common.errors import AutosplitError

LARGEST_LOG = 8 * 2**20
_LONGEST_QUOTE = 300
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|\\u001b|\^\[|←|␛|\ufffd)\[[\d;?]{0,40}[A-Za-z]|\[\d{1,2}(?:;\d{1,3}){0,8}m")
_TIME = r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[ T])?\d\d:\d\d:\d\d[\d.,:+Z-]{0,16}\]?"
_LEVEL = r"\[?(?:ERROR|WARNING|INFO|DEBUG|CRITICAL)\]?:?"
# What may precede a line: quote marks, a Docker service's name, a torchrun rank, and a logger's time and level.
_PREFIX = re.compile(
    rf"^[ \t>]{{0,40}}(?:[\w.-]{{1,60}} {{1,9}}\| )?(?:\[rank\d+\]: ?)?(?:{_TIME} {{0,9}}\|? {{0,2}}(?:{_LEVEL})?)?",
    re.MULTILINE,
)
_DECORATION = str.maketrans(dict.fromkeys("│┃╭╮╰╯─━❱`\u200b\ufeff\x00", " ") | dict.fromkeys("“”", '"') | {"\\": "/"})


def decode(data: bytes, source: object) -> str:
    """Decode UTF-8 or UTF-16. PowerShell's '>' writes UTF-16, and a pipe can lose its byte-order mark."""
    if len(data) > LARGEST_LOG:
        raise AutosplitError(f"{source} is over {LARGEST_LOG >> 20} MiB. Give only its end, as with `tail -n 2000`.")
    start = data[:2000]
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif start.count(0) > len(start) / 4:
        text = data.decode("utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be", "replace")
    else:
        text = data.decode("utf-8-sig", "replace")
    if not text.strip("\0 \t\r\n"):
        raise AutosplitError(f"{source} is empty. Errors go to standard error, so save a log with `> log.txt 2>&1`.")
    sample = text[:2000]
    unprintable = sum(char == "\ufffd" or (char < " " and char not in "\t\r\n\x1b\b") for char in sample)
    if unprintable > len(sample) / 5:
        raise AutosplitError(f"{source} is not text. Give the log of the failure; a model goes with --model.")
    return text


class Log:
    def __init__(self, text: str) -> None:
        text = _COLOUR.sub("", text).replace('\\"', '"').replace("&quot;", '"').replace("&gt;", ">")
        text = re.sub(r"\r\n?|(?:\\r)?\\n(?=[ A-Z]|torch|safetensors)", "\n", text)  # also as JSON escapes them
        self.text = _PREFIX.sub("", text).translate(_DECORATION)
        self._words = self.text.split()
        lowered = [word.lower() for word in self._words]
        self.squeezed = "".join(lowered)
        self._starts = [0, *accumulate(map(len, lowered))]

    def find(self, pattern: str, start: int = 0, stop: int | None = None) -> re.Match[str] | None:
        return next(self.find_all(pattern, start, stop), None)

    def find_all(self, pattern: str, start: int = 0, stop: int | None = None) -> Iterator[re.Match[str]]:
        return re.compile(pattern, re.ASCII).finditer(
            self.squeezed, max(0, start), len(self.squeezed) if stop is None else stop
        )

    def quote(self, start: int, stop: int) -> str:
        """Return the original words that cover this span of `squeezed`."""
        first, last = (bisect_right(self._starts, position) - 1 for position in (start, stop - 1))
        words = " ".join(self._words[first : last + 1])
        return words if len(words) <= _LONGEST_QUOTE else words[: _LONGEST_QUOTE - 3] + "..."
