"""The head for multi-token prediction (MTP) that a safetensors checkpoint holds beside its model."""

from __future__ import annotations

import re
from typing import NamedTuple

from autosplit.profiler.model.config import text_settings
from autosplit.profiler.model.layers import LayerSpec, feed_forward_of
from autosplit.profiler.model.mixers import mixer_of
from autosplit.profiler.model.modules import Module, is_expert, role_of
from autosplit.profiler.model.spec import ModelSpec

_BORROWED = ("embed_tokens", "shared_head.head")  # some files repeat them, but the head uses the model's own


class PredictionHead(NamedTuple):
    layers: tuple[LayerSpec, ...]
    others: tuple[Module, ...]  # what joins the model's state to the next token's embedding, and the final norm


def prediction_head_of(model: ModelSpec) -> PredictionHead | None:
    """It lies under `mtp.`, or continues the numbers of the model's layers."""
    in_a_layer = re.compile(rf"(?:(?:.*\.)?mtp(?:\.layers)?|{re.escape(model.layer_prefix)})\.(\d+)(?:\.(.*))?")
    stack: dict[int, dict[str, Module]] = {}
    others = []
    for module in model.others:
        if module.name.endswith(_BORROWED):
            continue
        if match := in_a_layer.fullmatch(module.name):
            name = match[2] or ""
            module.in_attention, module.role = role_of(name)
            stack.setdefault(int(match[1]), {})[name] = module
        elif ".mtp." in f".{module.name}":
            others.append(module)
    settings = text_settings(model.headers.config)
    settings.pop("layer_types", None)  # it describes the model's own layers
    layers = []
    for index, modules in sorted(stack.items()):
        mixer = mixer_of(index, modules, settings, model.family, model.dimensions)
        layers.append(LayerSpec(index, modules, mixer, feed_forward_of(modules, is_expert)))
    return PredictionHead(tuple(layers), tuple(others)) if layers else None
