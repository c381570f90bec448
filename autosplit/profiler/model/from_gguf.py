"""From a GGUF file's metadata and tensors to a `ModelSpec`. The tensors' names are the same in every architecture."""

from __future__ import annotations

import math
import re

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.profiler.model.families import family_of, slides
from autosplit.profiler.model.layers import (
    Attention,
    LayerSpec,
    Matrix,
    Mixer,
    MixerKind,
    Projections,
    UnsizedMixer,
    feed_forward_of,
)
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Declared, Dimensions, ModelSpec
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import Tensor

ARCHITECTURE = "general.architecture"
_MOST_LAYERS = 4096
_FLOATS = ("F32", "F16", "BF16")
_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)", re.ASCII)
_ROLES = {"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_output": "o", "attn_qkv": "qkv", "ffn_gate_inp": "router"}
_ROLES |= {f"ffn_{role}{kind}": role for role in ("gate", "up", "down", "gate_up") for kind in ("", "_exps", "_shexp")}
_TELLING_NAMES = {MixerKind.LATENT: ("attn_kv_a",), MixerKind.RECURRENT: ("ssm_", "time_mix", "shortconv")}


class _Metadata:
    def __init__(self, headers: Headers) -> None:
        self._headers, self.architecture = headers, str(headers.config[ARCHITECTURE])

    def number(self, key: str, layer: int | None = None, default: int = 0) -> int:
        """Some settings have a value for each layer. With no layer given, that is their largest."""
        value = self._headers.config.get(f"{self.architecture}.{key}", default)
        values = value if isinstance(value, list) else [value] * ((layer or 0) + 1)
        if len(values) <= (layer or 0) or not all(isinstance(each, int) and 0 <= each < 2**32 for each in values):
            raise AutosplitError(f"{self._headers.name} has a damaged setting, {key}. Download it again.")
        return int(max(values) if layer is None else values[layer])


def build_model(headers: Headers) -> ModelSpec:
    metadata = _Metadata(headers)
    count, rest = metadata.number("block_count"), _modules(headers)
    embedding = rest.pop("token_embd", None)
    if not (0 < count <= _MOST_LAYERS and embedding and embedding.format and metadata.number("embedding_length")):
        raise AutosplitError(
            f"{headers.name} is not a whole language model. It may be a vision projector, an adapter, or a later part "
            "of a split file. Name the model's own file."
        )
    stack: list[dict[str, Module]] = [{} for _ in range(count)]
    for name in list(rest):
        if (match := _IN_LAYER.fullmatch(name)) and int(match[1]) < count:
            module = stack[int(match[1])][match[2]] = rest.pop(name)
            module.in_attention, module.role = match[2].startswith("attn_"), _ROLES.get(match[2])
    lost = [i for i, modules in enumerate(stack) if not modules and metadata.number("feed_forward_length", i, 1)]
    if lost:
        raise AutosplitError(f"{headers.name} is incomplete: it lacks layer {listed(lost)}. Download it again.")
    hidden, heads = metadata.number("embedding_length"), metadata.number("attention.head_count")
    dimensions = Dimensions(
        hidden=hidden,
        heads=heads,
        kv_heads=metadata.number("attention.head_count_kv", default=heads),
        head_dim=metadata.number("attention.key_length", default=hidden // max(1, heads)),
        vocabulary=embedding.outputs,
        max_context=metadata.number("context_length") or None,
        experts=metadata.number("expert_count"),
        active_experts=metadata.number("expert_used_count"),
    )
    norm, head = rest.pop("output_norm", None), rest.pop("output", None)
    return ModelSpec(
        headers=headers,
        architecture=metadata.architecture,
        family=family_of(metadata.architecture),
        dimensions=dimensions,
        declared=Declared(),
        format="gguf",
        layer_prefix="blk",
        layers=tuple(_layer(index, modules, metadata, dimensions) for index, modules in enumerate(stack)),
        embedding=embedding,
        positions=None,
        norm=norm,
        head=head,
        others=tuple(rest.values()),
    )


def _modules(headers: Headers) -> dict[str, Module]:
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in (item for tensors in headers.files.values() for item in tensors.items()):
        name, dot, part = key.rpartition(".")
        parts.setdefault(name if dot and part in ("weight", "bias", "scale") else key, {})[part] = tensor
    modules = {name: Module(name, each, sum(tensor.nbytes for tensor in each.values())) for name, each in parts.items()}
    for module in modules.values():
        if (weight := module.parts.get("weight")) and len(weight.shape) > 1:
            module.format, module.inputs, module.outputs = "gguf", weight.shape[-1], math.prod(weight.shape[:-1])
    return modules


def _layer(index: int, modules: dict[str, Module], metadata: _Metadata, dimensions: Dimensions) -> LayerSpec:
    mixer = _mixer(index, modules, metadata, dimensions)
    predicts_ahead = index >= metadata.number("block_count") - metadata.number("nextn_predict_layers")
    if predicts_ahead and not isinstance(mixer, UnsizedMixer):
        return LayerSpec(index, {}, None, None)  # llama.cpp does not load it
    return LayerSpec(index, modules, mixer, feed_forward_of(modules, lambda name: name.endswith("_exps"), _matrix))


def _matrix(module: Module) -> Matrix:
    """Experts are stacked in one tensor, and this is one of them."""
    weight = module.parts["weight"]
    return Matrix(weight.shape[-1], weight.shape[-2], weight.dtype not in _FLOATS, "bias" in module.parts)


def _mixer(index: int, modules: dict[str, Module], metadata: _Metadata, dimensions: Dimensions) -> Mixer:
    for kind, starts in _TELLING_NAMES.items():
        if any(name.startswith(starts) for name in modules):
            return UnsizedMixer(kind)
    kv_heads = metadata.number("attention.head_count_kv", index, dimensions.heads)
    if not kv_heads:
        return None
    if metadata.number("attention.value_length", default=dimensions.head_dim) != dimensions.head_dim:
        return UnsizedMixer(MixerKind.UNKNOWN)
    # The pattern is fixed in llama.cpp's code. In a family that has none there, it ignores the file's window.
    family = family_of(metadata.architecture)
    window = metadata.number("attention.sliding_window", default=family.usual_window)
    if not (family.sliding_period and slides(index, family.sliding_period)):
        window = 0
    return Attention(Projections.of(modules), kv_heads * dimensions.head_dim, window, "attn_q_norm" in modules)
