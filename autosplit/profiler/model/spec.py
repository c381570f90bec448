"""What the profiler knows about a model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from autosplit.profiler.model.modules import Module
from autosplit.profiler.sources.headers import Headers


class Attention(Enum):
    FULL = "full attention"
    SLIDING = "sliding-window attention"
    LATENT = "multi-head latent attention (MLA)"
    RECURRENT = "linear attention or recurrent (state-space) layers"
    CROSS = "cross-attention"
    NONE = "layers with no attention"
    UNKNOWN = "an attention scheme that autosplit does not recognise"

    @property
    def has_plain_cache(self) -> bool:
        return self in (Attention.FULL, Attention.SLIDING)


@dataclass(frozen=True)
class Layer:
    index: int
    modules: Mapping[str, Module]  # by name within the layer
    attention: Attention
    kv_width: int  # key (or value) elements per token; 0 unless the cache is plain

    @cached_property
    def nbytes(self) -> int:
        return sum(module.nbytes for module in self.modules.values())

    @property
    def attention_bytes(self) -> int:
        return sum(module.nbytes for module in self.modules.values() if module.in_attention)

    @cached_property
    def matrices(self) -> list[Module]:
        """The projections that a quantizer works on."""
        return [module for module in self.modules.values() if module.role not in (None, "router")]


@dataclass(frozen=True)
class Dimensions:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_context: int | None
    experts: int
    active_experts: int


@dataclass(frozen=True)
class ModelSpec:
    headers: Headers
    config: Mapping[str, Any]  # with the text model's settings lifted to the top
    architecture: str
    dimensions: Dimensions
    format: str  # gptq, awq, exl2, exl3, unquantized, or the name that config.json gives
    layer_prefix: str
    layers: tuple[Layer, ...]
    embedding: Module
    positions: Module | None
    norm: Module | None
    head: Module | None  # None where it is tied to the embedding
    others: tuple[Module, ...]  # vision towers, prediction layers and the like

    @property
    def name(self) -> str:
        return self.headers.name

    def matrices(self) -> Iterator[Module]:
        return (matrix for layer in self.layers for matrix in layer.matrices)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensors in self.headers.files.values() for tensor in tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for checkpoints that cost the same, whatever their names, files or weights."""
        tensors = sorted(
            (key, tensor.dtype, tensor.shape) for file in self.headers.files.values() for key, tensor in file.items()
        )
        facts = [self.architecture, self.dimensions.heads, self.dimensions.kv_heads, tensors]
        import hashlib

        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    @cached_property
    def bits_per_weight(self) -> float | None:
        """Over the layers' matrices, scales included. None where their packing is unknown."""
        known = [matrix for matrix in self.matrices() if matrix.format]
        weights = sum(matrix.inputs * matrix.outputs for matrix in known)
        if not weights or all(matrix.format != self.format for matrix in known):
            return None
        return 8 * sum(matrix.nbytes for matrix in known) / weights

    @property
    def format_label(self) -> str:
        sample = next((matrix for matrix in self.matrices() if matrix.format == self.format), None)
        if sample is None:
            return self.format
        if self.format == "unquantized":
            return sample.parts["weight"].dtype.replace("F", "FP").replace("BFP", "BF")
        if self.format in ("gptq", "awq"):
            return f"{self.format.upper()} {sample.packed_bits}-bit"
        return f"{self.format.upper()} {self.bits_per_weight:.2f} bpw"

    @property
    def unsized_attention(self) -> list[Attention]:
        """The schemes in this model whose cache is not a key and a value for every token."""
        return [kind for kind in dict.fromkeys(layer.attention for layer in self.layers) if not kind.has_plain_cache]

    @property
    def cache_bytes_per_token(self) -> int | None:
        """For FP16 keys and values."""
        if set(self.unsized_attention) - {Attention.NONE}:
            return None
        return sum(4 * layer.kv_width for layer in self.layers)
