"""Splits as people type them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from autosplit.errors import AutosplitError
from autosplit.units import GIB, parse_size

_SUSPICIOUS_GIB = 1000


class Split(NamedTuple):
    numbers: tuple[float, ...]  # GiB
    text: str  # as the loaders take it
    warnings: tuple[str, ...]


def parse_split(given: str | float | Sequence[float | str], cards: int) -> Split:
    typed = given.strip() if isinstance(given, str) else None
    if typed is None:
        words = [str(number) for number in (given if isinstance(given, Sequence) else [given])]
    else:
        words = _words(typed)
    if not words or words == ["auto"]:
        raise AutosplitError("--gpu-split needs numbers, such as 17.2,24. To have them found, use `autosplit plan`.")
    numbers = tuple(_number(word) for word in words)
    text = ",".join(f"{number:.9f}".rstrip("0").rstrip(".") for number in numbers)
    _question(words, text, cards)

    warnings = []
    if typed is not None and not _loader_reads(typed):
        warnings.append(f"The loader would fail on the spelling {typed!r}. Give it {text}: plain numbers and commas.")
    if max(numbers) >= _SUSPICIOUS_GIB:
        warnings.append(f"The loader reads {max(numbers):g} as GB, not MB.")
    return Split(numbers, text, tuple(warnings))


def _words(typed: str) -> list[str]:
    text = re.sub(r"[\[\](){}\"']", " ", typed.lower()).replace("\uff0c", ",")
    text = re.sub(r"\s+(?=[a-z])", "", text)  # "17 GB"
    if ";" in text:  # then a comma is a decimal point
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    if re.search(r"(^|[,;])\s*[,;]", text):
        raise AutosplitError(f"--gpu-split {typed!r} has an empty place. Write 0 for a card that should stay unused.")
    return re.findall(r"[^\s,;]+", text)


def _number(word: str) -> float:
    size = parse_size(word, "--gpu-split", largest_bare=float("inf"))
    return size / GIB if word[-1].isalpha() else float(word)


def _question(words: list[str], text: str, cards: int) -> None:
    whole = all(word.isdecimal() for word in words)
    distinct = len(set(words)) == len(words)
    if whole and distinct and (len(words) > 1 or words == ["0"]) and max(map(int, words)) < max(cards, len(words)):
        raise AutosplitError(
            f"--gpu-split {text} looks like device numbers, but a split is the GB to use on each card, like 17.2,24. "
            f"To choose cards, set CUDA_VISIBLE_DEVICES={text}. If you do mean sizes, write {text}.0."
        )
    if len(words) <= cards:
        return
    guess, surplus = [words[0]], len(words) - cards
    for word in words[1:]:
        if surplus and guess[-1].isdecimal() and word in list("123456789"):
            guess[-1] += f".{word}"
            surplus -= 1
        else:
            guess.append(word)
    fix = "Give one number for each card." if surplus else f"Did you mean {','.join(guess)}? Decimals take a point."
    raise AutosplitError(f"--gpu-split {text} has {len(words)} numbers for {cards} card{'s' * (cards > 1)}. {fix}")


def _loader_reads(typed: str) -> bool:
    """Both loaders and the web UI call float() on each piece between commas."""
    try:
        return bool([float(piece) for piece in typed.split(",")])
    except ValueError:
        return False
