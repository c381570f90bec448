"""From a GGUF file's settings and tensors to layers. Their names are the same in every architecture."""

from __future__ import annotations

import math
import re

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Attention, Dimensions, Layer, ModelSpec
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import Tensor

ARCHITECTURE = "general.architecture"
_MOST_LAYERS = 4096
_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)", re.ASCII)
_ROLES = {"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_output": "o", "attn_qkv": "qkv", "ffn_gate_inp": "router"}
_ROLES |= {f"ffn_{role}{kind}": role for role in ("gate", "up", "down", "gate_up") for kind in ("", "_exps", "_shexp")}
_SCHEMES = {Attention.LATENT: ("attn_kv_a",), Attention.RECURRENT: ("ssm_", "time_mix", "shortconv")}
# Which layers slide is fixed in llama.cpp's code: all but the last of every so many. Other windows are ignored there.
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "gpt-oss": 2, "olmo2": 4}
_USUAL_WINDOWS = {"gemma2": 4096}


class _Settings:
    def __init__(self, headers: Headers) -> None:
        self._headers, self.architecture = headers, str(headers.config[ARCHITECTURE])

    def number(self, key: str, layer: int | None = None, default: int = 0) -> int:
        """Some settings have a value for each layer. With no layer given, that is their largest."""
        value = self._headers.config.get(f"{self.architecture}.{key}", default)
        values = value if isinstance(value, list) else [value] * ((layer or 0) + 1)
        if len(values) <= (layer or 0) or not all(isinstance(each, int) and 0 <= each < 2**32 for each in values):
            raise AutosplitError(f"{self._headers.name} has a damaged setting, {key}. Download it again.")
        return int(max(values) if layer is None else values[layer])


def window_of(checkpoint: ModelSpec) -> int:
    return _window(_Settings(checkpoint.headers))


def _window(settings: _Settings) -> int:
    return settings.number("attention.sliding_window", default=_USUAL_WINDOWS.get(settings.architecture, 0))


def build_model(headers: Headers) -> ModelSpec:
    settings = _Settings(headers)
    count, rest = settings.number("block_count"), _modules(headers)
    embedding = rest.pop("token_embd", None)
    if not (0 < count <= _MOST_LAYERS and embedding and embedding.format and settings.number("embedding_length")):
        raise AutosplitError(
            f"{headers.name} is not a whole language model. It may be a vision projector, an adapter, or a later part "
            "of a split file. Name the model's own file."
        )
    stack: list[dict[str, Module]] = [{} for _ in range(count)]
    for name in list(rest):
        if (match := _IN_LAYER.fullmatch(name)) and int(match[1]) < count:
            module = stack[int(match[1])][match[2]] = rest.pop(name)
            module.in_attention, module.role = match[2].startswith("attn_"), _ROLES.get(match[2])
    lost = [i for i, modules in enumerate(stack) if not modules and settings.number("feed_forward_length", i, 1)]
    if lost:
        raise AutosplitError(f"{headers.name} is incomplete: it lacks layer {listed(lost)}. Download it again.")
    hidden, heads = settings.number("embedding_length"), settings.number("attention.head_count")
    dimensions = Dimensions(
        hidden=hidden,
        heads=heads,
        kv_heads=settings.number("attention.head_count_kv", default=heads),
        head_dim=settings.number("attention.key_length", default=hidden // max(1, heads)),
        vocabulary=embedding.outputs,
        max_context=settings.number("context_length") or None,
        experts=settings.number("expert_count"),
        active_experts=settings.number("expert_used_count"),
    )
    norm, head = rest.pop("output_norm", None), rest.pop("output", None)
    return ModelSpec(
        headers=headers,
        config=headers.config,
        architecture=settings.architecture,
        dimensions=dimensions,
        format="gguf",
        layer_prefix="blk",
        layers=tuple(_layer(index, modules, settings, dimensions) for index, modules in enumerate(stack)),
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


def _layer(index: int, modules: dict[str, Module], settings: _Settings, dimensions: Dimensions) -> Layer:
    for scheme, starts in _SCHEMES.items():
        if any(name.startswith(starts) for name in modules):
            return Layer(index, modules, scheme, 0)
    if index >= settings.number("block_count") - settings.number("nextn_predict_layers"):
        return Layer(index, {}, Attention.NONE, 0)  # it predicts further tokens, and llama.cpp skips it
    kv_heads = settings.number("attention.head_count_kv", index, dimensions.heads)
    if not kv_heads:
        return Layer(index, modules, Attention.NONE, 0)
    if settings.number("attention.value_length", default=dimensions.head_dim) != dimensions.head_dim:
        return Layer(index, modules, Attention.UNKNOWN, 0)
    period = _SLIDING_PERIODS.get(settings.architecture, 1) if _window(settings) else 1
    kind = Attention.SLIDING if index % period < period - 1 else Attention.FULL
    return Layer(index, modules, kind, kv_heads * dimensions.head_dim)
