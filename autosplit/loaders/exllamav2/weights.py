"""ExLlamaV2's modules: what each counts against the split, and what loading it really allocates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.loaders.contract.layout import Block
from autosplit.loaders.exllamav2.families import V2Family
from autosplit.memory.allocator import GRANULE, Allocator
from autosplit.memory.streams import Stream, Tensors
from autosplit.profiler.model.layers import LayerSpec
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Dimensions, ModelSpec
from autosplit.profiler.sources.safetensors import Tensor

BUFFER_PADDING = 128  # added to most sizes in attn.py, mlp.py and linear.py
_MOST_DEQUANTIZED = 512 * 2**20  # elements (config.max_dq_size)
_COLUMN_STEP = 32  # linear.py pads a matrix's outputs to a multiple of this


class Sublayer(NamedTuple):
    """All that the scratch buffer and the forward pass need to know of an attention block, an MLP or the head."""

    kind: str  # attention, mlp, moe or head
    quantized: bool
    width: int = 0  # of the MLP, one expert, or the vocabulary
    gated: bool = True
    windowed: bool = False
    skipped_by_prompts: bool = False  # a prompt's pass ends at the last attention (last_kv_layer_idx)


class V2Module:
    """One entry of ExLlamaV2's model.modules, which is one block. A parallel block has two sublayers."""

    def __init__(self, *sublayers: Sublayer) -> None:
        self.sublayers = sublayers
        self.footprint = 0  # weight_footprint
        self.dequantized: list[int] = []  # temp_dq_size of each sublayer
        self.main = Tensors()  # on the default CUDA stream
        self.side = Tensors()  # on the card's own stream, through safe_move_tensor
        # The first quantized matrix on a card makes the card's buffers. This is where that falls in `main.large`.
        self.after_first_quantized: int | None = None
        self.reorder_copy = 0  # make_sequential in q_matrix.cu allocates it for act-order, outside PyTorch
        self.parameters = 0

    def scratch_buffers(self, dimensions: Dimensions, rows: int) -> list[int]:
        """scratch_space_fixed of each sublayer."""
        pairs = zip(self.sublayers, self.dequantized, strict=True)
        return [dequantized + _activation_buffers(sublayer, dimensions, rows) for sublayer, dequantized in pairs]


class V2Weights:
    def __init__(self, model: ModelSpec, family: V2Family) -> None:
        self.model, self.family = model, family
        self.window = model.window if family.uses_window else 0
        self.modules: list[V2Module] = []
        self.blocks: list[Block] = []
        for layer in model.layers:
            for kind, module in _layer_modules(layer, model, family).items():
                self.modules.append(module)
                self.blocks.append(Block(kind, layer.index, module.parameters))
        assert model.norm is not None
        _load_as_half(self.modules[-1], model.norm)
        if model.positions:
            _load_as_half(self.modules[0], model.positions)
        self.modules.append(_head_module(model))
        self.blocks.append(Block("head"))  # the converter sets the head's bitrate apart

        self.main = Stream([module.main for module in self.modules])
        self.side = Stream([module.side for module in self.modules])
        self._caches_before = [0, *accumulate(1 if block.has_cache else 0 for block in self.blocks)]
        self.scratch_buffers = lru_cache(maxsize=None)(self._scratch_buffers)
        self.side_pool = lru_cache(maxsize=None)(self._side_pool)

    def nbytes(self, run: range) -> int:
        return self.main.nbytes(run) + self.side.nbytes(run)

    def caches_in(self, run: range) -> int:
        return self._caches_before[run.stop] - self._caches_before[run.start]

    def _scratch_buffers(self, rows: int) -> list[int]:
        """What each module asks for. A card allocates the largest among its modules."""
        return [max(module.scratch_buffers(self.model.dimensions, rows)) for module in self.modules]

    def _side_pool(self, run: range) -> tuple[int, tuple[int, ...]]:
        """What the large pool of the card's own stream reserves, and the holes in it."""
        memory = Allocator()
        for module in self.modules[run.start : run.stop]:
            memory.keep(module.side.large)
        return memory.reserved, memory.holes()


def _activation_buffers(sublayer: Sublayer, dimensions: Dimensions, rows: int) -> int:
    hidden, width = dimensions.hidden, sublayer.width
    widths = {
        "attention": [max(hidden, dimensions.heads * dimensions.head_dim)],
        "mlp": [hidden, max(hidden, width), max(hidden, width)],
        "moe": [hidden, hidden, width, width, dimensions.experts],
        "head": [],
    }[sublayer.kind]
    return sum(2 * rows * each + BUFFER_PADDING for each in widths)


def _head_module(model: ModelSpec) -> V2Module:
    """A model without a head of its own gets a second copy of its embeddings, this time on the card."""
    matrix = model.head or model.embedding
    head = V2Module(Sublayer("head", matrix.quantized, round_up(model.dimensions.vocabulary, _COLUMN_STEP)))
    _load_matrices(head, [matrix])
    return head


