"""Parsing splits as people type them, with errors and warnings for the usual mistakes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autosplit.common.errors import AutosplitError
from autosplit.common.units import GIB, MIB, parse_size

_SUSPICIOUS_GIB = 1000
_DECIMAL_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?)\s*([KMGkmg])([Bb])", re.ASCII)


class Split(NamedTuple):
    numbers: tuple[float, ...]  # GiB
    text: str  # as the loaders take it
    warnings: tuple[str, ...]


Given = str | float | Sequence[float | str] | Mapping[int | str, float | str]


def parse_max_memory(given: Given, cards: int) -> Split:
    """Parse sizes as accelerate's convert_file_size_to_int does. Small bare numbers are GiB, as in the web UI."""
    if isinstance(given, str) and ":" in given:
        pairs = re.findall(r"(?:cuda:)?(\w+)\s*:\s*([^,;}]+)", re.sub(r"[\"']", "", given))
        given = {key: value.strip() for key, value in pairs}
    warnings = []
    if isinstance(given, Mapping):
        by_card = {str(key): value for key, value in given.items()}
        if unknown_devices := by_card.keys() - {*map(str, range(cards)), "cpu", "disk"}:
            raise AutosplitError(
                f"max_memory names the device {min(unknown_devices)}, and there are {cards} card(s), from 0."
            )
        if "cpu" in by_card:
            warnings.append("With room on the CPU, weights that do not fit go there without an error.")
        given = [by_card.get(str(card), "0GiB") for card in range(cards)]
    words: Sequence[float | str]
    if isinstance(given, str):
        words = _words(given.strip(), lowercase=False)
    elif isinstance(given, Sequence):
        words = given
    else:
        words = [given]
    numbers = []
    for word in map(str, words):
        if word.strip().isdecimal() and len(word) < 20 and int(word) >= MIB:
            word = f"{word}B"
        elif match := _DECIMAL_SIZE.fullmatch(word.strip()):
            size = float(match[1]) * 1000 ** ("KMG".index(match[2].upper()) + 1)
            unit = "a decimal size"
            if match[3] == "b":
                size /= 8
                unit = "bits"
            warnings.append(f"The loader reads {word} as {unit}: {size / GIB:.2f} GiB. Its binary units end in iB.")
            word = f"{round(size)}B"
        elif re.fullmatch(r"[\d.]+\s*([kmgt]|ti?b)", word.strip().lower()):
            warnings.append(f"The loader would fail on the spelling {word!r}. Write the unit as GiB or MiB.")
        numbers.append(word)
    split = parse_split(numbers, cards)
    return split._replace(warnings=(*dict.fromkeys(warnings), *split.warnings))


def parse_split(given: Given, cards: int | None, *, shares: bool = False) -> Split:
    """Parse a list of sizes in GiB or, with `shares`, of proportions that have no unit.

    If `cards` is None, there are assumed to be as many cards as numbers.
    """
    if isinstance(given, Mapping):
        raise AutosplitError("This loader's split is a list of numbers, such as 17.2,24, not a max_memory.")
    typed = given.strip() if isinstance(given, str) else None
    if typed is None:
        words = [str(number) for number in (given if isinstance(given, Sequence) else [given])]
    else:
        words = _words(typed)
    if not words or words == ["auto"]:
        raise AutosplitError("--gpu-split needs numbers, such as 17.2,24. To have them found, use `autosplit plan`.")
    numbers = tuple(_number(word) for word in words)
    text = ",".join(f"{number:.9f}".rstrip("0").rstrip(".") for number in numbers)
    if not shares:
        _reject_device_numbers(words, text, cards or len(words))
    _reject_extra_numbers(words, text, cards or len(words))

    warnings = []
    if typed is not None and not _loader_reads(typed):
        warnings.append(f"The loader would fail on the spelling {typed!r}. Give it {text}: plain numbers and commas.")
    if max(numbers) >= _SUSPICIOUS_GIB and not shares:
        warnings.append(f"The loader reads {max(numbers):g} as GB, not MB.")
    return Split(numbers, text, tuple(warnings))


def _words(typed: str, *, lowercase: bool = True) -> list[str]:
    text = re.sub(r"[\[\](){}\"']", " ", typed.lower() if lowercase else typed).replace("\uff0c", ",")
    text = re.sub(r"\s+(?=[a-zA-Z])", "", text)  # "17 GB"
    if ";" in text:  # then a comma is a decimal point
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    if re.search(r"(^|[,;])\s*[,;]", text):
        raise AutosplitError(f"--gpu-split {typed!r} has an empty place. Write 0 for a card that should stay unused.")
    return re.findall(r"[^\s,;]+", text)


def _number(word: str) -> float:
    size = parse_size(word, "--gpu-split", largest_bare=float("inf"))
    return size / GIB if word[-1].isalpha() else float(word)


def _reject_device_numbers(words: list[str], text: str, cards: int) -> None:
    whole = all(word.isdecimal() for word in words)
    distinct = len(set(words)) == len(words)
    if whole and distinct and (len(words) > 1 or words == ["0"]) and max(map(int, words)) < max(cards, len(words)):
        raise AutosplitError(
            f"--gpu-split {text} looks like device numbers, but a split is the GB to use on each card, like 17.2,24. "
            f"To choose cards, set CUDA_VISIBLE_DEVICES={text}. If you do mean sizes, write {text}.0."
        )


def _reject_extra_numbers(words: list[str], text: str, cards: int) -> None:
    if len(words) <= cards:
        return
    # The user may have typed decimal commas, as in 17,2,24 for 17.2,24.
    guess, surplus = [words[0]], len(words) - cards
    for word in words[1:]:
        if surplus and guess[-1].isdecimal() and word in list("123456789"):
            guess[-1] += f".{word}"
            surplus -= 1
        else:
            guess.append(word)
    fix = "Give one number for each card." if surplus else f"Did you mean {','.join(guess)}? Decimals take a point."
    noun = "cards" if cards > 1 else "card"
    raise AutosplitError(f"--gpu-split {text} has {len(words)} numbers for {cards} {noun}. {fix}")


def _loader_reads(typed: str) -> bool:
    """Whether the ExLlamas and the web UI accept this spelling. They call float() on each piece between commas."""
    try:
        return bool([float(piece) for piece in typed.split(",")])
    except ValueError:
        return False
