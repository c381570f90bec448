"""ExLlamaV2's modules: what each counts against the split, and what loading it really allocates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.loaders.exllamav2.architectures import Architecture
from autosplit.memory.allocator import GRANULE
from autosplit.memory.streams import Tensors
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Layer, ModelSpec
from autosplit.profiler.sources.safetensors import Tensor

MAX_DQ_ELEMENTS = 512 * 2**20  # config.max_dq_size
BUFFER_PADDING = 128  # added to most sizes in attn.py, mlp.py and linear.py
_COLUMN_STEP = 32  # linear.py pads outputs to this


class Shape(NamedTuple):
    """All that the scratch buffer and the forward pass need to know of a module."""

    kind: str  # attention, mlp, moe or head
    quantized: bool
    width: int = 0  # of the MLP, one expert, or the vocabulary
    gated: bool = True
    windowed: bool = False
    after_cache: bool = False  # it follows the last attention, where a prompt's pass ends (last_kv_layer_idx)


@dataclass
class Part:
    """One entry of model.modules. A parallel block has two shapes."""

    shapes: tuple[Shape, ...]
    footprint: int = 0  # weight_footprint
    dq: tuple[int, ...] = ()  # temp_dq_size, for each shape
    main: Tensors = field(default_factory=Tensors)  # on the default stream
    side: Tensors = field(default_factory=Tensors)  # on the card's own stream, through safe_move_tensor
    first_matrix_end: int | None = None  # where in main.large a card's buffers are made, if this part comes first
    reorder_copy: int = 0  # make_sequential in q_matrix.cu, outside PyTorch
    quantized_weights: int = 0


def build_parts(checkpoint: ModelSpec, architecture: Architecture) -> list[Part]:
    parts = [part for layer in checkpoint.layers for part in _layer_parts(layer, checkpoint, architecture)]
    assert checkpoint.norm is not None
    _load_norm(parts[-1], checkpoint.norm)
    if checkpoint.positions:
        _load_norm(parts[0], checkpoint.positions)

    # Without a head of its own, the model gets a second copy of its embeddings, this time on the card.
    matrix = checkpoint.head or checkpoint.embedding
    head = Part((Shape("head", matrix.quantized, round_up(checkpoint.dimensions.vocabulary, _COLUMN_STEP)),))
    _load_matrices(head, [matrix])
    head.quantized_weights = 0  # the converter sets the head's bits apart
    return [*parts, head]


def _layer_parts(layer: Layer, checkpoint: ModelSpec, architecture: Architecture) -> list[Part]:
    dimensions = checkpoint.dimensions
    roles: dict[str | None, list[Module]] = {}
    for matrix in _taken_apart(layer, checkpoint):
        roles.setdefault(matrix.role, []).append(matrix)
    norms = [m for m in layer.modules.values() if not m.role and not m.format and "weight" in m.parts]
    head_norms = [norm for norm in norms if norm.name.endswith(("q_norm", "k_norm"))]
    norms = [norm for norm in norms if norm not in head_norms]

    up = roles["up"][0]
    windowed = architecture.alternating_window and layer.index % 2 == 0
    attention = Part((Shape("attention", roles["q"][0].quantized, windowed=windowed),))
    kind, is_last = "moe" if architecture.moe else "mlp", layer is checkpoint.layers[-1] and not architecture.parallel
    mlp = Part((Shape(kind, up.quantized, up.outputs, "gate" in roles, after_cache=is_last),))
    if architecture.parallel:
        attention = mlp = Part(attention.shapes + mlp.shapes)
    for position, norm in enumerate(norms):
        part = attention if 2 * position < len(norms) else mlp
        part.footprint += 2 * dimensions.hidden
        _load_norm(part, norm)
    _load_matrices(attention, [roles[role][0] for role in "qkvo"])
    for norm in head_norms:  # each counts as a whole norm, and is repeated for every head
        attention.footprint += 2 * dimensions.hidden
        heads = dimensions.heads if norm.name.endswith("q_norm") else dimensions.kv_heads
        attention.main.keep(2 * heads * dimensions.head_dim)

    if architecture.moe:
        for router in roles.get("router", []):
            mlp.footprint += router.nbytes
            _load_norm(mlp, router)
        experts = zip(*(sorted(roles[role], key=_expert_order) for role in ("gate", "down", "up")), strict=False)
        _load_matrices(mlp, [matrix for expert in experts for matrix in expert])
    else:
        _load_matrices(mlp, [*roles["down"], *roles.get("gate", []), up], remap=True)
    return [attention] if architecture.parallel else [attention, mlp]


def _expert_order(matrix: Module) -> tuple[int, str]:
    return len(matrix.name), matrix.name


def _taken_apart(layer: Layer, checkpoint: ModelSpec) -> Iterator[Module]:
    """load_weight_fused cuts unquantized fused matrices up on the host. A piece has no name."""
    dimensions = checkpoint.dimensions
    for matrix in layer.modules.values():
        if matrix.format == "unquantized" and checkpoint.architecture == "GPT2LMHeadModel":
            matrix = replace(matrix, inputs=matrix.outputs, outputs=matrix.inputs)
        if matrix.role == "qkv":
            widths = [("q", dimensions.heads * dimensions.head_dim), ("k", layer.kv_width), ("v", layer.kv_width)]
        elif matrix.role == "gate_up":
            widths = [("gate", matrix.outputs // 2), ("up", matrix.outputs // 2)]
        else:
            yield matrix
            continue
        for role, width in widths:
            parts = {"weight": Tensor("F16", (width, matrix.inputs), 2 * width * matrix.inputs)}
            parts |= {"bias": Tensor("F16", (width,), 2 * width)} if "bias" in matrix.parts else {}
            yield replace(matrix, name="", parts=parts, role=role, outputs=width)


def _load_norm(part: Part, module: Module) -> None:
    for tensor in module.parts.values():
        _keep_as_half(part.main, tensor)


def _keep_as_half(tensors: Tensors, tensor: Tensor) -> None:
    """module.py converts on the card, so both copies exist for a moment."""
    tensors.keep(2 * tensor.elements, made_from=() if tensor.dtype == "F16" else (tensor.nbytes,))


def _load_matrices(part: Part, matrices: Sequence[Module], *, remap: bool = False) -> None:
    """ExLlamaV2Linear.load. With `remap`, the first matrix's row order is folded into the others on the host."""
    largest = max(matrix.inputs * round_up(matrix.outputs, _COLUMN_STEP) for matrix in matrices)
    part.dq += (2 * min(largest, MAX_DQ_ELEMENTS),)
    for position, matrix in enumerate(matrices):
        part.quantized_weights += matrix.inputs * matrix.outputs
        # A piece of a fused matrix is not found by name, so its size is assumed.
        part.footprint += matrix.nbytes if matrix.name else 2 * matrix.inputs * matrix.outputs + BUFFER_PADDING
        if matrix.format == "exl2":
            _load_exl2(part, matrix, keeps_order=not remap or position > 0, from_host=remap and position > 0)
        elif matrix.format == "gptq":
            _load_gptq(part, matrix)
        else:
            _load_unquantized(part, matrix)
        if matrix.quantized and part.first_matrix_end is None:
            part.first_matrix_end = len(part.main.large)


