"""The keywords that a user can give in place of a split's numbers: `auto` and `profile:NAME`."""

from __future__ import annotations

import re

AUTO = "auto"
_WORD = re.compile(r"auto|profile\s*:(.*)", re.IGNORECASE | re.DOTALL)


def word_in(value: object) -> str | None:
    """Return `auto` or `profile:NAME` in its normal spelling, or None if the value is not a split keyword.

    YAML and argparse may have wrapped the keyword in a list of one item.
    """
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and (match := _WORD.fullmatch(value.strip().strip("\"'").strip())):
        return AUTO if match[1] is None else f"profile:{match[1].strip()}"
    return None


def profile_in(word: str) -> str | None:
    """Return the NAME of `profile:NAME`, or None for `auto`."""
    return None if word == AUTO else word.partition(":")[2]


def is_blank(value: object) -> bool:
    return value is None or value in ([], ()) or (isinstance(value, str) and not value.strip())
