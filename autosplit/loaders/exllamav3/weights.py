"""The tensors that ExLlamaV3 loads for each block, and how they pack into its slabs (safetensors.py).

A slab is one large PyTorch tensor, out of which the loader hands small tensors itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.common.units import KIB, MIB, round_up
from autosplit.memory.allocator import MIN_BLOCK, SMALL_LIMIT, SmallPool
from autosplit.profiler.model.modules import Module, is_expert

PADDING = 128  # both sides of a matrix are padded to a multiple of this
CACHE_HERE = 0  # marks the point among a layer's tensors at which its cache is made
SLAB = 128 * MIB
_SLAB_ALIGNMENT, _MOST_OPEN_SLABS = 256, 8
_FULL_SLAB = 4 * KIB  # a slab with less room left is closed
_ROLE_ORDER = ("q", "k", "v", "o", "router", "up", "gate", "down")
_ATTENTION, _MLP, _EXPERTS, _SHARED_EXPERT = range(4)  # the order of a layer's parts


class Original(int):
    """The size of a tensor as it is in the file. It is converted, and freed once the whole block has been read."""


class BlockTensors:
    """One block's allocations, in the loader's order."""

    def __init__(self) -> None:
        self.sizes: list[int] = []  # negative for a tensor that cannot go into a slab

    @property
    def originals(self) -> list[int]:
        return [size for size in self.sizes if isinstance(size, Original)]

    @property
    def nbytes(self) -> int:
        return sum(map(abs, self.sizes)) - sum(self.originals)

    def add(self, module: Module) -> None:
        if module.format == "exl3":  # old files pack the two sign vectors into bits, which are then unpacked
            self.sizes += [2 * module.inputs, 2 * module.outputs, module.parts["trellis"].nbytes]
            if "bias" in module.parts:
                self.sizes.append(2 * module.outputs)
        elif module.name.endswith(".kv_b_proj"):  # MLAttention.load_local takes it apart into two halves
            self.sizes.append(Original(2 * module.inputs * module.outputs))
            self.sizes += [-module.inputs * module.outputs] * 2
        elif module.format:
            self._add_unquantized(module)
        elif any(len(tensor.shape) == 3 and tensor.shape[1] > 1 for tensor in module.parts.values()):
            raise Unsupported(f"autosplit sizes stacked experts such as {module.name} in it only as EXL3")
        else:
            self.sizes += [tensor.nbytes for tensor in module.parts.values() if tensor.nbytes]

    def _add_unquantized(self, module: Module) -> None:
        """It is read, and then transposed and padded."""
        is_router, is_gate_of_delta_net = module.role == "router", module.in_attention and module.role is None
        outputs = module.outputs if is_router or is_gate_of_delta_net else round_up(module.outputs, PADDING)
        self.sizes += [2 * round_up(module.inputs, PADDING) * outputs, Original(module.parts["weight"].nbytes)]
        if "bias" in module.parts:
            self.sizes.append(2 * outputs)
        if is_router:  # it gets a transposed copy and one in int8
            self.sizes += [-2 * module.inputs * outputs] * 2
        elif is_gate_of_delta_net:  # the gates are copied into one matrix
            self.sizes.append(-2 * module.inputs * outputs)


def layer_tensors(modules: Mapping[str, Module]) -> BlockTensors:
    def order(name: str) -> tuple[int, int, int]:
        """The part of the layer, the position in that part, and the matrix."""
        module, words = modules[name], name.split(".")
        matrix = _ROLE_ORDER.index(module.role) if module.role in _ROLE_ORDER else -1
        if name == "input_layernorm":
            return _ATTENTION, -1, matrix
        if module.in_attention:
            return _ATTENTION, 0, matrix
        if is_expert(name) and words[-2].isdecimal():
            return _EXPERTS, int(words[-2]), matrix
        return (_SHARED_EXPERT if "shared" in name and module.role else _MLP), 0, matrix

    tensors, has_cache = BlockTensors(), False
    for (part, _, _), name in sorted((order(name), name) for name in modules if not name.endswith("rotary_emb")):
        if part != _ATTENTION and not has_cache:
            tensors.sizes.append(CACHE_HERE)
            has_cache = True
        tensors.add(modules[name])
    if not has_cache:
        tensors.sizes.append(CACHE_HERE)
    return tensors


def tensors_without_cache(modules: Iterable[Module]) -> BlockTensors:
    """The tensors of the head, or of a vision tower."""
    tensors = BlockTensors()
    for module in modules:
        is_convolution = not module.format and any(len(tensor.shape) > 2 for tensor in module.parts.values())
        if is_convolution:
            tensors.sizes.append(module.nbytes)
        else:
            tensors.add(module)
    return tensors


class PackedBlock(NamedTuple):
    large: list[int]  # what the block asks of PyTorch's large pool, with CACHE_HERE
    small_bytes: int  # in the small pool, of all blocks on the card so far
    small_reserved: int
    open_slabs: int  # the most of this block's own slabs that the loader holds open at once for later tensors


class Slabs:
    """One card's slabs and small tensors, block by block. No setting changes these."""

    def __init__(self, blocks: Sequence[BlockTensors], limit: int) -> None:
        """Tensors up to `limit` go into slabs."""
        self._blocks, self._limit = blocks, limit
        self._open: list[int] = []  # bytes left in each open slab
        self._small_pool, self._small_bytes = SmallPool(), 0
        self._packed: list[PackedBlock] = []

    def __getitem__(self, position: int) -> PackedBlock:
        while len(self._packed) <= position:
            self._packed.append(self._pack(self._blocks[len(self._packed)]))
        return self._packed[position]

    def _pack(self, block: BlockTensors) -> PackedBlock:
        """_arena_alloc: each tensor goes into the first open slab with room."""
        large: list[int] = []
        small, slabs = [], self._open
        of_earlier_blocks, most_open = len(slabs), 0

        def close(index: int) -> None:
            nonlocal of_earlier_blocks
            del slabs[index]
            if index < of_earlier_blocks:
                of_earlier_blocks -= 1

        for size in block.sizes:
            if isinstance(size, Original):
                large.append(size)
            elif 0 < size <= self._limit:
                size += -size % _SLAB_ALIGNMENT
                for index, left in enumerate(slabs):  # noqa: B007 - used below
                    if left >= size:
                        break
                else:
                    large.append(SLAB)
                    if len(slabs) == _MOST_OPEN_SLABS:
                        close(slabs.index(min(slabs)))
                    index = len(slabs)
                    slabs.append(SLAB)
                    most_open = max(most_open, len(slabs) - of_earlier_blocks)
                slabs[index] -= size
                if slabs[index] < _FULL_SLAB:
                    close(index)
            elif size == CACHE_HERE or abs(size) > SMALL_LIMIT:
                large.append(abs(size))
            else:
                small.append(round_up(abs(size), MIN_BLOCK))
        self._small_pool.keep(small)
        self._small_bytes += sum(small)
        return PackedBlock(large, self._small_bytes, self._small_pool.reserved, most_open)
