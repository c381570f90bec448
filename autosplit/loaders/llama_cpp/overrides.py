"""llama.cpp's --override-tensor, or -ot: PATTERN=DEVICE, with commas between several."""

from __future__ import annotations

import re
from typing import NamedTuple

from autosplit.common.errors import OptionError

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # LLM_FFN_EXPS_REGEX, which --n-cpu-moe uses
# Any override turns pipeline parallelism off, and nothing else does. This one matches no tensor.
NO_PIPELINING = "no-pipelining=CPU"
_FIX = "Write it as in --override-tensor exps=CPU."


class Override(NamedTuple):
    pattern: re.Pattern[str]
    card: int | None  # None for system RAM


def parse_overrides(text: str, cards: int) -> tuple[Override, ...]:
    return tuple(_override(item, cards) for item in text.split(",") if item)


def _override(item: str, cards: int) -> Override:
    pattern, _, device = item.partition("=")
    if not (match := re.fullmatch(r"CPU|CUDA_Host|CUDA(\d{1,3})", device, re.ASCII)):
        raise OptionError(f"The tensor override {item!r} has to end in =CPU, or in a card such as =CUDA0.", _FIX)
    if match[1] and int(match[1]) >= cards:
        raise OptionError(f"The tensor override {item!r} names a card that is not there.", "Cards count from CUDA0.")
    try:
        return Override(re.compile(pattern), int(match[1]) if match[1] else None)
    except (re.error, RecursionError, OverflowError) as error:
        raise OptionError(f"The tensor override {item!r} is no regular expression ({error}).", _FIX) from None