def _layer_modules(layer: LayerSpec, model: ModelSpec, family: V2Family) -> dict[str, V2Module]:
    """A layer's modules, by the kind of block that they belong to."""
    dimensions, parallel = model.dimensions, model.family.parallel_block
    roles: dict[str | None, list[Module]] = {}
    for matrix in _with_fused_taken_apart(layer, model):
        roles.setdefault(matrix.role, []).append(matrix)
    norms = [each for each in layer.modules.values() if not each.role and not each.format and "weight" in each.parts]
    head_norms = [norm for norm in norms if norm.name.endswith(("q_norm", "k_norm"))]
    norms = [norm for norm in norms if norm not in head_norms]

    up, is_last = roles["up"][0], layer is model.layers[-1] and not parallel
    mixer = Sublayer("attention", roles["q"][0].quantized, windowed=family.uses_window and layer.window > 0)
    feed_forward = Sublayer(
        "moe" if family.moe else "mlp", up.quantized, up.outputs, "gate" in roles, skipped_by_prompts=is_last
    )
    if parallel:
        attention = mlp = V2Module(mixer, feed_forward)
    else:
        attention, mlp = V2Module(mixer), V2Module(feed_forward)
    for position, norm in enumerate(norms):
        owner = attention if 2 * position < len(norms) else mlp
        owner.footprint += 2 * dimensions.hidden
        _load_as_half(owner, norm)
    _load_matrices(attention, [roles[role][0] for role in "qkvo"])
    for norm in head_norms:  # each counts as a whole norm, and is repeated for every head
        attention.footprint += 2 * dimensions.hidden
        heads = dimensions.heads if norm.name.endswith("q_norm") else dimensions.kv_heads
        attention.main.keep(2 * heads * dimensions.head_dim)

    if family.moe:
        for router in roles.get("router", []):
            mlp.footprint += router.nbytes
            _load_as_half(mlp, router)
        experts = zip(*(sorted(roles[role], key=_expert_order) for role in ("gate", "down", "up")), strict=False)
        _load_matrices(mlp, [matrix for expert in experts for matrix in expert])
    else:
        _load_matrices(mlp, [*roles["down"], *roles.get("gate", []), up], folds_row_order=True)
    return {"layer": attention} if parallel else {"attention": attention, "mlp": mlp}


def _expert_order(matrix: Module) -> tuple[int, str]:
    return len(matrix.name), matrix.name


def _with_fused_taken_apart(layer: LayerSpec, model: ModelSpec) -> Iterator[Module]:
    """load_weight_fused cuts unquantized fused matrices up on the CPU. A piece has no name."""
    dimensions = model.dimensions
    for matrix in layer.modules.values():
        if matrix.format == "unquantized" and model.family.transposed_weights:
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
            if "bias" in matrix.parts:
                parts["bias"] = Tensor("F16", (width,), 2 * width)
            yield replace(matrix, name="", parts=parts, role=role, outputs=width)


def _load_as_half(owner: V2Module, module: Module) -> None:
    for tensor in module.parts.values():
        _keep_as_half(owner.main, tensor)


def _keep_as_half(tensors: Tensors, tensor: Tensor) -> None:
    """module.py converts on the card, so both copies exist for a moment."""
    tensors.keep(2 * tensor.elements, made_from=() if tensor.dtype == "F16" else (tensor.nbytes,))


def _load_matrices(owner: V2Module, matrices: Sequence[Module], *, folds_row_order: bool = False) -> None:
    """ExLlamaV2Linear.load. An MLP folds its first matrix's act-order permutation into the others, on the CPU."""
    largest = max(matrix.inputs * round_up(matrix.outputs, _COLUMN_STEP) for matrix in matrices)
    owner.dequantized.append(2 * min(largest, _MOST_DEQUANTIZED))
    for position, matrix in enumerate(matrices):
        owner.parameters += matrix.inputs * matrix.outputs
        # The loader cannot find a piece of a fused matrix by its name, so it assumes a size.
        owner.footprint += matrix.nbytes if matrix.name else 2 * matrix.inputs * matrix.outputs + BUFFER_PADDING
        if matrix.format == "exl2":
            keeps_row_order, via_cpu = position > 0 or not folds_row_order, position > 0 and folds_row_order
            _load_exl2(owner, matrix, keeps_row_order=keeps_row_order, via_cpu=via_cpu)
        elif matrix.format == "gptq":
            _load_gptq(owner, matrix)
        else:
            _load_unquantized(owner, matrix)
        if matrix.quantized and owner.after_first_quantized is None:
            owner.after_first_quantized = len(owner.main.large)


def _keep_row_order(owner: V2Module, matrix: Module) -> None:
    """ext.make_q_matrix keeps q_perm and q_invperm as int16."""
    owner.main.keep(2 * matrix.inputs)
    owner.main.keep(2 * matrix.inputs)


def _load_exl2(owner: V2Module, matrix: Module, *, keeps_row_order: bool, via_cpu: bool) -> None:
    stream = owner.side if via_cpu else owner.main
    for name in ("q_weight", "q_scale", "q_scale_max", "q_groups", "bias"):
        if tensor := matrix.parts.get(name):
            stream.keep(tensor.nbytes)
    if keeps_row_order:
        _keep_row_order(owner, matrix)
    owner.side.keep(4 * matrix.inputs)  # q_group_map


def _load_gptq(owner: V2Module, matrix: Module) -> None:
    parts = matrix.parts
    owner.main.keep(parts["qweight"].nbytes)
    owner.main.keep(parts["qzeros"].nbytes)
    _keep_as_half(owner.main, parts["scales"])
    for name in ("g_idx", "bias"):  # a bias that is all zeros is dropped, but a header cannot tell
        if name in parts:
            owner.main.keep(parts[name].nbytes)
    if matrix.has_row_order:
        _keep_row_order(owner, matrix)
        owner.reorder_copy = max(owner.reorder_copy, round_up(parts["qweight"].nbytes, GRANULE))


def _load_unquantized(owner: V2Module, matrix: Module) -> None:
    stream, weight = owner.main if matrix.name else owner.side, matrix.parts["weight"]
    sources = [weight.nbytes] if weight.dtype != "F16" else []
    padded = 2 * matrix.inputs * round_up(matrix.outputs, _COLUMN_STEP)
    if padded > 2 * weight.elements:  # F.pad makes yet another copy
        sources.append(2 * weight.elements)
    stream.keep(padded, made_from=sources)
    if bias := matrix.parts.get("bias"):
        _keep_as_half(stream, bias)
