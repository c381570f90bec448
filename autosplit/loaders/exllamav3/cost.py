"""What a card needs in ExLlamaV3: to pass the loader's trial, and then to run a full context."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from autosplit.common.units import MIB, PAGE_TOKENS, round_up
from autosplit.hardware.generations import multiprocessors
from autosplit.loaders.contract.cost import Cost, WholeBlockCostModel
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.exllamav3.cache import cache_tensors, decode_buffers
from autosplit.loaders.exllamav3.forward import ROTATED_MATRIX_ROWS, V3Pass
from autosplit.loaders.exllamav3.settings import CacheSize, CardSetup, V3Model, V3Settings
from autosplit.loaders.exllamav3.trial import SMALL_TENSORS_MARGIN, TRIAL_LOGITS, BlockShape, CardTrial, TrialResult
from autosplit.loaders.exllamav3.weights import Original, Slabs, layer_tensors, tensors_without_cache
from autosplit.loaders.vision import picture_trace
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, Allocator, ExpandableAllocator, segment_for
from autosplit.memory.kernels import blas_workspace
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Attention, LayerShape, LayerSpec, Matrix
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.model.vision import VisionTower

EXTENSION_BYTES = 38 * MIB  # outside PyTorch: just over 4 MiB of locks, and two workspaces (exl3_devctx.cu)
_TYPICAL_SLAB_WASTE = 128 * MIB  # for estimates only


class _PassBytes(NamedTuple):
    reserved: int
    largest_segment: int


class V3Blocks:
    """A model's layers and its head as ExLlamaV3 loads them, with the replays that many settings share."""

    def __init__(self, spec: ModelSpec, model: V3Model) -> None:
        self.model = model
        self.layers = [self._shape_of(layer) for layer in spec.layers]
        head = spec.head or spec.embedding
        self._shapes: list[BlockShape] = [*self.layers, Matrix.of(head)]
        self._tensors = [layer_tensors(layer.modules) for layer in spec.layers]
        self._tensors.append(tensors_without_cache(filter(None, (spec.norm, head))))
        for shape in set(self.layers):  # raises Unsupported for a missing projection now, and not in mid-plan
            V3Pass(model, Trace(), 1, keys=1, staged=0).layer(shape)
        self.weights_before = [0, *accumulate(tensors.nbytes for tensors in self._tensors)]
        self.embedding_bytes = 2 * spec.embedding.inputs * spec.embedding.outputs
        self.caches_before = lru_cache(maxsize=None)(self._caches_before)
        self.distinct_shapes = lru_cache(maxsize=None)(self._distinct_shapes)
        self.trial = lru_cache(maxsize=256)(self._trial)
        self._slabs = lru_cache(maxsize=None)(lambda start: Slabs(self._tensors[start:], model.release.slab_limit))

    def __len__(self) -> int:
        return len(self._shapes)

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's ring caches and recurrent layers."""
        return self.caches_before(CacheSize("fp16", tokens=0, state_slots=1))[-1]

    def _shape_of(self, layer: LayerSpec) -> LayerShape:
        """Without a ring cache, a sliding layer takes the same memory as a full one."""
        shape = layer.shape
        if isinstance(shape.mixer, Attention) and not self.model.family.ring_cache:
            return shape._replace(mixer=shape.mixer._replace(window=0))
        return shape

    def _caches_before(self, size: CacheSize) -> list[int]:
        sizes = {shape: sum(cache_tensors(shape, size)) for shape in set(self.layers)}
        return [0, *accumulate([*(sizes[shape] for shape in self.layers), 0])]

    def _distinct_shapes(self, run: range) -> tuple[BlockShape, ...]:
        return tuple(dict.fromkeys(self._shapes[run.start : run.stop]))

    def _trial(self, setup: CardSetup, start: int) -> CardTrial:
        return CardTrial(self.model, setup, self._shapes[start:], self._slabs(start))


