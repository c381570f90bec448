"""A layer's matrices by what they do. Layers that allocate alike compare equal, so they share their traces."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autosplit.loaders.base import Unsupported
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Attention, Layer


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    quantized: bool = False
    bias: bool = False

    @staticmethod
    def of(module: Module) -> Matrix:
        return Matrix(module.inputs, module.outputs, module.quantized, "bias" in module.parts)


class Feed(NamedTuple):
    """An MLP, or one expert."""

    gate: Matrix | None
    up: Matrix  # with the gate in it, if it is twice as wide as `down` takes
    down: Matrix

    @property
    def width(self) -> int:
        return self.down.inputs


@dataclass(frozen=True)
class LayerShape:
    attention: Attention
    projections: tuple[tuple[str, Matrix], ...]  # of the attention block, by role or else by name
    kv_width: int
    head_norms: bool  # on queries and keys
    mlp: Feed | None  # beside experts, the shared one
    expert: Feed | None

    @cached_property
    def _by_name(self) -> dict[str, Matrix]:
        return dict(self.projections)

    def get(self, name: str) -> Matrix | None:
        return self._by_name.get(name)

    def __getitem__(self, name: str) -> Matrix:
        if matrix := self.get(name):
            return matrix
        raise Unsupported(f"autosplit cannot find the projection {name} in its attention")


def is_expert(name: str) -> bool:
    return ".experts." in f".{name}."


def shape_of(layer: Layer) -> LayerShape:
    projections: dict[str, Matrix] = {}
    feeds: tuple[dict[str, Matrix], dict[str, Matrix]] = ({}, {})
    for name, module in layer.modules.items():
        if module.format and module.in_attention:
            projections[module.role or name.rpartition(".")[2]] = Matrix.of(module)
        elif module.format and module.role and module.role not in feeds[is_expert(name)]:
            feeds[is_expert(name)][module.role] = Matrix.of(module)
        elif not module.format and (stacked := module.parts.get("gate_up_proj")) and len(stacked.shape) == 3:
            _, outputs, inputs = stacked.shape  # all experts in one tensor
            feeds[True].update(gate_up=Matrix(inputs, outputs), down=Matrix(outputs // 2, inputs))
    norms = any(name.endswith(".q_norm") for name in layer.modules)
    mlp, expert = (_feed(matrices, layer) for matrices in feeds)
    return LayerShape(layer.attention, tuple(sorted(projections.items())), layer.kv_width, norms, mlp, expert)


def _feed(matrices: dict[str, Matrix], layer: Layer) -> Feed | None:
    if not matrices.keys() - {"router"}:
        return None
    up, down = matrices.get("up") or matrices.get("gate_up"), matrices.get("down")
    if up is None or down is None:
        raise Unsupported(f"autosplit cannot find the MLP of layer {layer.index} under the names that it knows")
    return Feed(matrices.get("gate"), up, down)
