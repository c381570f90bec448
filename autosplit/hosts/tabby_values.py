"""A plan as the values of TabbyAPI's settings. Its files and its flags have the same keys."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from autosplit.api.result import Plan
from autosplit.loaders.exllamav3 import cache_bits

NAMED_CACHES = ("q4", "q6", "q8", "fp16")  # any other is written as the bits of keys and values


def model_values(plan: Plan) -> dict[str, Any]:
    """For the section `model`."""
    recipe = plan._origin.recipe
    values: dict[str, Any] = {
        "gpu_split": _plain(recipe.split),
        "gpu_split_auto": False,
        "max_seq_len": plan.context,
        "cache_size": plan.cache_tokens,
        "cache_mode": _cache_mode(plan.cache),
        "chunk_size": plan.chunk,
    }
    if plan.tensor_parallel:
        values |= {"tensor_parallel": True, "tensor_parallel_backend": "native"}
    if plan.vision:
        values["vision"] = True
    if plan.cpu_moe:
        values["cpu_moe_offload_layers"] = plan.cpu_moe
    for member in (recipe, recipe.draft_recipe):
        if member and "slots" in member.options:  # it keeps a state for each of that many sequences
            values["max_batch_size"] = member.options["slots"]
    return values


def draft_values(plan: Plan, folder: PurePath | None, cache: str) -> dict[str, Any]:
    """For the section `draft_model`, and empty if nothing drafts. `folder` is the draft's, or None for MTP."""
    recipe = plan._origin.recipe
    if not recipe.draft_split:
        return {}
    values: dict[str, Any] = {"draft_mode": "mtp"}
    if folder:
        values = {"draft_mode": "model", "draft_model_dir": str(folder.parent), "draft_model_name": folder.name}
    if len(recipe.cards) > 1:  # with one card, a split would clash with TabbyAPI's own reserve
        values["draft_gpu_split"] = _plain(recipe.draft_split)
    return values | {"draft_cache_mode": _cache_mode(cache)}


def with_lists_in_brackets(values: Mapping[str, Any]) -> dict[str, Any]:
    """For ruamel.yaml, which would give each number a line."""
    from ruamel.yaml.comments import CommentedSeq

    written = dict(values)
    for key, value in values.items():
        if isinstance(value, list):
            written[key] = CommentedSeq(value)
            written[key].fa.set_flow_style()
    return written


def _cache_mode(cache: str) -> str:
    if cache in NAMED_CACHES:
        return cache.upper()
    keys, values = cache_bits(cache)
    return f"{keys},{values}"


def _plain(numbers: list[float]) -> list[float]:
    """24 for 24.0."""
    return [int(number) if number.is_integer() else number for number in numbers]
