"""The models that ExLlama reads, and the tensors that it loads for each block."""

from __future__ import annotations

import re
from collections.abc import Sequence

from autosplit.common.errors import Unsupported
from autosplit.common.text import listed
from autosplit.common.units import round_up
from autosplit.loaders.exllama_shared.encoding import Accounting, Item
from autosplit.memory.allocator import GRANULE, MIN_BLOCK
from autosplit.memory.streams import Stream, Tensors
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec

_MATRICES = {f"self_attn.{x}_proj" for x in "qkvo"} | {f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_NORMS = {"input_layernorm", "post_attention_layernorm"}
_SKIPPED = re.compile(r"_proj\.bias$|\.rotary_emb\.inv_freq$")  # `_skip_key`
_COUNTED_BYTES = {"weight": 2, "qweight": 4, "qzeros": 4, "scales": 2, "g_idx": 0}  # `_layer_dtype_size`


class ExLlamaWeights:
    """The blocks are the layers, and then the head. The final norm stays with the last layer."""

    def __init__(self, model: ModelSpec) -> None:
        norm, head = _norm_and_head(model)
        layers = [list(layer.modules.values()) for layer in model.layers]
        self.stream = Stream([_tensors(modules) for modules in (*layers[:-1], [*layers[-1], norm], [head])])
        # The loader takes the first layer's size for every layer's.
        layer_item, norm_item, head_item = (Item(_counted(modules)) for modules in (layers[0], [norm], [head]))
        self.accounting = Accounting([*[[layer_item]] * (len(layers) - 1), [layer_item, norm_item], [head_item]])
        self.mlp_width = model.layers[0].modules["mlp.up_proj"].outputs
        self.largest_dequantized = 2 * max(matrix.inputs * matrix.outputs for matrix in model.matrices())
        # For act-order, make_sequential in q4_matrix.cu allocates a row map and a temporary copy outside PyTorch.
        reordered = [matrix for matrix in model.layers[0].matrices if matrix.has_row_order]
        self.row_maps_per_layer = sum(round_up(4 * matrix.inputs, MIN_BLOCK) for matrix in reordered)
        self.reorder_copy = round_up(max((matrix.parts["qweight"].nbytes for matrix in reordered), default=0), GRANULE)


def _norm_and_head(model: ModelSpec) -> tuple[Module, Module]:
    """Raises Unsupported for a model that ExLlama cannot load."""
    dimensions = model.dimensions
    for layer in model.layers:
        names = {name for name in layer.modules if not name.endswith("rotary_emb")}
        if model.layer_prefix != "model.layers" or names != _MATRICES | _NORMS:
            raise Unsupported(f"it reads only layers built like Llama's, and these ({model.architecture}) differ")
        if any(matrix.format != "gptq" or matrix.packed_bits != 4 for matrix in layer.matrices):
            raise Unsupported("it reads GPTQ only with every matrix at 4 bits")
        if layer.kv_width != dimensions.kv_heads * (dimensions.hidden // dimensions.heads):
            raise Unsupported("it needs heads of hidden_size / num_attention_heads, in every layer")
    if model.norm is None or model.head is None or model.head.format != "unquantized":
        raise Unsupported("it needs a final norm and an unquantized lm_head of the model's own")
    if model.others:
        raise Unsupported(f"it stops at tensors that it doesn't know, such as {model.others[0].name}")
    return model.norm, model.head


def _loaded(modules: Sequence[Module]) -> list[tuple[str, int]]:
    """Each tensor's kind and number of elements, in the order of their names."""
    named = ((f"{module.name}.{part}", part, t.elements) for module in modules for part, t in module.parts.items())
    loaded = [(part, elements) for name, part, elements in sorted(named) if not _SKIPPED.search(name)]
    if unknown := {part for part, _ in loaded} - set(_COUNTED_BYTES):
        raise Unsupported(f"it stops at the {listed(sorted(unknown))} of {modules[0].name}")
    return loaded


def _counted(modules: Sequence[Module]) -> int:
    return sum(elements * _COUNTED_BYTES[part] for part, elements in _loaded(modules))


def _tensors(modules: Sequence[Module]) -> Tensors:
    """Floats are converted to FP16 on the CPU, so only that size reaches the card."""
    tensors = Tensors()
    for part, elements in _loaded(modules):
        if part == "g_idx":  # it is freed after loading, so it is not a weight, but its space is seldom used again
            tensors.keep(4 * elements)
            tensors.nbytes -= 4 * elements
        else:
            tensors.keep(elements * _COUNTED_BYTES[part])
    return tensors
