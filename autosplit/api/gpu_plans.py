"""A verdict, card by card, in the order of its split."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.api.result import GpuPlan
from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.contract.layout import CPU, Block
from autosplit.solver.planner import Planner
from autosplit.solver.verdict import Verdict


def gpu_plans(planner: Planner, verdict: Verdict) -> list[GpuPlan]:
    plans, outcome, all_blocks = [], verdict.shown, planner.loader.blocks
    on_cards = [shards for device, shards in outcome.layout.items() if device != CPU]
    for index, shards, own_cost in zip(verdict.order, on_cards, outcome.costs, strict=True):
        budget = planner.budgets[index]
        positions = [position for shard in shards for position in shard.blocks]
        blocks, cost, free = [all_blocks[position] for position in positions], own_cost or Cost(), budget.free
        share = sum(shard.fraction for shard in shards) if verdict.settings.tensor_parallel else None
        own = [f"{share:.0%} of each"] if share else _name_blocks(blocks)
        contents = [*own, *_companions_on(index, positions, planner, verdict)]
        if cost.total and not contents:  # it runs prompts through the weights in system RAM
            contents = ["work for RAM"]
        if own_cost is not None:
            overhead, beside, reserve = budget.overhead, budget.beside_models, budget.reserve
            if len(all_blocks) - 1 in positions:
                reserve += planner.policy.reserve_last
        elif budget.shortfall_when_empty:
            overhead, beside, reserve = budget.overhead, budget.beside_models, 0
        else:
            overhead, beside, reserve = 0, 0, min(budget.reserve, free)
        peak = cost.total + beside + overhead
        plans.append(
            GpuPlan(
                index=index,
                uuid=budget.card.uuid,
                name=budget.card.name,
                layers=sum(1 for block in blocks if block.has_cache),
                contents=", ".join(contents),
                available_bytes=free,
                weights_bytes=cost.weights,
                cache_bytes=cost.cache,
                working_bytes=cost.working + beside,
                overhead_bytes=overhead,
                peak_bytes=peak,
                reserve_bytes=reserve,
                headroom_bytes=free - peak - reserve,
                share=share,
            )
        )
    return plans


def _companions_on(card: int, blocks: Sequence[int], planner: Planner, verdict: Verdict) -> list[str]:
    roles = [each.member.role for each in verdict.companions if card in each.used_cards]
    for member in planner.deployment.components:
        if verdict.settings.tensor_parallel:  # no block is on one card alone, so it is named with the first
            is_here = card == verdict.used_cards[0]
        else:
            is_here = member.loader.component(member.role, verdict.settings).block in blocks
        if is_here:
            roles.append(member.role)
    return roles


def _name_blocks(blocks: Sequence[Block]) -> list[str]:
    """A layer is named where its attention is. Its MLP may be on the next card."""
    if layers := [block.layer for block in blocks if block.has_cache]:
        middle = [f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])]
    else:
        middle = [f"MLP {block.layer}" for block in blocks if block.kind == "mlp"]
    ends = [block.kind for block in blocks if block.layer is None]
    return [*(kind for kind in ends if kind != "head"), *middle, *(kind for kind in ends if kind == "head")]
