"""A verdict, card by card."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.api.result import GpuPlan
from autosplit.loaders.base import Block, Cost
from autosplit.loaders.rule import runs
from autosplit.solver.planner import Planner, Verdict


def gpu_plans(planner: Planner, verdict: Verdict) -> list[GpuPlan]:
    plans, outcome = [], verdict.shown
    for index, (slot, (start, stop)) in enumerate(zip(planner.slots, runs(outcome.placement), strict=True)):
        on_host = planner.loader.host_blocks(outcome.settings)
        blocks, used = planner.loader.blocks[max(start, on_host) : stop], outcome.costs[index] is not None
        guests = ["draft"] * bool(verdict.draft and verdict.draft.shown.costs[index])
        guests += ["vision"] * (outcome.settings.vision and start == 0 < stop)
        cost, free = outcome.costs[index] or Cost(0, 0, 0), slot.card.free_bytes
        guests += ["host's work"] * bool(cost.total and not blocks and not guests)
        blocked = index == 0 and planner.first_card_short > 0
        overhead = slot.overhead * (used or blocked)
        beside = slot.beside * (used or blocked)
        is_last = start < stop == len(planner.loader.blocks)
        reserve = slot.reserve + planner.reserve_last * is_last if used else min(slot.reserve, free) * (not blocked)
        plans.append(
            GpuPlan(
                index=index,
                uuid=slot.card.uuid,
                name=slot.card.name,
                layers=sum(block.has_cache for block in blocks),
                contents=", ".join(filter(None, [_contents(blocks), *guests])),
                available_bytes=free,
                weights_bytes=cost.weights,
                cache_bytes=cost.cache,
                working_bytes=cost.working + beside,
                overhead_bytes=overhead,
                peak_bytes=cost.total + beside + overhead,
                reserve_bytes=reserve,
                headroom_bytes=free - cost.total - beside - overhead - reserve,
            )
        )
    return plans


def _contents(blocks: Sequence[Block]) -> str:
    """Layers are named by their attention, whose MLP may lie on the next card."""
    layers = [block.layer for block in blocks if block.has_cache]
    words = [f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])] if layers else []
    words = words or [f"MLP {block.layer}" for block in blocks if block.kind == "mlp"]
    ends = [block.kind for block in blocks if block.layer is None]
    return ", ".join([*(kind for kind in ends if kind != "head"), *words, *(kind for kind in ends if kind == "head")])
