"""A model as one of these loaders builds it: what runs in its forward pass, and its modules' names."""

from __future__ import annotations

import re
from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.layout import Block
from autosplit.loaders.hf.matmul import MatmulKernel
from autosplit.loaders.hf.releases import Rotary, TransformersRelease
from autosplit.profiler.model.layers import Attention, Dense, LayerSpec
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec

# How transformers renames the modules of a multimodal file. The first pattern that matches applies.
_RENAMES = (
    (r"language_model\.(?=lm_head)", ""),
    (r"language_model\.model\.|model\.(?!language_model|vis|multi_modal)", "model.language_model."),
    (r"(?=vis|multi_modal)", "model."),
)


class HfLayer(NamedTuple):
    attention: Attention
    mlp: Dense | None  # the dense MLP, or the shared expert
    expert: Dense | None

    @property
    def query_width(self) -> int:
        return self.attention.projections.require("o").inputs


class HfModel:
    def __init__(
        self, spec: ModelSpec, release: TransformersRelease, matmul: MatmulKernel, *, item: int, round_trip: bool
    ) -> None:
        """`item` is the bytes in an activation. With `round_trip`, every module's output returns to the first card."""
        if any("sinks" in module.parts for module in spec.layers[0].modules.values()):
            raise Unsupported(f"autosplit cannot size attention with sinks ({spec.architecture}) in it")
        if spec.dimensions.experts and not spec.dimensions.active_experts:
            raise Unsupported("config.json does not say how many experts a token uses")
        self.spec, self.dimensions, self.release, self.matmul = spec, spec.dimensions, release, matmul
        self.item, self.round_trip, self.model_type = item, round_trip, spec.declared.model_type
        self.layers = tuple(_layer_of(layer, spec) for layer in spec.layers)
        self.has_layer_norm = bool(spec.norm and "bias" in spec.norm.parts)  # one fused kernel, unlike RMSNorm
        self.rotary = None if spec.positions else release.rotary_of(self.model_type)
        # AutoGPTQ saves a second copy of a tied head, which loading ties again.
        self.has_tied_head = spec.head is None or spec.declared.tied_head
        self.has_square_mask = self.model_type in release.square_mask_in
        self.cache_on_first_card = round_trip and release.layers_return_cache
        self.is_traced = item == 2 and self.model_type in release.traced

    def window_of(self, layer: HfLayer) -> int:
        """0 if the layer is full, or if this release treats it as full."""
        return layer.attention.window if self.release.applies_windows else 0

    def modules_by_block(self) -> list[list[Module]]:
        """A tied head stays with the embeddings, and so does a vision tower.

        The final norm stays with the last layer, as in accelerate. On the head's card it would need copies in FP32.
        """
        spec = self.spec
        first = [*filter(None, (spec.embedding, spec.positions)), *spec.vision_modules]
        layers = [[m for name, m in layer.modules.items() if not name.endswith("rotary_emb")] for layer in spec.layers]
        if spec.norm:
            layers[-1].append(spec.norm)
        return [first, *layers, [spec.head]] if spec.head and not self.has_tied_head else [first, *layers]

    def blocks(self) -> list[Block]:
        spec, vision = self.spec, {module.name for module in self.spec.vision_modules}
        for module in spec.others:
            if module.name not in vision and not re.search(r"mtp|rotary|\.\d", module.name):
                raise Unsupported(f"autosplit does not know where {module.name} belongs in a device map")
        prefix = self._renamed(spec.layer_prefix)
        towers = {self._renamed(re.sub(r"^((?:model\.)?[^.]+).*", r"\1", name)) for name in vision}
        first = [*self._names(spec.embedding, spec.positions), *sorted(towers)]
        if self.rotary is Rotary.SHARED:
            first.append(f"{prefix.rpartition('.')[0]}.rotary_emb")
        layers = []
        for layer in spec.layers:
            norm = self._names(spec.norm) if layer is spec.layers[-1] else []
            layers.append(Block("layer", layer.index, layer.matrix_parameters, (f"{prefix}.{layer.index}", *norm)))
        if self.has_tied_head:
            return [Block("embed+head", modules=(*first, self._head_name())), *layers]
        return [Block("embed", modules=tuple(first)), *layers, Block("head", modules=(self._head_name(),))]

    def _head_name(self) -> str:
        spec = self.spec
        if spec.head and not (self.release.renames_neox_head and self.model_type == "gpt_neox"):
            return self._renamed(spec.head.name)
        return self._renamed("language_model.lm_head" if spec.layer_prefix.startswith("language_model.") else "lm_head")

    def _names(self, *modules: Module | None) -> list[str]:
        return [self._renamed(module.name) for module in modules if module]

    def _renamed(self, name: str) -> str:
        if self.release.nests_multimodal and self.spec.vision_modules:
            for old, new in _RENAMES:
                if re.match(old, name):
                    return re.sub(old, new, name, count=1)
        return name


def _layer_of(layer: LayerSpec, spec: ModelSpec) -> HfLayer:
    mixer, mlp, expert = layer.shape
    feed_forward, hidden = mlp or expert, spec.dimensions.hidden
    assert isinstance(mixer, Attention)  # the only mixer in these loaders' `info`
    if not feed_forward or feed_forward.up.inputs != hidden or mixer.projections.require("o").outputs != hidden:
        raise Unsupported(f"autosplit does not understand the layers of {spec.architecture}")
    return HfLayer(mixer, mlp, expert)
