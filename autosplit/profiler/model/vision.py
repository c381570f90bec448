"""A model's vision tower."""

from __future__ import annotations

import re
from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.profiler.model.config import number
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec

_ASSUMED_SIDE = 1024  # pixels, for a tower that takes pictures of any size


class VisionTower(NamedTuple):
    modules: tuple[Module, ...]
    side: int  # of the largest picture, in pixels
    patches: int  # in such a picture
    hidden: int
    mlp_width: int


def vision_tower_of(model: ModelSpec) -> VisionTower:
    """Raises Unsupported if there is none, or if its sizes cannot be read."""
    modules, config = model.vision_modules, model.headers.config.get("vision_config")
    if not modules or not isinstance(config, dict):
        raise Unsupported(f"{model.name} has no vision tower. Leave --vision out.")
    in_layers = [module for module in modules if module.format and re.search(r"\.\d+\.", module.name)]
    if not in_layers or not (patch := number(config, "patch_size", "spatial_patch_size")):
        raise Unsupported(f"autosplit cannot size the vision tower of {model.name}. Leave --vision out.")
    takes_any_size = "spatial_merge_size" in config
    side = _ASSUMED_SIDE if takes_any_size else number(config, "image_size") or _ASSUMED_SIDE
    widths = [size for module in in_layers for size in (module.inputs, module.outputs)]
    return VisionTower(modules, side, (-(-side // patch)) ** 2, min(widths), max(widths))
