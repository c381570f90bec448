"""The tensors that ExLlamaV3 loads for each module, and how they pack into its slabs (safetensors.py)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autosplit.common.units import KIB, MIB, round_up
from autosplit.loaders.base import Unsupported
from autosplit.loaders.shapes import is_expert
from autosplit.memory.allocator import MIN_BLOCK, SMALL_LIMIT, SmallPool
from autosplit.profiler.model.modules import Module

PADDING = 128  # of both sides of a matrix
CACHE_HERE = 0  # marks where, among a layer's tensors, its cache is made
SLAB, _SLAB_ALIGNMENT, _MOST_OPEN_SLABS, _FULL_SLAB = 128 * MIB, 256, 8, 4 * KIB
_ORDER = ("q", "k", "v", "o", "router", "up", "gate", "down")


class Original(int):
    """The size of a tensor as it is in the file, which lives until the whole module has been read."""


@dataclass
class Weights:
    """One module's allocations, in the loader's order."""

    sizes: list[int] = field(default_factory=list)  # negative for one that may not go into a slab

    @property
    def staged(self) -> list[int]:
        return [size for size in self.sizes if isinstance(size, Original)]

    @property
    def nbytes(self) -> int:
        return sum(map(abs, self.sizes)) - sum(self.staged)

    def add(self, module: Module) -> None:
        if module.format == "exl3":  # old files pack the sign vectors into bits, which are then unpacked
            self.sizes += [2 * module.inputs, 2 * module.outputs, module.parts["trellis"].nbytes]
            self.sizes += [2 * module.outputs] * ("bias" in module.parts)
        elif module.name.endswith(".kv_b_proj"):  # MLAttention.load_local takes it apart
            self.sizes.append(Original(2 * module.inputs * module.outputs))
            self.sizes += [-module.inputs * module.outputs] * 2
        elif module.format:  # read, then transposed and padded
            padded = module.role is not None or not module.in_attention
            outputs = round_up(module.outputs, PADDING) if padded and module.role != "router" else module.outputs
            self.sizes.append(2 * round_up(module.inputs, PADDING) * outputs)
            self.sizes += [Original(module.parts["weight"].nbytes), *[2 * outputs] * ("bias" in module.parts)]
            # Routers get a transposed and an int8 copy, and a recurrent layer's gates a joint one.
            self.sizes += [-2 * module.inputs * outputs] * (2 if module.role == "router" else not padded)
        elif any(len(tensor.shape) == 3 and tensor.shape[1] > 1 for tensor in module.parts.values()):
            raise Unsupported(f"autosplit sizes stacked experts such as {module.name} in it only as EXL3")
        else:
            self.sizes += [tensor.nbytes for tensor in module.parts.values() if tensor.nbytes]


def layer_weights(modules: Mapping[str, Module]) -> Weights:
    def order(name: str) -> tuple[int, int, int]:
        module, words = modules[name], name.split(".")
        rank = _ORDER.index(module.role) if module.role in _ORDER else -1
        if module.in_attention or name == "input_layernorm":
            return 0, not module.in_attention and -1, rank
        if is_expert(name) and words[-2].isdecimal():
            return 2, int(words[-2]), rank
        return (3 if "shared" in name and module.role else 1), 0, rank

    weights, cached = Weights(), False
    for (part, _, _), name in sorted((order(name), name) for name in modules if not name.endswith("rotary_emb")):
        if part and not cached:
            weights.sizes.append(CACHE_HERE)
            cached = True
        weights.add(modules[name])
    weights.sizes += [CACHE_HERE] * (not cached)
    return weights


def plain_weights(modules: Iterable[Module]) -> Weights:
    weights = Weights()
    for module in modules:
        if module.format or not any(len(tensor.shape) > 2 for tensor in module.parts.values()):
            weights.add(module)
        else:  # a vision tower's convolution
            weights.sizes.append(module.nbytes)
    return weights


class Packed(NamedTuple):
    large: list[int]  # what the module asks of PyTorch's large pool, with CACHE_HERE
    small_bytes: int  # of all modules so far
    small_reserved: int
    open_slabs: int  # of this module's own, the most that the loader holds at once for later tensors


class Slabs:
    """One card's slabs and small tensors, module by module. No setting changes these."""

    def __init__(self, modules: Sequence[Weights], limit: int) -> None:
        self._modules, self._limit = modules, limit
        self._open: list[int] = []  # bytes left in each
        self._pool, self._small_bytes = SmallPool(), 0
        self._packed: list[Packed] = []

    def __getitem__(self, position: int) -> Packed:
        while len(self._packed) <= position:
            self._packed.append(self._pack(self._modules[len(self._packed)]))
        return self._packed[position]

    def _pack(self, module: Weights) -> Packed:
        """_arena_alloc: the first open slab with room."""
        large: list[int] = []
        small, slabs = [], self._open
        older, most_open = len(slabs), 0
        for size in module.sizes:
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
                        del slabs[index := slabs.index(min(slabs))]
                        older -= index < older
                    index = len(slabs)
                    slabs.append(SLAB)
                    most_open = max(most_open, len(slabs) - older)
                slabs[index] -= size
                if slabs[index] < _FULL_SLAB:
                    del slabs[index]
                    older -= index < older
            elif size == CACHE_HERE or abs(size) > SMALL_LIMIT:
                large.append(abs(size))
            else:
                small.append(round_up(abs(size), MIN_BLOCK))
        self._pool.keep(small)
        self._small_bytes += sum(small)
        return Packed(large, self._small_bytes, self._pool.reserved, most_open)
