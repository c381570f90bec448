"""The ways in which llama.cpp can keep a part of a model in system RAM."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from autosplit.common.text import listed
from autosplit.common.units import MIB, format_size
from autosplit.loaders.contract.loader import MovedPart
from autosplit.loaders.llama_cpp.cost import GgufCosts
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.overrides import parse_overrides
from autosplit.loaders.llama_cpp.settings import USUAL_CHECKPOINTS, USUAL_PROMPT_CACHE, LlamaCppSettings
from autosplit.loaders.llama_cpp.support import has_experts
from autosplit.loaders.llama_cpp.weights import GgufBlock, Weights

_MATRIX = re.compile(r"ffn_(gate|up|gate_up|down)(_exps)?\.weight")
_LAST_WITH_ONE_DIGIT = 9


def offloads(model: GgufModel, settings: LlamaCppSettings, free: Collection[str]) -> list[LlamaCppSettings]:
    """From the least in system RAM to the most. Experts go first, because a token reads only a few of them."""
    steps = []
    if "cpu_moe" in free and has_experts(model.spec):
        steps = [replace(settings, cpu_moe=count) for count in range(settings.cpu_moe + 1, model.block_count)]
    if "gpu_layers" in free:
        last, on_cards = (steps or [settings])[-1], model.block_count - model.weights(settings).first_on_cards
        steps += [replace(last, gpu_layers=count) for count in range(on_cards - 1, 0, -1)]
    return steps


def with_first_experts_kept(model: GgufModel, settings: LlamaCppSettings) -> list[LlamaCppSettings]:
    """For a model with several kinds of layer, settings that keep the experts on GPU 0 until each kind has run.

    A layer's mask is copied to the card when it is first read, and stays. If experts from system RAM have been there by
    then, it lands in the hole that they left, and the next ones need as much room again.
    """
    first_of_kind = {(layer.kind, layer.window): layer.index for layer in reversed(model.spec.trunk)}
    last_kept = max(first_of_kind.values())
    if not has_experts(model.spec) or not 0 < last_kept <= _LAST_WITH_ONE_DIGIT:
        return []
    return [_with_overrides(settings, [f"blk.[0-{last_kept}].ffn_.*_exps={model.buffers[0]}"])]


def parts_in_ram(model: GgufModel, settings: LlamaCppSettings, index: int) -> list[MovedPart]:
    """Every choice among a layer's experts' matrices, or else its MLP's, that are still on a card."""
    weights = model.weights(settings)
    block, moved = weights.blocks[index], dict(weights.moved.get(index, ()))
    matrices = [name for name in block.sizes if _MATRIX.fullmatch(name)]
    if has_experts(model.spec):
        matrices = [name for name in matrices if "_exps" in name]
    matrices = [name for name in matrices if name not in moved]
    parts = []
    for chosen in (each for count in range(len(matrices)) for each in combinations(matrices, count + 1)):
        size = sum(block.sizes[name] for name in chosen)
        parts.append(MovedPart(size, _with_overrides(settings, [f"{block.full_name(name)}=CPU" for name in chosen])))
    return sorted(parts, key=lambda part: part.nbytes)


def parts_from_ram(model: GgufModel, settings: LlamaCppSettings, card: int) -> list[MovedPart]:
    """One matrix of each size that --n-cpu-moe leaves in system RAM, from the last layer that has one."""
    weights, overrides = model.weights(settings), parse_overrides(settings.override_tensor, model.buffers)
    by_size = {}
    for block in weights.blocks[weights.first_on_cards : settings.cpu_moe]:
        for name in filter(_MATRIX.fullmatch, block.sizes):
            full_name = block.full_name(name)
            if "_exps" in name and not any(each.pattern.search(full_name) for each in overrides):
                by_size[block.sizes[name]] = full_name
    sizes = sorted(by_size, reverse=True)
    return [MovedPart(size, _with_overrides(settings, [f"{by_size[size]}={model.buffers[card]}"])) for size in sizes]


def _with_overrides(settings: LlamaCppSettings, overrides: list[str]) -> LlamaCppSettings:
    """The dots in names are left as they are. They match only themselves here, and need no quotes in a shell."""
    return replace(settings, override_tensor=",".join(filter(None, [settings.override_tensor, *overrides])))


def in_ram_in_words(model: GgufModel, settings: LlamaCppSettings) -> str:
    layers, weights = model.spec.trunk, model.weights(settings)
    whole = min(weights.first_on_cards, len(layers))
    on_cards = weights.blocks[weights.first_on_cards :]
    experts = [_experts_in_ram(weights, block) for block in on_cards]
    with_experts = sum(1 for size in experts if size)
    parts = [f"{whole} of the {len(layers)} layers"] if whole else []
    if with_experts and whole:
        parts.append(f"the experts of {with_experts} more")
    elif 0 < with_experts < settings.cpu_moe <= len(layers) and not settings.override_tensor:
        # In the flag's own count, which includes the layers that have no experts.
        parts.append(f"the experts of the first {settings.cpu_moe} layers")
    elif with_experts:
        parts.append(f"the experts of {with_experts} {'layers' if with_experts > 1 else 'layer'}")
    if more := sum(_moved_to_ram(weights, block) for block in on_cards) - sum(experts):
        parts.append(f"{format_size(more)} of {'other' if parts else 'its'} weights")
    return listed(parts)


def _moved_to_ram(weights: Weights, block: GgufBlock) -> int:
    return sum(block.sizes[name] for name, card in weights.moved.get(block.index, ()) if card is None)


def _experts_in_ram(weights: Weights, block: GgufBlock) -> int:
    """The bytes of a layer's experts if all of them are in system RAM, and otherwise 0."""
    in_ram = {name for name, card in weights.moved.get(block.index, ()) if card is None}
    names = {name for name in block.sizes if "_exps" in name}
    return sum(block.sizes[name] for name in names) if names <= in_ram else 0


class PromptCache(NamedTuple):
    """What llama-server keeps in system RAM as it is used, beside the weights."""

    flags: tuple[str, ...] = ()
    warning: str = ""


def prompt_cache(costs: GgufCosts, spare: int) -> PromptCache:
    """Limits it to the `spare` bytes, or it would push weights out of RAM. The user's own limits are left alone."""
    settings, each = costs.settings, costs.checkpoint_bytes * costs.settings.slots
    count = USUAL_CHECKPOINTS if settings.checkpoints is None else settings.checkpoints
    size = USUAL_PROMPT_CACHE if settings.prompt_cache is None else settings.prompt_cache
    if (most := size + count * each) <= spare:
        return PromptCache()
    flags: list[str] = []
    if settings.checkpoints is None and count * each > spare // 2:  # they get half: no prompt is reused without one
        count = spare // 2 // each
        flags += ["--ctx-checkpoints", str(count)]
    if settings.prompt_cache is None and size + count * each > spare:
        size = max(0, spare - count * each)
        flags += ["--cache-ram", str(size // MIB)]
    facts = f"The server's prompt cache can grow to {format_size(most)}, with {format_size(spare)} of RAM left for it"
    if size + count * each <= spare:
        return PromptCache(tuple(flags), f"{facts}, so the plan limits it with {' '.join(flags)}.")
    return PromptCache(tuple(flags), f"{facts}. Lower --cache-ram or --ctx-checkpoints.")
