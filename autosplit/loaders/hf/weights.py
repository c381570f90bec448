"""Loading a run of modules onto a card, replayed through PyTorch's allocator."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from autosplit.common.units import GIB, round_up
from autosplit.loaders.hf.kernels import Kernel
from autosplit.loaders.hf.model import Model
from autosplit.loaders.shapes import is_expert
from autosplit.memory.allocator import GRANULE, SMALL_LIMIT, SMALL_SEGMENT, Allocator, ExpandableAllocator, SmallPool
from autosplit.memory.streams import Stream, Tensors
from autosplit.profiler.model.modules import Module

WARM_UP_SHORT = int(1.2 * GIB)  # of the card's size (caching_allocator_warmup)
_REPACK_ORDER = ("q", "k", "v", "o", "gate", "up", "down")


class Loaded(NamedTuple):
    memory: Allocator | ExpandableAllocator  # the large pool afterwards
    peak: int
    small: int  # the small pool


class Stacked(NamedTuple):
    """Experts that transformers reads one by one and then joins (core_model_loading.py)."""

    experts: int
    sizes: tuple[int, ...]  # of one expert's matrices that end in the same tensor


@dataclass
class Part:
    """One block."""

    steps: list[tuple[str, int | Stacked]]  # large tensors by name, which decides their order; "~" is last
    repacked: list[list[str]]  # for each matrix: its zeros, weights and scales
    small: Tensors
    small_later: Tensors  # not in the file, so they reach the card after all others
    originals: list[str] = field(default_factory=list)  # dropped once all have been converted
    small_names: list[str] = field(default_factory=list)  # of `small`, in order; empty for one that is made later
    small_repacked: list[int] = field(default_factory=list)
    nbytes: int = 0
    scratch: int = 0
    reorder_copy: int = 0  # taken outside PyTorch


@dataclass
class Weights:
    blocks: Sequence[Sequence[Module]]
    model: Model
    kernel: Kernel
    by_transformers: bool  # or else by accelerate's load_checkpoint_in_model
    biased: bool | None  # whether every quantized matrix has a bias. None: those that have one in the file
    converted_on_card: tuple[str, ...] = ()  # accelerate reads a whole file onto the card before it changes types
    files: Mapping[str, Iterable[str]] = field(default_factory=dict)  # their tensors, in the order in which they lie

    @cached_property
    def _file_order(self) -> dict[str, int]:
        names = (name for file in sorted(self.files) for name in self.files[file])
        return {name: position for position, name in enumerate(names)}

    def _in_file_order(self, step: tuple[str, object]) -> int:
        return self._file_order.get(step[0], len(self._file_order))

    @cached_property
    def parts(self) -> list[Part]:
        return [self._part(modules) for modules in self.blocks]

    @cached_property
    def _small(self) -> tuple[Stream, Stream]:
        return Stream([part.small for part in self.parts]), Stream([part.small_later for part in self.parts])

    @cached_property
    def _small_from_whole_files(self) -> int:
        """A file has its tensors by type, so the gaps among the scales come too late for the smaller tensors."""
        steps = (step for part in self.parts for step in zip(part.small_names, part.small.small, strict=True))
        pool = SmallPool()
        pool.keep(size for _, size in sorted(steps, key=self._in_file_order))
        return pool.reserved

    @property
    def joins_experts(self) -> bool:
        return self.by_transformers and self.model.version >= (5,) and self.model.dimensions.experts > 0

    def load(self, start: int, stop: int, total: int, expandable: bool, capacity: int | None) -> Loaded:
        """`capacity` is that of the large pool. It has no default, which a cache would take for another call."""
        parts, memory = self.parts[start:stop], ExpandableAllocator() if expandable else Allocator(capacity)
        if self.by_transformers and self.model.version >= (4, 50):
            wanted = sum(part.nbytes for part in parts)
            memory.free(memory.allocate(max(1, min(wanted, total - WARM_UP_SHORT)) if total else wanted))
        steps = [step for part in parts for step in part.steps]
        steps.sort(key=lambda step: step[0] if self.by_transformers else step[0].startswith("~"))
        whole_files = not self.by_transformers and len(parts) == len(self.parts)  # accelerate's way for one card
        if whole_files:
            steps.sort(key=self._in_file_order)
        blocks = {name: _take(memory, size) for name, size in steps}
        for name in (name for part in parts for name in part.originals if name in blocks):
            memory.free(blocks.pop(name))
        sizes = dict(steps)
        for zeros, *others in (names for part in parts for names in part.repacked):
            if zeros in blocks and not self._is_awq:
                memory.free(blocks[zeros])
            for name in filter(blocks.__contains__, others):
                _take(memory, sizes[name])
                memory.free(blocks[name])
            if self._is_awq and others[-1] in blocks:  # awq_to_marlin_zero_points unpacks them to int32, twice
                unpacked = 2 * _passing(sizes[others[-1]])
                first, second = memory.allocate(unpacked), memory.allocate(unpacked)
                memory.free(first)
                third, fourth = memory.allocate(unpacked), memory.allocate(unpacked)
                memory.free(third)
                if zeros in blocks:  # packed again
                    _take(memory, sizes[zeros])
                for block in (fourth, second, *([blocks[zeros]] if zeros in blocks else [])):
                    memory.free(block)
        if scratch := max(part.scratch for part in parts):
            memory.allocate(scratch)
        peak = memory.peak
        if isinstance(
            memory, ExpandableAllocator
        ):  # only the pages in use count: those that stay, and the largest conversion
            peak = min(
                peak, memory.held + max((_passing(size) for _, size in steps if self._converts(size)), default=0)
            )
        peak += round_up(max(part.reorder_copy for part in parts), GRANULE)
        if isinstance(memory, Allocator):
            memory.empty_cache()
        stored, later = self._small
        small = self._small_from_whole_files if whole_files else stored.small_pool(start, stop)
        # One more small segment holds what passes while loading, and the prompt.
        small += later.small_pool(start, stop) + SMALL_SEGMENT
        return Loaded(memory, peak, small + _scattered(tuple(size for part in parts for size in part.small_repacked)))

    def _part(self, modules: Sequence[Module]) -> Part:
        part = Part([], [], Tensors(), Tensors())
        experts: dict[bool, list[Module]] = {}

        def keep(name: str, size: int) -> None:
            part.nbytes += size
            if size > SMALL_LIMIT:
                part.steps.append((self._ordered(name), size))
            elif name.startswith("~"):
                part.small_later.keep(size)
            elif size:
                part.small.keep(size)
                part.small_names.append(name)

        for module in modules:
            if self.joins_experts and module.role and is_expert(module.name):
                experts.setdefault(module.role == "down", []).append(module)
                continue
            bias = "bias" in module.parts if self.biased is None else self.biased
            for name, size in sorted(self.kernel.tensors(module, self.model.item, bias=bias).items()):
                stored = module.parts.get(name)
                if converted := stored is not None and stored.dtype in self.converted_on_card:
                    keep(f"{module.name}.{name}", stored.nbytes)
                    part.nbytes -= stored.nbytes
                    part.originals.append(self._ordered(f"{module.name}.{name}"))
                keep(f"{'~' * (converted or stored is None)}{module.name}.{name}", size)
            for size in self.kernel.row_maps(module):
                part.small.keep(size)
                part.small_names.append("")
            part.scratch = max(part.scratch, self.kernel.scratch(module))
            if self.kernel.name.startswith("exllama") and self.kernel.row_maps(module):
                part.reorder_copy = max(part.reorder_copy, module.parts["qweight"].nbytes)
            if module.role == "o" and self.model.stores_rotary_tables:
                table = self.model.item * (self.model.dimensions.max_context or 0) * self.model.dimensions.head_dim
                for name in ("cos", "sin"):
                    keep(f"~{module.name}.{name}", table)
        for group in experts.values():
            count, size = self.model.dimensions.experts, self.model.item * group[0].inputs * group[0].outputs
            part.steps.append(
                (self._ordered(min(m.name for m in group)), Stacked(count, (size,) * (len(group) // count)))
            )
            part.nbytes += size * len(group)
        if self.kernel.name == "marlin":
            quantized = [
                module for module in modules if module.quantized and module.parts["qweight"].nbytes > SMALL_LIMIT
            ]
            quantized.sort(key=self._repack_order)
            sizes = (module.parts[name].nbytes for module in quantized for name in ("scales", "qzeros"))
            part.small_repacked = [size for size in sizes if size <= SMALL_LIMIT]
            part.repacked = [
                [self._ordered(f"{m.name}.{name}") for name in ("qzeros", "qweight", "scales")] for m in quantized
            ]
        part.steps.sort(key=lambda step: step[0])
        return part

    @cached_property
    def _is_awq(self) -> bool:
        return any(module.format == "awq" for module in self.blocks[1])

    def _converts(self, size: int | Stacked) -> bool:
        return isinstance(size, Stacked) or (self.kernel.name == "marlin" and size <= self._largest_matrix)

    @cached_property
    def _largest_matrix(self) -> int:
        return max(m.parts["qweight"].nbytes for modules in self.blocks for m in modules if m.quantized)

    def _ordered(self, name: str) -> str:
        """transformers reads in the order of names and numbers. accelerate goes by the map, then by the alphabet."""
        return _natural(name) if self.by_transformers else name

    def _repack_order(self, module: Module) -> tuple[object, ...]:
        owner, _, name = module.name.rpartition(".")
        rank = (
            name
            if (self.by_transformers and not self._is_awq) or module.role not in _REPACK_ORDER
            else str(_REPACK_ORDER.index(module.role))
        )
        return not module.in_attention, _natural(owner), rank


@lru_cache(maxsize=256)
def _scattered(sizes: tuple[int, ...]) -> int:
    """What the small pool grows by when Marlin replaces these tensors, each before its original is freed."""
    memory = Allocator()
    blocks = [memory.allocate(size) for size in sizes]
    before = memory.reserved
    for size, block in zip(sizes, blocks, strict=True):
        memory.allocate(size)
        memory.free(block)
    return memory.reserved - before


def _natural(name: str) -> str:
    return re.sub(r"\b\d+\b", lambda digits: digits[0].zfill(8), name)


def _passing(size: int | Stacked) -> int:
    return size if isinstance(size, int) else size.experts * sum(size.sizes)


def _take(memory: Allocator | ExpandableAllocator, size: int | Stacked) -> int:
    if isinstance(size, int):
        return memory.allocate(size)
    groups = [[memory.allocate(each) for _ in range(size.experts)] for each in size.sizes]
    stacks = []
    for group, each in zip(groups, size.sizes, strict=True):
        stacks.append(memory.allocate(size.experts * each))
        for block in group:
            memory.free(block)
    if len(stacks) == 1:
        return stacks[0]
    joined = memory.allocate(size.experts * sum(size.sizes))
    for block in stacks:
        memory.free(block)
    return joined