class V3Costs(WholeBlockCostModel):
    kernel = "own"

    def __init__(self, blocks: V3Blocks, settings: V3Settings, *, expandable: bool) -> None:
        self.blocks, self.settings, self.expandable = blocks, settings.in_whole_pages(), expandable
        self.covers_shorter_contexts = settings.cache_tokens is not None  # the cache decides, and it stays
        slots = settings.state_slots or settings.batch
        self._cache = CacheSize(settings.cache, self.settings.tokens_cached, slots, settings.draft_tokens)
        self._caches_before = blocks.caches_before(self._cache)
        self._setup = lru_cache(maxsize=None)(self._setup_of)
        self.cache_bytes_per_token = blocks.caches_before(CacheSize(settings.cache, PAGE_TOKENS))[-1] // PAGE_TOKENS
        self.ram_bytes = blocks.embedding_bytes

    def card_cost(self, card: Device, run: range) -> Cost:
        weights, cache, resting = self._weights(run), self._caches(run), self._resting(card, run)
        peak = self.trial(card, run).peak(self.blocks.model.release.kept_free, self.running(card, run))
        persistent = resting + EXTENSION_BYTES - SMALL_TENSORS_MARGIN - weights - cache
        return Cost(weights, cache, persistent, temporary=peak - resting, margin=SMALL_TENSORS_MARGIN)

    def packing_swing(self, device: Device, run: range) -> int:
        """With fixed segments, the largest temporary may need one of its own, or fit into a hole."""
        if self.expandable:
            return PAGE
        return self._passes(device, run).largest_segment + PAGE

    def estimate(self, run: range) -> int:
        model, setup = self.blocks.model, self._setup(Device(0))
        one_pass = _pass_bytes(model, (self.blocks.layers[-1],), setup, setup.chunk, 1).reserved
        return self.floor(run) + one_pass + model.release.kept_free + _TYPICAL_SLAB_WASTE

    def floor(self, run: range) -> int:
        return self._weights(run) + self._caches(run)

    def trial(self, card: Device, run: range) -> TrialResult:
        return self.blocks.trial(self._setup(card), run.start).after(len(run))

    def running(self, card: Device, run: range, other_pass: int = 0) -> int:
        """Reserved at the worst moment of a full context, or of another model's pass that needs `other_pass`."""
        return self._resting(card, run) + max(self._passes(card, run).reserved, other_pass)

    def _passes(self, card: Device, run: range) -> _PassBytes:
        """The passes of prompts that fill the cache, so the cost is the same for every context that it holds."""
        context = max(self._cache.tokens // self.settings.batch, round_up(self.settings.context, PAGE_TOKENS))
        sequences = max(self.settings.batch, min(self.settings.sequences, self._cache.tokens // PAGE_TOKENS))
        shapes = self.blocks.distinct_shapes(run)
        return _pass_bytes(self.blocks.model, shapes, self._setup(card), context, max(sequences, TRIAL_LOGITS))

    def _resting(self, card: Device, run: range) -> int:
        """Reserved between passes."""
        layers = (shape for shape in self.blocks.distinct_shapes(run) if isinstance(shape, LayerShape))
        buffers = (decode_buffers(self.blocks.model, shape, self._setup(card).multiprocessors) for shape in layers)
        return self.trial(card, run).resting + max(buffers, default=0)

    def _weights(self, run: range) -> int:
        return self.blocks.weights_before[run.stop] - self.blocks.weights_before[run.start]

    def _caches(self, run: range) -> int:
        return self._caches_before[run.stop] - self._caches_before[run.start]

    def _setup_of(self, card: Device) -> CardSetup:
        of_card = multiprocessors(card.capability), blas_workspace(card.capability)
        return CardSetup(self._cache, self.settings.chunk, *of_card, self.expandable)


@lru_cache(maxsize=512)
def _pass_bytes(
    model: V3Model, shapes: tuple[BlockShape, ...], setup: CardSetup, context: int, logit_rows: int
) -> _PassBytes:
    """What the last chunk of a full prompt reserves, and then a step of generation."""
    staged = model.release.staged_tokens(context, setup.cache.tokens) if setup.cache.quantized_tokens else 0
    trace, layers = Trace(), [shape for shape in shapes if isinstance(shape, LayerShape)]
    if layers:
        longest_short_chunk = min(setup.chunk, ROTATED_MATRIX_ROWS) - 1  # it allocates other tensors than a full one
        for rows in (setup.chunk, longest_short_chunk):
            forward = V3Pass(model, trace, rows, keys=context, staged=staged)
            state = trace.allocate(4 * rows * model.dimensions.hidden)
            for shape in layers * 2:
                forward.layer(shape)
            trace.free(state)
    if isinstance(shapes[-1], Matrix):
        V3Pass(model, trace, logit_rows, keys=context, staged=staged).head(shapes[-1], logit_rows)
    largest = segment_for(trace.largest)
    if setup.expandable:  # one page more, for the ends of the gaps that the pass uses
        return _PassBytes(trace.play(ExpandableAllocator()) + PAGE, largest)
    # PyTorch keeps idle segments to itself, and the extension allocates its buffers only at the first generated token.
    # Sizes that vary from chunk to chunk can strand the largest segment.
    sizes_vary = staged or any(shape.expert for shape in layers)
    return _PassBytes(trace.play(Allocator()) + (largest if sizes_vary else PAGE) + SMALL_SEGMENT, largest)


def vision_cost(tower: VisionTower, slab_limit: int, *, expandable: bool) -> Cost:
    def new_allocator() -> Allocator | ExpandableAllocator:
        return ExpandableAllocator() if expandable else Allocator()

    tensors, memory = tensors_without_cache(tower.modules), new_allocator()
    packed = Slabs([tensors], slab_limit)[0]
    for size in packed.large:
        memory.allocate(0 if isinstance(size, Original) else size)
    to_load_or_read = max([picture_trace(tower).play(new_allocator()), *tensors.originals])
    return Cost(weights=memory.held + packed.small_reserved + PAGE, temporary=to_load_or_read)
