"""From an option's value as people type it to a checked one. Each parser also gets the flag, for its messages."""

from __future__ import annotations

import re
from collections.abc import Sequence

from autosplit.common.errors import AutosplitError
from autosplit.common.split_words import AUTO
from autosplit.common.text import listed
from autosplit.common.units import MIB, THOUSANDS, parse_count, parse_size

Size = str | int | float

ALL_LAYERS = 9999
_FASTEST_RAM = 1500  # GB/s. A larger number is the speed of a module, such as 3200
STRATEGIES = ("balanced", "speed", "spread")


def count(value: object, flag: str) -> int:
    return parse_count(str(value), flag)


def card_number(value: object, flag: str) -> int:
    if not (match := re.fullmatch(r"(?:gpu|cuda)?[ :]?(\d{1,3})", str(value).strip().lower(), re.ASCII)):
        raise AutosplitError(f"{flag} takes one card's number, such as 0, not {value!r}. `autosplit gpus` lists them.")
    return int(match[1])


def bandwidth(value: object, flag: str) -> int:
    """In GB/s."""
    match = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?(?:gb(?:/s|ps)?)?", str(value).strip().lower(), re.ASCII)
    if not match or not 1 <= float(match[1]) <= _FASTEST_RAM:
        raise AutosplitError(
            f"{flag} takes GB/s, not {value!r}. That is MT/s x channels x 0.008: 96 for two channels of DDR5-6000."
        )
    return round(float(match[1]))


def layers_or_auto(value: object, flag: str) -> int | str:
    text = str(value).strip().lower()
    if text == AUTO:
        return AUTO
    if text in ("all", "-1", "true"):
        return ALL_LAYERS
    if text in ("false", "none"):
        return 0
    if not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise AutosplitError(f"{flag} takes a number of layers, all or auto, not {value!r}.")
    return min(int(text), ALL_LAYERS)


def layers_or_all(value: object, flag: str) -> int | str | None:
    """None for all."""
    number = layers_or_auto(value, flag)
    return None if number == ALL_LAYERS else number


def switch(value: object, flag: str) -> bool:
    return bool(value)


def strategy(value: str, flag: str) -> str | None:
    name = value.strip().lower()
    if value and name not in STRATEGIES:
        raise AutosplitError(f"{flag} takes {listed(STRATEGIES, last='or')}, not {value!r}.")
    return name or None


def peer_fix(value: object, flag: str) -> bool | None:
    """None for 'auto'."""
    if value not in ("auto", True, False):
        raise AutosplitError(f"peer_fix takes 'auto', True or False, not {value!r}.")
    return None if value == "auto" else bool(value)


def size(value: Size, flag: str) -> int:
    return parse_size(_size_word(value or 0), flag)


def size_for_each_card(value: Size | Sequence[Size], flag: str, cards: int) -> list[int]:
    sizes = [parse_size(word, flag) for word in size_words_for(value, flag, cards)]
    if len(sizes) not in (1, cards):
        raise AutosplitError(f"{flag} has {len(sizes)} sizes for {cards} card(s). Give one, or one for each card.")
    return sizes if len(sizes) == cards else sizes * cards


def size_words_for(value: Size | Sequence[Size], flag: str, cards: int) -> list[str]:
    """A comma may separate sizes, thousands or decimals. Where more than one of these makes sense, we ask."""
    if not isinstance(value, str):
        return size_words(value)
    text = value.strip("[]() ")
    if ";" in text:  # then no comma separates sizes
        return [word.strip() for word in text.split(";")]
    words = size_words(text)
    joined = size_words(re.sub(THOUSANDS, lambda size: re.sub("[, ]", "", size[0]), text, flags=re.IGNORECASE))
    has_leading_zero = any(re.match(r"0\d", word) for word in words)
    if joined != words and (has_leading_zero or len(words) != cards):
        return joined
    if len(joined) == 1 < len(words):
        raise _one_size_or_several(flag, text, joined[0], words)
    if decimal := re.fullmatch(r"(\d+),(\d+\s*[a-zA-Z]+)", text):
        if cards != 2 or has_leading_zero:
            return [text]  # for which parse_size offers the point
        if _may_be_a_decimal(*decimal.groups()):
            raise _one_size_or_several(flag, text, text.replace(",", "."), words)
    return words


def _may_be_a_decimal(whole: str, fraction: str) -> bool:
    """A bare 0 is the usual way to skip a card, as in 0,2GB. But 0,5GB is as likely to be half a GB."""
    return whole != "0" or re.match(r"(5|25|75)\s*g", fraction, re.IGNORECASE) is not None


def _one_size_or_several(flag: str, text: str, one: str, words: list[str]) -> AutosplitError:
    several = ",".join(f"{word}GB" if word.isdigit() else word for word in words).replace(" ", "")
    return AutosplitError(f"{flag}: is {text} one size, or one for each card? Write {one} or {several}.")


def size_words(value: Size | Sequence[Size]) -> list[str]:
    """One size or several, each as text. Every comma separates two, as in a profile."""
    if isinstance(value, str):
        return re.split(r"\s*[,;]\s*|\s+(?=[\d.])", value.strip("[]() "))
    return [_size_word(each) for each in (value if isinstance(value, Sequence) else [value])]


def _size_word(value: Size) -> str:
    """A number means GiB, as on the command line. One that is too large for that is in bytes."""
    if isinstance(value, str):
        return value
    if MIB <= value < float("inf"):
        return f"{round(value)}B"
    return f"{value:f}".rstrip("0").rstrip(".")
