"""`ModelSpec`: what a model is, whichever loader runs it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from autosplit.profiler.model.families import Family
from autosplit.profiler.model.layers import Attention, LayerSpec, MixerKind
from autosplit.profiler.model.modules import PACKED_INT, SCALED_PACKINGS, Module
from autosplit.profiler.model.rope import RopeScaling
from autosplit.profiler.sources.headers import Headers

_VISION = re.compile(r"vision|visual|multi_modal_projector")


class Dimensions(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_context: int | None
    experts: int
    active_experts: int
    streams: int = 1  # copies of the hidden state that run side by side (hyper-connections)


class Declared(NamedTuple):
    """What the model's settings say of things that the tensors do not show."""

    model_type: str = ""
    dtype: str | None = None  # such as bfloat16
    tied_head: bool = False  # tie_word_embeddings
    attention_bias: bool = False
    state_dtype: str | None = None  # of recurrent layers, if it is not the model's
    softcap: bool = False  # attention scores are capped, which PyTorch's fused kernels cannot do
    eager_attention: bool = False  # it asks transformers for unfused attention
    per_layer_inputs: bool = False  # each layer has embeddings of its own, as in the small Gemma 4 models
    experts_beside_mlp: bool = False  # Gemma 4's enable_moe_block
    tapped_layers: tuple[int, ...] = ()  # whose outputs DeepSeek's DSpark head reads, in place of the last state
    drafted_block: int = 0  # the tokens that it guesses at once
    quantization: Mapping[str, Any] | None = None  # quantization_config
    rope_scaling: RopeScaling | None = None
    rotary_share: float = 1.0  # of each head's dimensions, where that is the same in every layer
    deepstack_layers: int = 0  # GGUF: how many of the first layers get a part of each image's embeddings
    position_axes: int = 1  # GGUF: 4 where a token's position has a place in time, height and width
    normalized_routing: bool = False  # GGUF: the weights of the chosen experts are made to sum to 1
    scaled_routing: bool = False  # GGUF: and are then multiplied by a constant
    expert_groups: int = 0  # GGUF: the router first chooses among so many groups of experts
    active_expert_groups: int = 0
    latent_value_length: int = 0  # GGUF: what a model with latent attention states as the size of a value


@dataclass(frozen=True)
class ModelSpec:
    headers: Headers
    architecture: str  # transformers' class, or GGUF's name
    family: Family
    dimensions: Dimensions
    declared: Declared
    format: str  # gptq, awq, exl2, exl3, gguf, unquantized, or the name that config.json gives
    layer_prefix: str
    layers: tuple[LayerSpec, ...]
    embedding: Module
    positions: Module | None  # learned position embeddings
    norm: Module | None  # the final one
    head: Module | None  # None where it is tied to the embedding
    others: tuple[Module, ...]  # vision towers, prediction layers and the like
    prediction_layers: tuple[LayerSpec, ...] = ()  # a GGUF file's layers for multi-token prediction (MTP)
    prediction_places: int = 0  # empty layers at the end of `layers`, for those that the file declares

    @property
    def name(self) -> str:
        return self.headers.name

    @property
    def max_context(self) -> int | None:
        """With the YaRN scaling of config.json. llama-server holds to a GGUF file's stated context all the same."""
        scaling = self.declared.rope_scaling
        if scaling and scaling.is_certain and self.format != "gguf":
            return scaling.context
        return self.dimensions.max_context

    @property
    def trunk(self) -> tuple[LayerSpec, ...]:
        """The layers without the places of the prediction layers."""
        return self.layers[: len(self.layers) - self.prediction_places]

    def matrices(self) -> Iterator[Module]:
        return (matrix for layer in self.layers for matrix in layer.matrices)

    @cached_property
    def window(self) -> int:
        """Of the sliding layers, or 0 if there are none."""
        return max(layer.window for layer in self.layers)

    @cached_property
    def vision_modules(self) -> tuple[Module, ...]:
        return tuple(module for module in self.others if _VISION.search(module.name))

    @property
    def has_vision(self) -> bool:
        """Among its weights, or in a projector beside them."""
        return bool(self.vision_modules or self.headers.projectors)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensors in self.headers.files.values() for tensor in tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for checkpoints that cost the same, whatever their names, files or weights."""
        import hashlib

        files = self.headers.files.values()
        tensors = sorted((key, tensor.dtype, tensor.shape) for file in files for key, tensor in file.items())
        facts = [self.architecture, self.dimensions.heads, self.dimensions.kv_heads, tensors]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    @cached_property
    def bits_per_weight(self) -> float | None:
        """Over the layers' matrices, scales included. None where their packing is unknown."""
        known = [matrix for matrix in self.matrices() if matrix.format]
        weights = sum(matrix.inputs * matrix.outputs for matrix in known)
        if not weights or all(matrix.format not in (self.format, *SCALED_PACKINGS) for matrix in known):
            return None
        return 8 * sum(matrix.nbytes for matrix in known) / weights

    @property
    def format_label(self) -> str:
        sample = next((matrix for matrix in self.matrices() if matrix.format == self.format), None)
        if scaled := self._scaled_packings:
            return " and ".join(scaled) if self.format == "fp8" else f"{self.format} {' and '.join(scaled)}"
        if sample is None:
            return self.format
        if self.format == "unquantized":
            return sample.parts["weight"].dtype.replace("F", "FP").replace("BFP", "BF")
        if self.format in ("gptq", "awq"):
            return f"{self.format.upper()} {sample.packed_bits}-bit"
        return f"{self.format.upper()} {self.bits_per_weight:.2f} bpw"

    @cached_property
    def _scaled_packings(self) -> list[str]:
        """Such as FP8 and INT4."""

        def name(matrix: Module) -> str:
            if matrix.format == PACKED_INT:
                return f"INT{8 * matrix.parts['weight_packed'].nbytes // max(1, matrix.inputs * matrix.outputs)}"
            return str(matrix.format).upper()

        return sorted({name(matrix) for matrix in self.matrices() if matrix.format in SCALED_PACKINGS})

    @property
    def unusual_mixers(self) -> list[MixerKind]:
        """The kinds of layer in this model that do not cache a key and a value for each token."""
        usual = (MixerKind.FULL, MixerKind.SLIDING)
        unusual = (layer for layer in self.layers if layer.kind not in usual or not isinstance(layer.mixer, Attention))
        return list(dict.fromkeys(layer.kind for layer in unusual))

    @property
    def cache_bytes_per_token(self) -> int | None:
        """For FP16 keys and values. None if some layers keep something else."""
        if set(self.unusual_mixers) - {MixerKind.NONE}:
            return None
        return sum(4 * layer.kv_width for layer in self.layers)
