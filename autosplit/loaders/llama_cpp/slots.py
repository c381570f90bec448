"""llama.cpp's placement (`load_tensors`). Each layer is a slot and the head is one more; a split counts slots."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from autosplit.common.errors import AutosplitError
from autosplit.loaders.rule import Landing, Placement, Room, runs
from autosplit.loaders.split_text import Given, Split, parse_split


class SlotRule:
    def __init__(self, slots: int, on_host: int) -> None:
        """The first `on_host` count as the first card's, which runs their prompts."""
        self._slots, self._on_host = slots, on_host

    def replay(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        shares = numbers if any(numbers) else [room.usable for room in rooms]
        sums = list(accumulate(map(_float32, shares), lambda total, share: _float32(total + share)))
        bounds, count = [_float32(each / (sums[-1] or 1)) for each in sums], self._slots - self._on_host
        cards = [min(bisect_right(bounds, _float32(slot / count)), len(sums) - 1) for slot in range(count)]
        return [Landing(tuple(self._on_host + bisect_right(cards, card) for card in range(len(sums))))]

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        return ",".join(str(max(0, stop - max(start, self._on_host))) for start, stop in runs(placement))


def parse_shares(given: Given, cards: int) -> Split:
    """Shares such as 1,0 and 2,1 are usual here, and no device numbers. A slash separates them too."""
    if isinstance(given, str) and re.search(r"[a-zA-Z]", given) and given.strip().lower() != "auto":
        raise AutosplitError(f"llama.cpp's split is shares of the layers, such as 46,35, with no units, not {given!r}.")
    if isinstance(given, Mapping):
        raise AutosplitError("llama.cpp's split is shares of the layers, such as 46,35, not a max_memory.")
    return parse_split(given.replace("/", ",") if isinstance(given, str) else given, cards, shares=True)


def _float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])
