"""Words as this system's shell takes them."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable


def command_line(words: Iterable[str]) -> str:
    if sys.platform == "win32":
        # cmd and PowerShell both take double quotes, and neither leaves such characters alone outside them.
        return " ".join(f'"{word}"' if set(word) & set(" \t&|<>^();") else word for word in words)
    return shlex.join(words)
