"""A checkpoint as transformers builds it: its modules' names, and what its release does in a forward pass."""

from __future__ import annotations

import re
from dataclasses import dataclass

from autosplit.loaders.base import Block, Unsupported
from autosplit.loaders.shapes import LayerShape
from autosplit.loaders.vision import tower_modules
from autosplit.profiler.model.config import number
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Attention, Dimensions, ModelSpec

Version = tuple[int, ...]
_LLAMA_LIKE = ("llama", "mistral", "mixtral", "qwen2")
# The families whose every allocation was compared with that release's.
_TRACED: dict[Version, tuple[str, ...]] = {
    (5, 27): (*_LLAMA_LIKE, "qwen3", "qwen3_moe", "gemma2"),
    (4, 38): _LLAMA_LIKE,
}
_NESTED_FROM = (4, 52)  # multimodal models got an inner `model`, and their files kept the old names
_MOVES = (
    (r"language_model\.(?=lm_head)", ""),
    (r"language_model\.model\.|model\.(?!language_model|vis|multi_modal)", "model.language_model."),
    (r"(?=vis|multi_modal)", "model."),
    ("", ""),
)


@dataclass(frozen=True)
class Model:
    dimensions: Dimensions
    family: str  # model_type
    version: Version  # of transformers
    item: int  # bytes in an activation
    round_trip: bool  # every module's output goes back to the first card (simple_dispatch_model)
    window: int
    softcap: bool
    layer_norm: bool  # one fused kernel, unlike RMSNorm
    rotary: bool
    tied: bool

    @property
    def traced(self) -> bool:
        return self.item == 2 and self.family in _TRACED.get(self.version[:2], ())

    @property
    def is_gemma(self) -> bool:
        return self.family.startswith("gemma")

    @property
    def shares_rotary_tables(self) -> bool:
        """Before, every layer had a rotary module of its own."""
        return self.version >= {"llama": (4, 43), "qwen2": (4, 45)}.get(self.family, (4, 48))

    @property
    def stores_rotary_tables(self) -> bool:
        """In every layer, as long as the model's whole context."""
        until = {"llama": (4, 41), "mistral": (4, 42), "gemma": ()}.get(self.family, (5,))
        return self.rotary and not self.shares_rotary_tables and self.version < until

    @property
    def keeps_all_logits(self) -> bool:
        """Even in `generate`. They are also copied to FP32."""
        return self.version < (4, 45)

    @property
    def cache_on_first_card(self) -> bool:
        """A layer used to return its keys and values, so they made the round trip too."""
        return self.round_trip and self.version < (4, 36)

    @property
    def has_square_mask(self) -> bool:
        """As wide as the model's whole context, however short the prompt."""
        return self.version[:2] == (4, 38) and self.family in ("llama", "gemma")

    @property
    def groups_queries(self) -> bool:
        """It leaves grouped keys to PyTorch, instead of repeating them."""
        return self.version >= (4, 54)

    def is_windowed(self, shape: LayerShape, tokens: int) -> bool:
        return self.version >= (4, 39) and shape.attention is Attention.SLIDING and 0 < self.window <= tokens


def model_for(checkpoint: ModelSpec, version: Version, *, item: int, round_trip: bool) -> Model:
    config, first = checkpoint.config, checkpoint.layers[0].modules
    if any("sinks" in module.parts for module in first.values()):
        raise Unsupported(f"autosplit cannot size attention with sinks ({checkpoint.architecture}) in it")
    if checkpoint.dimensions.experts and not checkpoint.dimensions.active_experts:
        raise Unsupported("config.json does not say how many experts a token uses")
    return Model(
        dimensions=checkpoint.dimensions,
        family=str(checkpoint.headers.config.get("model_type")),
        version=version,
        item=item,
        round_trip=round_trip,
        window=(number(config, "window") or 0) * (config.get("use_sliding_window") is not False),
        softcap=bool(config.get("attn_logit_softcapping")),
        layer_norm=bool(checkpoint.norm and "bias" in checkpoint.norm.parts),
        rotary=checkpoint.positions is None,
        tied=is_tied(checkpoint),
    )


def stated_dtype(checkpoint: ModelSpec) -> object:
    return checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")


def is_tied(checkpoint: ModelSpec) -> bool:
    """AutoGPTQ saves a second copy of a tied head, which loading ties again."""
    return checkpoint.head is None or checkpoint.config.get("tie_word_embeddings") is True


def is_sliding(checkpoint: ModelSpec, index: int) -> bool:
    """Where config.json lists no layer types, a window is for all layers, or in Gemma's pattern."""
    if "layer_types" in checkpoint.config:
        return checkpoint.layers[index].attention is Attention.SLIDING
    family = str(checkpoint.headers.config.get("model_type"))
    period = number(checkpoint.config, "sliding_window_pattern") or {"gemma2": 2, "gemma3": 6}.get(family[:6])
    return bool((index + 1) % period) if period else True


def contents(checkpoint: ModelSpec) -> list[list[Module]]:
    """The modules of each block. A tied head stays with the embeddings, as does a vision tower.

    The final norm stays with the last layer, as accelerate has it: on the head's card it would take copies in FP32.
    """
    first = [*filter(None, (checkpoint.embedding, checkpoint.positions)), *tower_modules(checkpoint)]
    layers = [[m for name, m in x.modules.items() if not name.endswith("rotary_emb")] for x in checkpoint.layers]
    layers[-1] += [checkpoint.norm] if checkpoint.norm else []
    return [first, *layers, *([[checkpoint.head]] if checkpoint.head and not is_tied(checkpoint) else [])]


def blocks_of(checkpoint: ModelSpec, model: Model) -> list[Block]:
    def loaded(name: str) -> str:
        if model.version < _NESTED_FROM or not tower_modules(checkpoint):
            return name
        old, new = next(pair for pair in _MOVES if re.match(pair[0], name))
        return re.sub(old, new, name, count=1)

    def names(*modules: Module | None) -> list[str]:
        return [loaded(module.name) for module in modules if module]

    prefix = loaded(checkpoint.layer_prefix)
    known = {module.name for module in tower_modules(checkpoint)}
    if strays := [
        m.name for m in checkpoint.others if m.name not in known and not re.search(r"mtp|rotary|\.\d", m.name)
    ]:
        raise Unsupported(f"autosplit does not know where {strays[0]} belongs in a device map")
    towers = (re.sub(r"^((?:model\.)?[^.]+).*", r"\1", name) for name in known)
    first = [*names(checkpoint.embedding, checkpoint.positions), *sorted({loaded(name) for name in towers})]
    first += [f"{prefix.rpartition('.')[0]}.rotary_emb"] * (model.rotary and model.shares_rotary_tables)
    nested = checkpoint.layer_prefix.startswith("language_model.")
    renamed = model.version >= (5,) and model.family == "gpt_neox"
    head = names(None if renamed else checkpoint.head) or [loaded("language_model." * nested + "lm_head")]
    blocks = [Block("embed+head" if model.tied else "embed", None, 0, tuple(first + head * model.tied))]
    for layer in checkpoint.layers:
        last = names(checkpoint.norm) * (layer is checkpoint.layers[-1])
        weights = sum(matrix.inputs * matrix.outputs for matrix in layer.matrices)
        blocks.append(Block("layer", layer.index, weights, (f"{prefix}.{layer.index}", *last)))
    return blocks + [Block("head", None, 0, tuple(head))] * (not model.tied)
