"""Do direct copies between two cards deliver the data? On some machines they fail without any error."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autosplit.adapters import cuda
from autosplit.adapters.child import ChildStopped, Event, run_task

Pair = tuple[int, int]
SIZES = (4 * 2**10, 256 * 2**10, 2**20, 64 * 2**20)  # from one token's state to more than a whole chunk's
START_SECONDS = 120.0  # importing torch from a cold disk
PAIR_SECONDS = 20.0


def probe(python: str, pairs: Sequence[Pair], env: Mapping[str, str]) -> dict[Pair, str]:
    """'ok', 'corrupt', 'hung' or 'not tested' for each ordered pair. A hang or a crash costs only its own pair."""
    results: dict[Pair, str] = {}
    while left := [pair for pair in pairs if pair not in results]:
        current: Pair | None = None
        try:
            for event in run_task(python, "peer_probe", {"pairs": left, "seconds": PAIR_SECONDS}, env, START_SECONDS):
                current = (event["pair"][0], event["pair"][1])
                if "result" in event:
                    results[current], current = event["result"], None
        except ChildStopped as stop:
            if current:
                results[current] = "hung" if stop.silent else "not tested"
                continue
        break
    return {pair: results.get(pair, "not tested") for pair in pairs}


def run(request: dict[str, Any]) -> Iterator[Event]:
    """The child's side."""
    torch = cuda.torch()
    for source, target in request["pairs"]:
        for index in (source, target):  # opening a context is slow, and is no part of a copy
            cuda.usable_bytes(index)
        yield {"pair": [source, target], "patience": request["seconds"]}
        results = {_copy(torch, source, target, size) for size in SIZES}
        yield {"pair": [source, target], "result": next(r for r in ("corrupt", "not tested", "ok") if r in results)}


def _copy(torch: Any, source: int, target: int, size: int) -> str:
    """The target starts with other random data, and only the host compares."""
    wanted, stale = (torch.frombuffer(bytearray(os.urandom(size)), dtype=torch.uint8) for _ in range(2))
    try:
        here, there = wanted.to(f"cuda:{source}"), stale.to(f"cuda:{target}")
        if not (torch.equal(here.cpu(), wanted) and torch.equal(there.cpu(), stale)):
            return "not tested"  # even the way through the host fails, so a mismatch would prove nothing
    except RuntimeError:
        return "not tested"  # no room, most likely
    try:
        there.copy_(here)
        for index in (source, target):
            torch.cuda.synchronize(index)
        return "ok" if torch.equal(there.cpu(), wanted) else "corrupt"
    except RuntimeError:
        return "corrupt"
