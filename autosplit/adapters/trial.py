"""The child's side of `verify`: load for real, fill the context, and measure every card."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autosplit.adapters import cuda
from autosplit.adapters.child import Event
from autosplit.adapters.recipe import Recipe
from autosplit.adapters.table import adapter_for


def run(fields: dict[str, Any]) -> Iterator[Event]:
    adapter = adapter_for(Recipe(**fields))
    adapter.require()
    adapter.start_cuda()
    torch = cuda.torch()
    cards = range(min(len(adapter.recipe.cards), torch.cuda.device_count()))
    slack = [0] * len(cards)
    # Measure before loading too: once Windows spills into system RAM, PyTorch seems to have more than the card holds.
    usable_before = [cuda.usable_bytes(card) for card in cards]
    failure: Event = {}
    try:
        yield {"phase": "loading"}
        models = adapter.load_all(None)
        # PyTorch caches as much as it has room for, so its reserved peak overstates the need. We use the allocated peak
        # plus the slack: memory that stays reserved but unallocated even after the cache has been emptied.
        torch.cuda.empty_cache()
        slack = [torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card) for card in cards]
        yield from ({"phase": phase} for phase in adapter.run_all(models))
        for card in adapter.recipe.used_cards:
            torch.cuda.synchronize(card)
    except Exception as error:
        failure = {"failure": f"{type(error).__name__}: {error}", "out_of_memory": cuda.is_out_of_memory(error)}
    peaks = [torch.cuda.max_memory_allocated(card) + slack[card] for card in cards]
    # Cards that this plan leaves unused are measured too: the next plan may need them.
    usable = []
    for card in cards:
        readings = [size for size in (usable_before[card], cuda.usable_bytes(card)) if size is not None]
        usable.append(min(readings, default=None))
    yield {"torch": torch.__version__, "peaks": peaks, "usable": usable, **failure}
