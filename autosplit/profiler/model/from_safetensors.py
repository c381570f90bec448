"""From a flat list of tensors to layers, attention shapes and a format."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.profiler.model.config import architecture_of, number, quantization_method, text_settings
from autosplit.profiler.model.modules import Module, group_modules, role_of
from autosplit.profiler.model.spec import Attention, Dimensions, Layer, ModelSpec
from autosplit.profiler.sources.headers import Headers

_LAYER = re.compile(r"((?:.*?\.)??(?:layers|layer|h|blocks))\.(\d{1,6})(?:\.(.*))?", re.ASCII)
_NOT_TEXT = re.compile(r"vision|visual|audio|(^|\.)mtp\.|multi_modal|projector")
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "tok_embeddings", "word_embeddings", "embeddings", "embedding")
_POSITIONS = ("wpe", "embed_positions")
_NORMS = ("norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm")
_HEADS = ("lm_head", "embed_out", "output", "output_layer")
_SCHEMES = {
    Attention.LATENT: re.compile(r"kv_[ab]_proj|wkv_[ab]"),
    Attention.RECURRENT: re.compile(r"linear_attn|mamba|conv1d|(^|\.)conv\.|rg_lru|time_mix"),
    Attention.CROSS: re.compile(r"cross_att|encoder_attn"),
}
_LAYER_TYPES = {
    "full_attention": Attention.FULL,
    "attention": Attention.FULL,
    "sliding_attention": Attention.SLIDING,
    "chunked_attention": Attention.SLIDING,
    "linear_attention": Attention.RECURRENT,
    "mamba": Attention.RECURRENT,
    "conv": Attention.RECURRENT,
}
# Settings with which a model says that its layers are not all built alike.
_MIXED_LAYERS = ("block_configs", "hybrid_override_pattern", "num_kv_shared_layers", "attention_k_eq_v")

Stack = dict[int, dict[str, Module]]


def build_model(headers: Headers) -> ModelSpec:
    settings = text_settings(headers.config)
    modules = group_modules(headers.files.values())
    prefix, stack = _text_stack(modules.values(), headers)
    count = number(settings, "layers") or max(stack) + 1
    stack = {index: {} for index in _empty_layers(settings)} | stack
    if missing := [index for index in range(count) if index not in stack]:
        raise _incomplete(headers, f"layer{'s' * (len(missing) > 1)} {_ranges(missing)} of {count}")

    in_layers = {module.name for index in range(count) for module in stack[index].values()}
    rest = [module for name, module in modules.items() if name not in in_layers]
    embedding, positions, norm, head = (_take(rest, names) for names in (_EMBEDDINGS, _POSITIONS, _NORMS, _HEADS))
    if embedding is None:
        raise _incomplete(headers, "the token embeddings")
    if head is None and settings.get("tie_word_embeddings") is False:
        raise _incomplete(headers, "the output head (lm_head)")

    dimensions = _dimensions(settings, embedding, stack[0])
    layers = tuple(_layer(index, stack[index], settings, dimensions) for index in range(count))
    _check_layers_are_whole(layers, settings, headers, prefix)
    formats = Counter(matrix.format for layer in layers for matrix in layer.matrices if matrix.format != "unquantized")
    packing = formats.most_common(1)[0][0] if formats else None
    if packing is None:
        # Only the tensors show a known packing; a label alone matters when the weights are not plain floats.
        plain = not formats and not any(t.dtype[0] in "UI" for m in stack[0].values() for t in m.parts.values())
        packing = "unquantized" if plain else quantization_method(settings) or "an unknown quantization"
    return ModelSpec(
        headers=headers,
        config=settings,
        architecture=architecture_of(headers.config),
        dimensions=dimensions,
        format=packing,
        layer_prefix=prefix,
        layers=layers,
        embedding=embedding,
        positions=positions,
        norm=norm,
        head=head,
        others=tuple(rest),
    )


def _text_stack(modules: Iterable[Module], headers: Headers) -> tuple[str, Stack]:
    """The largest numbered list of modules that is not a vision or audio tower."""
    stacks: dict[str, Stack] = {}
    sizes: Counter[str] = Counter()
    for module in modules:
        if match := _LAYER.fullmatch(module.name):
            prefix, index, name = match[1], int(match[2]), match[3] or ""
            module.in_attention, module.role = role_of(name)
            stacks.setdefault(prefix, {}).setdefault(index, {})[name] = module
            sizes[prefix] += module.nbytes
    for prefix, _ in sizes.most_common():
        if not _NOT_TEXT.search(prefix):
            return prefix, stacks[prefix]
    raise AutosplitError(
        f"There are no decoder layers in {listed(headers.files)}. autosplit plans decoder-only language models."
    )


def _empty_layers(settings: Mapping[str, Any]) -> list[int]:
    """Nemotron's search can remove both halves of a layer."""

    def removed(block: object, half: str) -> bool:
        return isinstance(block, dict) and isinstance(block.get(half), dict) and bool(block[half].get("no_op"))

    blocks = enumerate(settings["block_configs"] if isinstance(settings.get("block_configs"), list) else [])
    return [index for index, block in blocks if removed(block, "attention") and removed(block, "ffn")]


