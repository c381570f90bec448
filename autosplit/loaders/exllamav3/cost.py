"""What a card needs in ExLlamaV3: to pass the loader's trial, and then to run a full context."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from autosplit.common.units import KIB, MIB, PAGE_TOKENS, round_up
from autosplit.hardware.machine import Card
from autosplit.loaders.contract.cost import Cost, WholeBlockCostModel
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.exllamav3.blocks import LoadedBlocks
from autosplit.loaders.exllamav3.buffers import Buffers, step_buffers
from autosplit.loaders.exllamav3.forward.attention import index_width
from autosplit.loaders.exllamav3.forward.block import LAYERS_TO_SETTLE, head_pass, layers_pass, prediction_input_pass
from autosplit.loaders.exllamav3.forward.chunk import ROTATED_MATRIX_ROWS, Chunk
from autosplit.loaders.exllamav3.releases import BLAS_WORKSPACE
from autosplit.loaders.exllamav3.settings import CacheSize, CardSetup, V3Model, V3Settings
from autosplit.loaders.exllamav3.shapes import BlockShape, Layer
from autosplit.loaders.exllamav3.trial import SMALL_TENSORS_MARGIN, TRIAL_LOGITS, Bound, TrialResult
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, Allocator, ExpandableAllocator, segment_for
from autosplit.memory.kernels import blas_workspaces
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Attention, Matrix

_TINY_CACHE_PER_TOKEN = 32 * KIB  # our own limit on the search's time. It is no part of any cost
_TYPICAL_SLAB_WASTE = 128 * MIB  # for estimates only


class PassBytes(NamedTuple):
    reserved: int
    largest_segment: int


class V3Costs(WholeBlockCostModel):
    kernel = "own"

    def __init__(self, blocks: LoadedBlocks, settings: V3Settings, cards: Sequence[Card], *, expandable: bool) -> None:
        self.blas_workspaces = blas_workspaces(cards)
        self.blocks, self.settings, self.expandable = blocks, settings.in_whole_pages(), expandable
        slots = settings.state_slots or settings.batch
        self.cache = CacheSize(settings.cache, self.settings.tokens_cached, slots, settings.draft_tokens)
        self._caches_before = blocks.caches_before(self.cache)
        self.cache_bytes_per_token = blocks.caches_before(CacheSize(settings.cache, PAGE_TOKENS))[-1] // PAGE_TOKENS
        # The cache decides the cost. Where it is tiny beside a fixed segment, a look back at shorter contexts would
        # take minutes, so one that packs worse is left to get a longer one's cache (see solver/longest.py).
        is_tiny = not expandable and self.cache_bytes_per_token < _TINY_CACHE_PER_TOKEN
        self.covers_shorter_contexts = settings.cache_tokens is not None or is_tiny
        self.in_ram, self.ram_bytes = blocks.in_ram, blocks.ram_bytes
        if settings.tensor_parallel:  # each card's process has its own copy of the embeddings
            self.ram_bytes *= len(cards)
        # The passes are those of prompts that fill the cache, so the cost is the same for every context that it holds.
        self.longest_prompt = max(self.cache.tokens // settings.batch, round_up(settings.context, PAGE_TOKENS))
        sequences = max(settings.batch, min(settings.sequences, self.cache.tokens // PAGE_TOKENS))
        if blocks.state_bytes:
            sequences = min(sequences, max(slots, settings.batch))
        self.step_rows = sequences * (1 + settings.draft_tokens)
        self.kept_free = blocks.model.release.kept_free if settings.trial_margin is None else settings.trial_margin
        self._tokens_in_flight = self._most_tokens_in_flight(len(cards))

    def card_cost(self, card: Device, run: range) -> Cost:
        weights, cache, resting = self._weights(run), self._caches(run), self._resting(card, run)
        peak = self.peak(card, run, self.running(card, run))
        persistent = resting - SMALL_TENSORS_MARGIN - weights - cache
        return Cost(weights, cache, persistent, temporary=peak - resting, margin=SMALL_TENSORS_MARGIN)

    def packing_swing(self, device: Device, run: range) -> int:
        """With fixed segments, the largest temporary may need one of its own, or fit into a hole."""
        if self.expandable:
            return PAGE
        return self._passes(device, run).largest_segment + PAGE

    def estimate(self, run: range) -> int:
        model, setup = self.blocks.model, self.setup(Device(0))
        one_pass = pass_bytes(model, (self.blocks.shapes[-2],), setup, setup.chunk, 1).reserved
        return self.floor(run) + one_pass + self.kept_free + _TYPICAL_SLAB_WASTE

    def floor(self, run: range) -> int:
        return self._weights(run) + self._caches(run)

    def setup(self, card: Device) -> CardSetup:
        return CardSetup(self.cache, self.settings.chunk, card.capability, self.expandable, self.blas_workspaces)

    def trial(self, card: Device, run: range) -> TrialResult:
        return self.blocks.trial(self.setup(card), run.start).after(len(run))

    def peak(self, card: Device, run: range, running: int) -> int:
        """What the card needs to pass the trial, and then to run a full context that needs `running`."""
        return max(self.to_pass(self.trial(card, run).most) + self.beside_trial(card, run), running)

    def to_pass(self, need: Bound) -> int:
        return max(need.reserved, need.live + self.kept_free)

    def beside_trial(self, card: Device, run: range) -> int:
        """What the replay leaves out: the extension's memory, and the outputs that are kept for a DSpark head.

        Only the head and experts use the extension's locks.
        """
        shapes = self.blocks.distinct_shapes(run)
        has_locks = any(isinstance(each, Matrix) or (isinstance(each, Layer) and each.expert) for each in shapes)
        has_blas = self.setup(card).before_ampere or not self.blocks.without_blas.issuperset(run)
        model, size = self.blocks.model, BLAS_WORKSPACE if has_blas else 0
        if has_locks:
            size += model.release.lock_bytes
        if model.tapped_layers and self._feeds_head(run):
            size += self.settings.chunk * model.prediction_bytes_per_token
        return size

    def running(self, card: Device, run: range, other_pass: int = 0) -> int:
        """In use at the worst moment of a full context, or of another model's pass that needs `other_pass`."""
        return self._resting(card, run) + max(self._passes(card, run).reserved + self.waiting(run), other_pass)

    def waiting(self, run: range) -> int:
        """The bytes of other chunks that stay on a card while it runs one.

        In a pipeline, a chunk's state stays on the card that made it until the next card is done with it. A prediction
        head reads the last card's normed state too, so that card keeps both until the head is done.
        """
        model, last = self.blocks.model, len(self.blocks) - 1
        if len(run) == len(self.blocks):  # one card makes no pipeline
            return 0
        feeds_head = self._feeds_head(run)
        per_token = model.state_bytes_per_token if run.stop <= last or feeds_head else 0
        per_token += _kept_choices(self.blocks.distinct_shapes(run))
        if not feeds_head:
            return self._tokens_in_flight * per_token
        normed = model.prediction_bytes_per_token
        shifted = self.settings.chunk * normed if self._tokens_in_flight else 0  # the copy that the head is working on
        return self._tokens_in_flight * (per_token + normed) + shifted

    def _most_tokens_in_flight(self, cards: int) -> int:
        """Beside one chunk. PrefillPipeline admits one more than it has stages, and a draft is a stage too."""
        settings = self.settings
        if (
            not self.blocks.model.release.pipelines_prefill
            or settings.cpu_moe
            or settings.tensor_parallel
            or cards == 1
        ):
            return 0
        stages = cards + 1 if settings.draft_tokens else cards
        return min(stages * settings.chunk, self.cache.tokens - settings.chunk)

    def _passes(self, card: Device, run: range) -> PassBytes:
        shapes, setup = self.blocks.distinct_shapes(run), self.setup(card)
        passes = pass_bytes(self.blocks.model, shapes, setup, self.longest_prompt, max(self.step_rows, TRIAL_LOGITS))
        if not self._feeds_head(run):
            return passes
        state = setup.chunk * self.blocks.model.state_bytes_per_token
        exported = setup.chunk * self.blocks.model.prediction_bytes_per_token
        if self.blocks.model.tapped_layers:  # their outputs pile up while the later layers run
            return passes._replace(reserved=passes.reserved + exported + PAGE)
        return passes._replace(reserved=max(passes.reserved, 2 * (state + exported) + PAGE))  # each is copied once

    def _feeds_head(self, run: range) -> bool:
        """Whether the card may hold a state that the prediction head reads."""
        first = min(self.blocks.model.tapped_layers, default=len(self.blocks) - 2)
        return self.settings.mtp and run.stop > first

    def _resting(self, card: Device, run: range) -> int:
        """In use between passes, once tokens have been generated."""
        model = self.blocks.model
        for_steps = step_bytes(model, self.blocks.distinct_shapes(run), self.setup(card), self.step_rows)
        return self.trial(card, run).resting + for_steps + model.release.extension_bytes

    def _weights(self, run: range) -> int:
        return self.blocks.weights_before[run.stop] - self.blocks.weights_before[run.start]

    def _caches(self, run: range) -> int:
        return self._caches_before[run.stop] - self._caches_before[run.start]


