"""From config.json and the tensors of safetensors files to a `ModelSpec`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autosplit.common.errors import AutosplitError, Unsupported
from autosplit.common.text import listed
from autosplit.profiler.model.config import (
    architecture_of,
    number,
    packed_bit_widths,
    quantization_method,
    text_settings,
)
from autosplit.profiler.model.families import family_of
from autosplit.profiler.model.layers import LayerSpec, MixerKind, feed_forward_of
from autosplit.profiler.model.mixers import mixer_of
from autosplit.profiler.model.modules import (
    SCALED_PACKINGS,
    Module,
    group_modules,
    is_expert,
    outputs_of,
    read_packed_widths,
    role_of,
)
from autosplit.profiler.model.rope import RopeScaling, rope_scaling
from autosplit.profiler.model.spec import Declared, Dimensions, ModelSpec
from autosplit.profiler.sources.headers import Headers

_LAYER = re.compile(r"((?:.*?\.)??(?:layers|layer|h|blocks))\.(\d{1,6})(?:\.(.*))?", re.ASCII)
_NOT_TEXT = re.compile(r"vision|visual|audio|(^|\.)mtp\.|multi_modal|projector")
_EMBEDDINGS = (
    "embed_tokens",
    "wte",
    "embed_in",
    "tok_embeddings",
    "word_embeddings",
    "embeddings",
    "embedding",
    "embed",
)
_POSITIONS = ("wpe", "embed_positions")
_NORMS = ("norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm")
_HEADS = ("lm_head", "embed_out", "output", "output_layer", "head")
# Settings with which a model says that its layers are not all built alike.
_MIXED_LAYERS = (
    "block_configs",
    "hybrid_override_pattern",
    "layers_block_type",
    "num_kv_shared_layers",
    "attention_k_eq_v",
    "compress_ratios",
    "indexer_types",
)

Stack = dict[int, dict[str, Module]]


def build_model(headers: Headers) -> ModelSpec:
    settings = text_settings(headers.config)
    modules = group_modules(headers.files.values())
    read_packed_widths(modules.values(), packed_bit_widths(settings), number(settings, "hidden") or 0)
    prefix, stack = _text_stack(modules.values(), headers)
    count = number(settings, "layers") or max(stack) + 1
    stack = {index: {} for index in _empty_layers(settings)} | stack
    if missing := [index for index in range(count) if index not in stack]:
        noun = "layers" if len(missing) > 1 else "layer"
        raise _incomplete(headers, f"{noun} {_ranges(missing)} of {count}")

    in_layers = {module.name for index in range(count) for module in stack[index].values()}
    rest = [module for name, module in modules.items() if name not in in_layers]
    embedding, positions, norm, head = (
        _remove_named(rest, names) for names in (_EMBEDDINGS, _POSITIONS, _NORMS, _HEADS)
    )
    if embedding is None:
        raise _incomplete(headers, "the token embeddings")
    if head is None and settings.get("tie_word_embeddings") is False:
        raise _incomplete(headers, "the output head (lm_head)")

    dimensions = _dimensions(settings, embedding, stack[0])
    architecture, declared = architecture_of(headers.config), _declared(headers.config, settings)
    family = family_of(architecture, declared.model_type)
    layers = []
    for index in range(count):
        mixer = mixer_of(index, stack[index], settings, family, dimensions)
        layers.append(LayerSpec(index, stack[index], mixer, feed_forward_of(stack[index], is_expert)))
    _check_layers_are_whole(layers, settings, headers, prefix)
    return ModelSpec(
        headers=headers,
        architecture=architecture,
        family=family,
        dimensions=dimensions,
        declared=declared,
        format=_format(layers, settings),
        layer_prefix=prefix,
        layers=tuple(layers),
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
    raise Unsupported(
        f"There are no decoder layers in {listed(headers.files)}. autosplit plans decoder-only language models."
    )


def _empty_layers(settings: Mapping[str, Any]) -> list[int]:
    """Layers with no tensors: Nemotron's architecture search can remove both halves of one."""

    def removed(block: Mapping[str, Any], half: str) -> bool:
        return isinstance(block.get(half), dict) and bool(block[half].get("no_op"))

    blocks = enumerate(_block_configs(settings))
    return [index for index, block in blocks if removed(block, "attention") and removed(block, "ffn")]


def _remove_named(modules: list[Module], names: Sequence[str]) -> Module | None:
    for position, module in enumerate(modules):
        outside = not _NOT_TEXT.search(module.name) and not _LAYER.fullmatch(module.name)
        if outside and module.name.rpartition(".")[2] in names:
            return modules.pop(position)
    return None