def _take(modules: list[Module], names: Sequence[str]) -> Module | None:
    for position, module in enumerate(modules):
        outside = not _NOT_TEXT.search(module.name) and not _LAYER.fullmatch(module.name)
        if outside and module.name.rpartition(".")[2] in names:
            return modules.pop(position)
    return None


def _width(modules: Mapping[str, Module], role: str) -> int:
    return next((module.outputs for module in modules.values() if module.role == role), 0)


def _dimensions(settings: Mapping[str, Any], embedding: Module, first: Mapping[str, Module]) -> Dimensions:
    """Nested configs leave out what equals a class default, so the tensors fill the gaps."""
    hidden = number(settings, "hidden") or embedding.inputs
    heads, head_dim = number(settings, "heads"), number(settings, "head_dim")
    queries, stored = _width(first, "q"), [m.inputs for m in (embedding, *first.values()) if m.format and m.inputs]
    if stored and all(abs(width - hidden) >= 128 for width in stored):  # beyond any padding
        raise AutosplitError(
            f"config.json gives a hidden size of {hidden}, and the weights have {stored[0]}. "
            "Download the config.json that belongs to them."
        )
    if not head_dim and (norm := first.get("self_attn.q_norm")) and "weight" in norm.parts:
        per_head = norm.parts["weight"].elements
        head_dim = per_head if per_head < queries else None
    head_dim = head_dim or (hidden // heads if heads else 0)
    heads = heads or (queries // head_dim if head_dim else 0)
    if settings.get("multi_query") is True and not settings.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        from_tensors = _width(first, "k") // head_dim if head_dim else 0
        kv_heads = number(settings, "kv_heads", "num_kv_heads") or min(from_tensors, heads) or heads
    return Dimensions(
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=number(settings, "vocabulary") or embedding.outputs,
        max_context=number(settings, "context"),
        experts=number(settings, "experts") or 0,
        active_experts=number(settings, "active_experts") or 0,
    )


def _layer(index: int, modules: dict[str, Module], settings: Mapping[str, Any], dimensions: Dimensions) -> Layer:
    attention = _attention(index, modules, settings)
    configured = dimensions.kv_heads * dimensions.head_dim
    stored = _width(modules, "k")
    # EXL2 and EXL3 pad a matrix by less than 128 columns. A larger difference is this layer's own width.
    width = configured if not stored or 0 <= stored - configured < 128 else stored
    if attention.has_plain_cache and not dimensions.heads:
        raise AutosplitError("config.json does not give num_attention_heads. Download the model's own config.json.")
    if attention.has_plain_cache and not width:
        attention = Attention.UNKNOWN
    return Layer(index, modules, attention, width if attention.has_plain_cache else 0)


def _attention(index: int, modules: Mapping[str, Module], settings: Mapping[str, Any]) -> Attention:
    names = " ".join(f".{name}." for name in modules if ".experts." not in name)
    for scheme, pattern in _SCHEMES.items():
        if pattern.search(names):
            return scheme
    if settings.get("kv_lora_rank"):
        return Attention.LATENT
    types = settings.get("layer_types")
    declared = Attention.FULL
    if isinstance(types, list) and index < len(types):
        declared = _LAYER_TYPES.get(str(types[index]), Attention.UNKNOWN)
    roles = {module.role for module in modules.values() if module.in_attention}
    if "k" in roles and settings.get("attention_k_eq_v"):  # the values come from the keys' projection
        roles.add("v")
    if not declared.has_plain_cache or "qkv" in roles or {"q", "k", "v"} <= roles:
        return declared
    return Attention.UNKNOWN if roles else Attention.NONE


def _check_layers_are_whole(
    layers: Sequence[Layer], settings: Mapping[str, Any], headers: Headers, prefix: str
) -> None:
    """A layer that has only some of another layer's projections has lost the rest."""
    if any(settings.get(key) for key in _MIXED_LAYERS):
        return
    projections = [frozenset(name for name, module in layer.modules.items() if module.role) for layer in layers]
    kinds = set(projections)
    for layer, present in zip(layers, projections, strict=True):
        if layer.attention is not Attention.RECURRENT and (whole := next((k for k in kinds if present < k), None)):
            raise _incomplete(headers, listed((f"{prefix}.{layer.index}.{n}" for n in sorted(whole - present)), most=3))


def _incomplete(headers: Headers, what: str) -> AutosplitError:
    return AutosplitError(
        f"{headers.name} is incomplete: {what} cannot be found in {listed(headers.files, last='or', most=4)}. "
        "Download the missing weights, and check that config.json belongs to this model."
    )


def _ranges(numbers: Sequence[int]) -> str:
    known = set(numbers)
    starts, ends = (sorted(n for n in known if n + step not in known) for step in (-1, 1))
    return listed(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