def _load_exl2(part: Part, matrix: Module, *, keeps_order: bool, from_host: bool) -> None:
    stream = part.side if from_host else part.main
    for name in ("q_weight", "q_scale", "q_scale_max", "q_groups", "bias"):
        if tensor := matrix.parts.get(name):
            stream.keep(tensor.nbytes)
    if keeps_order:  # ext.make_q_matrix: q_perm and q_invperm as int16
        part.main.keep(2 * matrix.inputs)
        part.main.keep(2 * matrix.inputs)
    part.side.keep(4 * matrix.inputs)  # q_group_map


def _load_gptq(part: Part, matrix: Module) -> None:
    parts = matrix.parts
    part.main.keep(parts["qweight"].nbytes)
    part.main.keep(parts["qzeros"].nbytes)
    _keep_as_half(part.main, parts["scales"])
    for name in ("g_idx", "bias"):  # an all-zero bias is dropped, but a header cannot tell
        if name in parts:
            part.main.keep(parts[name].nbytes)
    if matrix.has_row_order:
        part.main.keep(2 * matrix.inputs)
        part.main.keep(2 * matrix.inputs)
        part.reorder_copy = max(part.reorder_copy, round_up(parts["qweight"].nbytes, GRANULE))


def _load_unquantized(part: Part, matrix: Module) -> None:
    stream, weight = part.main if matrix.name else part.side, matrix.parts["weight"]
    sources = [weight.nbytes] if weight.dtype != "F16" else []
    padded = 2 * matrix.inputs * round_up(matrix.outputs, _COLUMN_STEP)
    if padded > 2 * weight.elements:  # F.pad makes yet another copy
        sources.append(2 * weight.elements)
    stream.keep(padded, made_from=sources)
    if bias := matrix.parts.get("bias"):
        _keep_as_half(stream, bias)
