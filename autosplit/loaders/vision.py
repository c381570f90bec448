"""A vision tower: its tensors, and what reading one picture takes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from autosplit.loaders.base import Unsupported
from autosplit.memory.trace import Trace
from autosplit.profiler.model.config import number
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec

_TOWER = re.compile(r"vision|visual|multi_modal_projector")
_OPEN_SIZE = 1024  # pixels a side, where a tower takes pictures of any size


def tower_modules(checkpoint: ModelSpec) -> list[Module]:
    return [module for module in checkpoint.others if _TOWER.search(module.name)]


@dataclass(frozen=True)
class Tower:
    modules: tuple[Module, ...]
    side: int  # pixels
    patches: int
    hidden: int
    width: int

    @staticmethod
    def of(checkpoint: ModelSpec) -> Tower:
        modules, config = tower_modules(checkpoint), checkpoint.headers.config.get("vision_config")
        if not modules or not isinstance(config, dict):
            raise Unsupported(f"{checkpoint.name} has no vision tower. Leave --vision out.")
        layers = [module for module in modules if module.format and re.search(r"\.\d+\.", module.name)]
        if not layers or not (patch := number(config, "patch_size", "spatial_patch_size")):
            raise Unsupported(f"autosplit cannot size the vision tower of {checkpoint.name}. Leave --vision out.")
        fixed = "spatial_merge_size" not in config and number(config, "image_size")
        side = fixed or _OPEN_SIZE
        sides = [size for module in layers for size in (module.inputs, module.outputs)]
        return Tower(tuple(modules), side, (-(-side // patch)) ** 2, min(sides), max(sides))

    @property
    def assumption(self) -> str:
        return f"The vision tower reads one picture at a time, of up to {self.side} x {self.side} pixels."

    def reading(self) -> Trace:
        """One encoder layer with fused attention, at its largest in any of the loaders: a gated MLP in FP32."""
        trace, state, wide = Trace(), 4 * self.patches * self.hidden, 4 * self.patches * self.width
        held = [trace.allocate(6 * self.side**2), trace.allocate(state), trace.allocate(state), trace.allocate(state)]
        trace.free(*[trace.allocate(state) for _ in "qkvo"])
        trace.free(*[trace.allocate(size) for size in (wide // 2, wide // 2, wide // 2, state)], *held)
        return trace