def _kept_choices(shapes: Sequence[BlockShape]) -> int:
    """The most bytes for one token that an indexer among these blocks leaves for later layers."""
    layers = (shape for shape in shapes if isinstance(shape, Layer) and not isinstance(shape.mixer, Attention))
    return max((index_width(layer.indexer) for layer in layers if layer.indexer), default=0)


@lru_cache(maxsize=512)
def step_bytes(model: V3Model, shapes: tuple[BlockShape, ...], setup: CardSetup, rows: int) -> int:
    """The buffers for generating tokens. The loader forgets its buffers after a load, so these are all new."""
    buffers: Buffers = {}
    for shape in shapes:
        if isinstance(shape, Layer):
            buffers |= step_buffers(model, shape, setup, rows)
    return sum(buffers.values())


def _pass_trace(
    model: V3Model,
    shapes: tuple[BlockShape, ...],
    setup: CardSetup,
    context: int,
    logit_rows: int,
    predicts: bool,
) -> Trace:
    """The last chunk of a full prompt, a shorter one, and then a step of generation. An MTP head `predicts`."""
    staged = model.release.staged_tokens(context, setup.cache.tokens) if setup.cache.quantized_tokens else 0
    trace, layers = Trace(), [shape for shape in shapes if not isinstance(shape, Matrix)]
    longest_short_chunk = min(setup.chunk, ROTATED_MATRIX_ROWS) - 1  # it allocates other tensors than a full one
    rounds = 2
    if layers and model.release.defers_residual and not predicts:
        rounds = max(rounds, math.ceil(LAYERS_TO_SETTLE / len(layers)))
    for rows in (setup.chunk, longest_short_chunk) if layers else ():
        chunk = Chunk(model, trace, rows, context, setup.cache, staged, setup.before_ampere)
        if predicts:  # the model's normed state, and a shifted copy of it
            held = [trace.allocate(rows * model.prediction_bytes_per_token) for _ in range(2)]
            held.append(prediction_input_pass(chunk))
        else:
            held = [trace.allocate(rows * model.state_bytes_per_token)]
        held.append(trace.allocate(rows * _kept_choices(layers)))
        layers_pass(chunk, layers * rounds)
        trace.free(*held)
    if isinstance(shapes[-1], Matrix):
        head_pass(Chunk(model, trace, logit_rows, context, setup.cache), shapes[-1], logit_rows)
    return trace


@lru_cache(maxsize=512)
def pass_bytes(
    model: V3Model,
    shapes: tuple[BlockShape, ...],
    setup: CardSetup,
    context: int,
    logit_rows: int,
    *,
    predicts: bool = False,
) -> PassBytes:
    """What `_pass_trace` reserves."""
    return reserved_by(_pass_trace(model, shapes, setup, context, logit_rows, predicts), shapes, setup)


def reserved_by(trace: Trace, shapes: Sequence[BlockShape], setup: CardSetup) -> PassBytes:
    largest = segment_for(trace.largest)
    if setup.expandable:  # one page more, for the ends of the gaps that the pass uses
        return PassBytes(trace.play(ExpandableAllocator()) + PAGE, largest)
    # PyTorch keeps idle segments to itself, and the extension allocates its buffers only at the first generated token.
    # Sizes that vary from chunk to chunk can strand the largest segment.
    layers = (shape for shape in shapes if isinstance(shape, Layer))
    sizes_vary = setup.cache.quantized_tokens or any(layer.expert or layer.indexer for layer in layers)
    return PassBytes(trace.play(Allocator()) + (largest if sizes_vary else PAGE) + SMALL_SEGMENT, largest)