def _dimensions(settings: Mapping[str, Any], embedding: Module, first: Mapping[str, Module]) -> Dimensions:
    """Nested configs leave out what equals a class default, so the tensors fill the gaps."""
    hidden = number(settings, "hidden") or embedding.inputs
    heads, head_dim = number(settings, "heads"), number(settings, "head_dim")
    queries, stored = outputs_of(first, "q"), [m.inputs for m in (embedding, *first.values()) if m.format and m.inputs]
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
        from_tensors = outputs_of(first, "k") // head_dim if head_dim else 0
        kv_heads = number(settings, "kv_heads", "num_kv_heads") or min(from_tensors, heads) or heads
    return Dimensions(
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=number(settings, "vocabulary") or embedding.outputs,
        max_context=number(settings, "context"),
        experts=number(settings, "experts") or 0,
        active_experts=max(number(each, "active_experts") or 0 for each in (settings, *_block_configs(settings))),
        streams=number(settings, "streams") or (4 if "attn_hyper_connection.hc_norm" in first else 1),
    )


def _block_configs(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each layer's own settings, in a model that came from Nemotron's architecture search."""
    blocks = settings.get("block_configs")
    return [block if isinstance(block, dict) else {} for block in blocks] if isinstance(blocks, list) else []


def _format(layers: Sequence[LayerSpec], settings: Mapping[str, Any]) -> str:
    """The tensors decide. The config's label counts where they are a packing with scales, or one that is unknown."""
    formats = Counter(matrix.format for layer in layers for matrix in layer.matrices if matrix.format != "unquantized")
    if formats and (commonest := formats.most_common(1)[0][0]) and commonest not in SCALED_PACKINGS:
        return commonest
    tensors = (tensor for module in layers[0].modules.values() for tensor in module.parts.values())
    integers = {tensor.dtype for tensor in tensors if tensor.dtype.startswith(("U", "I"))}
    if not formats and integers <= {"I64"}:  # which holds indices, such as DeepSeek-V4's table of experts
        return "unquantized"
    return quantization_method(settings) or "an unknown quantization"


def _declared(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Declared:
    dtype, quantization = settings.get("dtype") or settings.get("torch_dtype"), settings.get("quantization_config")
    taps = settings.get("dspark_target_layer_ids")
    return Declared(
        model_type=str(config.get("model_type")),
        dtype=str(dtype) if dtype else None,
        tied_head=settings.get("tie_word_embeddings") is True,
        attention_bias=bool(settings.get("attention_bias")),
        state_dtype=str(settings["mamba_ssm_dtype"]) if "mamba_ssm_dtype" in settings else None,
        softcap=bool(settings.get("attn_logit_softcapping")),
        eager_attention="eager" in (config.get("_attn_implementation"), config.get("attn_implementation")),
        per_layer_inputs=bool(settings.get("hidden_size_per_layer_input")),
        experts_beside_mlp=bool(settings.get("enable_moe_block")),
        tapped_layers=tuple(each for each in taps if type(each) is int) if isinstance(taps, list) else (),
        drafted_block=number(settings, "dspark_block_size") or 0,
        quantization=quantization if isinstance(quantization, dict) else None,
        rope_scaling=_rope_scaling(settings),
        rotary_share=_rotary_share(settings),
    )


def _rotary_share(settings: Mapping[str, Any]) -> float:
    rope = settings.get("rope_parameters")
    share = (rope if isinstance(rope, dict) else {}).get("partial_rotary_factor", settings.get("partial_rotary_factor"))
    return share if isinstance(share, float) and 0 < share < 1 else 1.0


def _rope_scaling(settings: Mapping[str, Any]) -> RopeScaling | None:
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")  # the second is transformers 5's name
    if not isinstance(rope, dict):
        return None
    kind, original = rope.get("rope_type") or rope.get("type"), rope.get("original_max_position_embeddings")
    return rope_scaling(kind, rope.get("factor"), original, number(settings, "context"))


def _check_layers_are_whole(
    layers: Sequence[LayerSpec], settings: Mapping[str, Any], headers: Headers, prefix: str
) -> None:
    """A layer that has only some of another layer's projections has lost the rest."""
    if any(settings.get(key) for key in _MIXED_LAYERS):
        return
    projections = [frozenset(name for name, module in layer.modules.items() if module.role) for layer in layers]
    kinds = set(projections)
    for layer, present in zip(layers, projections, strict=True):
        if layer.kind is not MixerKind.RECURRENT and (whole := next((k for k in kinds if present < k), None)):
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
