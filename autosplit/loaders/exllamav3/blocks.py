"""A model's blocks as ExLlamaV3 loads them, with the replays that many settings share."""

from __future__ import annotations

from functools import cached_property, lru_cache
from itertools import accumulate

from autosplit.loaders.contract.layout import Block, Parts, Shard
from autosplit.loaders.exllamav3.cache import cache_tensors
from autosplit.loaders.exllamav3.forward.block import layer_pass
from autosplit.loaders.exllamav3.forward.chunk import Chunk
from autosplit.loaders.exllamav3.settings import CacheSize, CardSetup, V3Model
from autosplit.loaders.exllamav3.shapes import (
    BlockShape,
    Layer,
    can_offload_experts,
    is_all_int8,
    ngram_modules,
    ngram_shape_of,
    shape_of,
)
from autosplit.loaders.exllamav3.trial import CardTrial
from autosplit.loaders.exllamav3.weights import BlockTensors, Slabs, layer_tensors, tensors_without_cache
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Latent, LayerSpec, Matrix
from autosplit.profiler.model.modules import Module, is_expert
from autosplit.profiler.model.spec import ModelSpec

_FINAL_MIXERS = ("hyper_connection_mixer.", "hc_head_")  # they join the streams before the head


def checked_shape_of(layer: LayerSpec, model: V3Model) -> Layer:
    """Raises Unsupported for a missing projection now, and not in mid-plan."""
    shape = shape_of(layer, model)
    layer_pass(Chunk(model, Trace(), 1, 1, CacheSize("fp16", 1)), shape)
    return shape


class V3Blocks:
    """Its layers, an n-gram layer before some of them, and the head."""

    def __init__(self, spec: ModelSpec, model: V3Model) -> None:
        self.model = model
        self.blocks: list[Block] = []
        self._shapes: list[BlockShape] = []
        self._tensors: list[BlockTensors] = []
        self._offloadable: dict[int, LayerSpec] = {}  # by block: the layers whose experts can stay in system RAM
        self.without_blas: set[int] = set()  # the blocks whose trial does not call cuBLAS, on Ampere and later
        for layer in spec.layers:
            if ngram := ngram_modules(layer):
                self._add(Block("mlp", layer.index), ngram_shape_of(ngram), layer_tensors(model, ngram))
            if model.release.offloads_experts and can_offload_experts(layer):
                self._offloadable[len(self)] = layer
            if model.release.int8_prefill and is_all_int8(layer.modules) and not isinstance(layer.mixer, Latent):
                self.without_blas.add(len(self))
            block = Block("layer" if layer.mixer else "mlp", layer.index, layer.matrix_parameters)
            self._add(block, checked_shape_of(layer, model), self._tensors_of(layer))
        head, mixers = spec.head or spec.embedding, [module for module in spec.others if _is_final_mixer(module)]
        self._tensors[-1].unsure += tensors_without_cache(model, mixers).nbytes  # they may stay with the last layer
        tensors = tensors_without_cache(model, filter(None, (*mixers, spec.norm, head)))
        if head.quantized and not mixers:  # it is tried with only a few rows
            self.without_blas.add(len(self))
        self._add(Block("head"), Matrix.of(head), tensors)
        self.embedding_bytes = 2 * spec.embedding.inputs * spec.embedding.outputs
        self.with_offload = lru_cache(maxsize=None)(lambda layers: LoadedBlocks(self, layers))
        self.tensors_with_offload = lru_cache(maxsize=None)(self._tensors_with_offload)

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def offloadable(self) -> list[int]:
        return list(self._offloadable)

    def expert_bytes(self, block: int) -> int:
        return self._expert_bytes[block]

    def shape(self, block: int, *, experts_in_ram: bool) -> BlockShape:
        shape = self._shapes[block]
        return shape._replace(experts_in_ram=True) if experts_in_ram and isinstance(shape, Layer) else shape

    def tensors(self, block: int, *, experts_in_ram: bool) -> BlockTensors:
        return self.tensors_with_offload(block) if experts_in_ram else self._tensors[block]

    @cached_property
    def _expert_bytes(self) -> dict[int, int]:
        return {
            block: sum(module.nbytes for name, module in layer.modules.items() if is_expert(name))
            for block, layer in self._offloadable.items()
        }

    def _add(self, block: Block, shape: BlockShape, tensors: BlockTensors) -> None:
        self.blocks.append(block)
        self._shapes.append(shape)
        self._tensors.append(tensors)

    def _tensors_of(self, layer: LayerSpec, *, experts_in_ram: bool = False) -> BlockTensors:
        modules = {name: module for name, module in layer.modules.items() if not name.startswith("ple.")}
        return layer_tensors(self.model, modules, experts_in_ram=experts_in_ram)

    def _tensors_with_offload(self, block: int) -> BlockTensors:
        tensors = self._tensors_of(self._offloadable[block], experts_in_ram=True)
        tensors.unsure = self._tensors[block].unsure
        return tensors


class LoadedBlocks:
    """The same blocks, with the experts of the first so many layers in system RAM."""

    def __init__(self, blocks: V3Blocks, offloaded_layers: int) -> None:
        self.model, offloaded = blocks.model, blocks.offloadable[:offloaded_layers]
        self.shapes = [blocks.shape(block, experts_in_ram=block in offloaded) for block in range(len(blocks))]
        self._tensors = [blocks.tensors(block, experts_in_ram=block in offloaded) for block in range(len(blocks))]
        self.without_blas = blocks.without_blas
        self.weights_before = [0, *accumulate(tensors.nbytes for tensors in self._tensors)]
        self.in_ram = tuple(Shard(range(block, block + 1), Parts.EXPERTS) for block in offloaded)
        self.ram_bytes = blocks.embedding_bytes + sum(map(blocks.expert_bytes, offloaded))
        self.caches_before = lru_cache(maxsize=None)(self._caches_before)
        self.distinct_shapes = lru_cache(maxsize=None)(self._distinct_shapes)
        self.trial = lru_cache(maxsize=256)(self._trial)
        self._slabs = lru_cache(maxsize=None)(lambda start: Slabs(self._tensors[start:], self.model.release.slab_limit))

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's ring caches and recurrent layers."""
        return self.caches_before(CacheSize("fp16", tokens=0, state_slots=1))[-1]

    def _caches_before(self, size: CacheSize) -> list[int]:
        sizes = {shape: sum(cache_tensors(self.model, shape, size)) for shape in set(self.shapes)}
        return [0, *accumulate(sizes[shape] for shape in self.shapes)]

    def _distinct_shapes(self, run: range) -> tuple[BlockShape, ...]:
        return tuple(dict.fromkeys(self.shapes[run.start : run.stop]))

    def _trial(self, setup: CardSetup, start: int) -> CardTrial:
        return CardTrial(self.model, setup, self.shapes[start:], self._slabs(start), is_first=start == 0)


def _is_final_mixer(module: Module) -> bool:
    names = (f"{module.name}.{part}" for part in module.parts)
    return "mtp" not in module.name and any(mark in name for name in names for mark in _FINAL_MIXERS)
