"""Do direct copies between two cards deliver the data? On some machines they fail without any error."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autosplit.adapters import cuda
from autosplit.adapters.child import ChildStopped, Event, run_task

Pair = tuple[int, int]
SIZES = (4 * 2**10, 256 * 2**10, 2**20, 64 * 2**20)  # from one token's hidden state to more than a whole chunk's
START_SECONDS = 120.0  # long enough to import torch from a cold disk
PAIR_SECONDS = 20.0


def probe(python: str, pairs: Sequence[Pair], env: Mapping[str, str]) -> dict[Pair, str]:
    """Return 'ok', 'corrupt', 'hung' or 'not tested' for each ordered pair of cards.

    If the child hangs or crashes on one pair, a new child tests the remaining pairs.
    """
    results: dict[Pair, str] = {}
    while remaining := [pair for pair in pairs if pair not in results]:
        current: Pair | None = None
        try:
            for event in run_task(
                python, "peer_probe", {"pairs": remaining, "seconds": PAIR_SECONDS}, env, START_SECONDS
            ):
                current = (event["pair"][0], event["pair"][1])
                if "result" in event:
                    results[current], current = event["result"], None
        except ChildStopped as stop:
            if current:
                results[current] = "hung" if stop.timed_out else "not tested"
                continue
        break
    return {pair: results.get(pair, "not tested") for pair in pairs}


def run(request: dict[str, Any]) -> Iterator[Event]:
    """Test each pair of cards. This runs in the child process."""
    torch = cuda.torch()
    for source, target in request["pairs"]:
        for index in (source, target):  # creating a context is slow, so do it before the copy's timeout starts
            cuda.usable_bytes(index)
        yield {"pair": [source, target], "timeout": request["seconds"]}
        results = {_copy(torch, source, target, size) for size in SIZES}
        worst = next(result for result in ("corrupt", "not tested", "ok") if result in results)
        yield {"pair": [source, target], "result": worst}


def _copy(torch: Any, source: int, target: int, size: int) -> str:
    """Copy random bytes over different random bytes on the target card, and compare the result on the CPU."""
    wanted, stale = (torch.frombuffer(bytearray(os.urandom(size)), dtype=torch.uint8) for _ in range(2))
    try:
        here, there = wanted.to(f"cuda:{source}"), stale.to(f"cuda:{target}")
        if not (torch.equal(here.cpu(), wanted) and torch.equal(there.cpu(), stale)):
            return "not tested"  # even copies to and from the CPU fail, so a mismatch would prove nothing
    except RuntimeError:
        return "not tested"  # no room, most likely
    try:
        there.copy_(here)
        for index in (source, target):
            torch.cuda.synchronize(index)
        return "ok" if torch.equal(there.cpu(), wanted) else "corrupt"
    except RuntimeError:
        return "corrupt"
