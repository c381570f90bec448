"""Loading a run of blocks onto a card, replayed through PyTorch's allocator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from autosplit.common.units import GIB, round_up
from autosplit.loaders.hf.model import HfModel
from autosplit.loaders.hf.releases import Rotary
from autosplit.memory.allocator import GRANULE, SMALL_LIMIT, SMALL_SEGMENT, Allocator, ExpandableAllocator, SmallPool
from autosplit.memory.streams import Stream, Tensors
from autosplit.profiler.model.modules import Module, is_expert

WARM_UP_SPARES = int(1.2 * GIB)  # caching_allocator_warmup reserves at most the card's size less this
_MADE_LATER = "~"  # starts the name of a tensor that is not read from the file, so that it sorts last
_REPACK_ORDER = ("q", "k", "v", "o", "gate", "up", "down")

AnyAllocator = Allocator | ExpandableAllocator


class Reader(NamedTuple):
    """How a loader reads the weights."""

    is_transformers: bool  # or else it is accelerate's load_checkpoint_in_model
    always_biased: bool = False  # it gives every quantized matrix a bias
    converted_on_card: tuple[str, ...] = ()  # dtypes that reach the card as they are, and are converted afterwards


class AfterLoad(NamedTuple):
    memory: AnyAllocator  # the large pool
    peak: int
    small_pool: int


class JoinedExperts(NamedTuple):
    """Experts that transformers reads one by one and then joins into one tensor (core_model_loading.py)."""

    experts: int
    sizes: tuple[int, ...]  # of one expert's matrices that end up in this tensor


class MarlinMatrix(NamedTuple):
    """The names of the tensors that Marlin repacks."""

    zeros: str
    weights: str
    scales: str


class BlockLoad:
    """The tensors of one block."""

    def __init__(self) -> None:
        self.large: list[tuple[str, int | JoinedExperts]] = []  # by name, which decides their order
        self.originals: list[str] = []  # names that are freed once all tensors have been converted
        self.repacked: list[MarlinMatrix] = []
        self.small, self.small_made_later = Tensors(), Tensors()
        self.small_names: list[str] = []  # of `small`, in order. Empty for one that is not in the file
        self.small_repacked: list[int] = []
        self.nbytes = self.scratch = 0
        self.reorder_copy = 0  # allocated outside PyTorch


class HfWeights:
    def __init__(self, model: HfModel, reader: Reader) -> None:
        self._model, self._reader, self._modules = model, reader, model.modules_by_block()
        self._is_awq = any(module.format == "awq" for module in self._modules[1])
        self.joins_experts = reader.is_transformers and model.release.joins_experts and model.dimensions.experts > 0
        self.blocks = [self._block(modules) for modules in self._modules]
        self._bytes_before = [0, *accumulate(block.nbytes for block in self.blocks)]
        self._small = Stream([block.small for block in self.blocks])
        self._small_made_later = Stream([block.small_made_later for block in self.blocks])
        self.load = lru_cache(maxsize=256)(self._load)

    def nbytes(self, run: range) -> int:
        return self._bytes_before[run.stop] - self._bytes_before[run.start]

    def _load(self, run: range, card_size: int, expandable: bool, capacity: int | None) -> AfterLoad:
        """`card_size` is 0 where it does not limit the warm-up. `capacity` is what the large pool may reserve."""
        blocks = self.blocks[run.start : run.stop]
        memory = ExpandableAllocator() if expandable else Allocator(capacity)
        if self._reader.is_transformers and self._model.release.warms_up:
            warm_up = max(1, min(self.nbytes(run), card_size - WARM_UP_SPARES)) if card_size else self.nbytes(run)
            memory.free(memory.allocate(warm_up))
        tensors = [tensor for block in blocks for tensor in block.large]
        if self._reader.is_transformers:
            tensors.sort(key=lambda tensor: tensor[0])
        else:
            tensors.sort(key=lambda tensor: tensor[0].startswith(_MADE_LATER))
        # With only one card in the map, accelerate reads whole files onto it.
        reads_whole_files = not self._reader.is_transformers and len(blocks) == len(self.blocks)
        if reads_whole_files:
            tensors.sort(key=self._position_in_files)
        allocated = {name: _allocate(memory, size) for name, size in tensors}
        for name in (name for block in blocks for name in block.originals if name in allocated):
            memory.free(allocated.pop(name))
        sizes = dict(tensors)
        for matrix in (matrix for block in blocks for matrix in block.repacked):
            self._repack(memory, matrix, allocated, sizes)
        if scratch := max(block.scratch for block in blocks):
            memory.allocate(scratch)

        peak = memory.peak
        if isinstance(memory, Allocator):
            memory.empty_cache()
        else:  # only the pages in use count: those that stay, and those of the largest conversion
            conversions = (_bytes_of(size) for _, size in tensors if self._is_converted(size))
            peak = min(peak, memory.held + max(conversions, default=0))
        peak += round_up(max(block.reorder_copy for block in blocks), GRANULE)
        small_pool = self._small_pool_of_whole_files if reads_whole_files else self._small.small_pool(run)
        small_pool += self._small_made_later.small_pool(run)
        small_pool += _growth_by_repacking(tuple(size for block in blocks for size in block.small_repacked))
        # One more small segment holds the small temporaries of loading and of the prompt.
        return AfterLoad(memory, peak, small_pool + SMALL_SEGMENT)

    def _repack(
        self,
        memory: AnyAllocator,
        matrix: MarlinMatrix,
        allocated: dict[str, int],
        sizes: dict[str, int | JoinedExperts],
    ) -> None:
        """Tensors of the small pool are not in `allocated`."""
        if matrix.zeros in allocated and not self._is_awq:  # GPTQ in Marlin is symmetric, and needs no zero points
            memory.free(allocated[matrix.zeros])
        for name in (matrix.weights, matrix.scales):
            if name in allocated:
                _allocate(memory, sizes[name])
                memory.free(allocated[name])
        if self._is_awq and matrix.scales in allocated:  # awq_to_marlin_zero_points unpacks them to int32, twice
            unpacked = 2 * _bytes_of(sizes[matrix.scales])
            first, second = memory.allocate(unpacked), memory.allocate(unpacked)
            memory.free(first)
            third, fourth = memory.allocate(unpacked), memory.allocate(unpacked)
            memory.free(third)
            if matrix.zeros in allocated:  # packed again
                _allocate(memory, sizes[matrix.zeros])
                memory.free(allocated[matrix.zeros])
            memory.free(fourth)
            memory.free(second)

    def _block(self, modules: Sequence[Module]) -> BlockLoad:
        block, model = BlockLoad(), self._model
        experts: dict[bool, list[Module]] = {}  # the down projections, and the others
        for module in modules:
            if self.joins_experts and module.role and is_expert(module.name):
                experts.setdefault(module.role == "down", []).append(module)
            else:
                self._add_module(block, module)
        for group in experts.values():
            count, size = model.dimensions.experts, model.item * group[0].inputs * group[0].outputs
            name = self._sortable(min(module.name for module in group))
            block.large.append((name, JoinedExperts(count, (size,) * (len(group) // count))))
            block.nbytes += size * len(group)
        if model.matmul.name == "marlin":
            matrices = [
                module for module in modules if module.quantized and module.parts["qweight"].nbytes > SMALL_LIMIT
            ]
            for module in sorted(matrices, key=self._repack_order):
                sizes = (module.parts[name].nbytes for name in ("scales", "qzeros"))
                block.small_repacked += [size for size in sizes if size <= SMALL_LIMIT]
                names = (self._sortable(f"{module.name}.{name}") for name in ("qzeros", "qweight", "scales"))
                block.repacked.append(MarlinMatrix(*names))
        block.large.sort(key=lambda tensor: tensor[0])
        return block

    def _add_module(self, block: BlockLoad, module: Module) -> None:
        model, matmul = self._model, self._model.matmul
        for part, size in sorted(matmul.tensors(module, model.item, bias=self._has_bias(module)).items()):
            name, stored = f"{module.name}.{part}", module.parts.get(part)
            is_converted = stored is not None and stored.dtype in self._reader.converted_on_card
            if stored and is_converted:
                self._add_tensor(block, name, stored.nbytes)
                block.originals.append(self._sortable(name))
            self._add_tensor(block, _MADE_LATER + name if is_converted or not stored else name, size)
            block.nbytes += size
        row_maps = matmul.row_maps(module)
        for size in row_maps:
            block.small.keep(size)
            block.small_names.append("")
        block.scratch = max(block.scratch, matmul.scratch(module))
        if row_maps and matmul.name.startswith("exllama"):
            block.reorder_copy = max(block.reorder_copy, module.parts["qweight"].nbytes)
        if module.role == "o" and model.rotary is Rotary.STORED:
            table = model.item * (model.dimensions.max_context or 0) * model.dimensions.head_dim
            for part in ("cos", "sin"):
                self._add_tensor(block, f"{_MADE_LATER}{module.name}.{part}", table)
                block.nbytes += table

    def _add_tensor(self, block: BlockLoad, name: str, size: int) -> None:
        if size > SMALL_LIMIT:
            block.large.append((self._sortable(name), size))
        elif name.startswith(_MADE_LATER):
            block.small_made_later.keep(size)
        elif size:
            block.small.keep(size)
            block.small_names.append(name)

    def _has_bias(self, module: Module) -> bool:
        if self._reader.always_biased:
            return True
        # These families have biases only if the config says so, whatever the file holds.
        goes_by_config = self._model.model_type in ("llama", "mistral", "mixtral")
        return "bias" in module.parts and (self._model.spec.declared.attention_bias or not goes_by_config)

    def _is_converted(self, size: int | JoinedExperts) -> bool:
        """Whether a tensor of this size may exist twice for a moment."""
        return isinstance(size, JoinedExperts) or (self._model.matmul.name == "marlin" and size <= self._largest_matrix)

    @cached_property
    def _largest_matrix(self) -> int:
        return max(module.parts["qweight"].nbytes for block in self._modules for module in block if module.quantized)

    @cached_property
    def _file_order(self) -> dict[str, int]:
        files = self._model.spec.headers.files
        return {name: position for position, name in enumerate(name for file in sorted(files) for name in files[file])}

    def _position_in_files(self, tensor: tuple[str, object]) -> int:
        return self._file_order.get(tensor[0], len(self._file_order))

    @cached_property
    def _small_pool_of_whole_files(self) -> int:
        """A file sorts its tensors by type, so the gaps among the scales come too late for the smaller tensors."""
        tensors = (pair for block in self.blocks for pair in zip(block.small_names, block.small.small, strict=True))
        pool = SmallPool()
        pool.keep(size for _, size in sorted(tensors, key=self._position_in_files))
        return pool.reserved

    def _sortable(self, name: str) -> str:
        """transformers reads in the order of names and numbers. accelerate goes by the map, then by the alphabet."""
        return _with_padded_numbers(name) if self._reader.is_transformers else name

    def _repack_order(self, module: Module) -> tuple[object, ...]:
        """transformers repacks GPTQ by the alphabet. Otherwise the order is that of the model's code."""
        owner, _, name = module.name.rpartition(".")
        if module.role in _REPACK_ORDER and (self._is_awq or not self._reader.is_transformers):
            name = str(_REPACK_ORDER.index(module.role))
        return not module.in_attention, _with_padded_numbers(owner), name


@lru_cache(maxsize=256)
def _growth_by_repacking(sizes: tuple[int, ...]) -> int:
    """What the small pool grows by when Marlin replaces these tensors, each before its original is freed."""
    memory = Allocator()
    blocks = [memory.allocate(size) for size in sizes]
    before = memory.reserved
    for size, block in zip(sizes, blocks, strict=True):
        memory.allocate(size)
        memory.free(block)
    return memory.reserved - before


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", lambda digits: digits[0].zfill(8), name)


def _bytes_of(size: int | JoinedExperts) -> int:
    return size if isinstance(size, int) else size.experts * sum(size.sizes)


def _allocate(memory: AnyAllocator, size: int | JoinedExperts) -> int:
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
    joined = memory.allocate(_bytes_of(size))
    for block in stacks:
        memory.free(block)
    return joined
