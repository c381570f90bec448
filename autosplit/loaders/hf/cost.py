"""What a card needs in a loader that takes a device map: the load and all of `generate`, replayed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from autosplit.hardware.generations import USUAL_CAPABILITY
from autosplit.hardware.machine import Capability
from autosplit.loaders.contract.cost import Cost, WholeBlockCostModel, most_costly
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.hf import ROUND_CONTEXTS
from autosplit.loaders.hf.delta_net import state_sizes
from autosplit.loaders.hf.families import HfFamily
from autosplit.loaders.hf.forward import CardShare, generation_trace
from autosplit.loaders.hf.model import HfLayer, HfModel
from autosplit.loaders.hf.operations import Runtime
from autosplit.loaders.hf.sdpa import FusedKernels, SdpaKernel
from autosplit.loaders.hf.weights import WARM_UP_SPARES, HfWeights
from autosplit.memory.allocator import PAGE, Allocator, ExpandableAllocator, segment_for
from autosplit.memory.trace import ShrinkingReplay, Trace
from autosplit.profiler.model.layers import Recurrent

ANSWER_TOKENS = 2  # generated after the prompt. The second is the first that extends the cache
_PLENTY = 2**55
_PAGE_SWING = 4 * PAGE  # by how much the pages that tensors only partly fill vary between prompts
_MOST_IN_PAGES = 20 * PAGE  # beyond the live tensors. A quick test holds the replays to this


def _prompt_tokens(context: int) -> int:
    return max(1, context - ANSWER_TOKENS)


class Conditions(NamedTuple):
    """All that a cost depends on beside the model, the card and the context."""

    attention: str
    batch: int
    is_fp16: bool
    fused: FusedKernels
    blas_workspaces: tuple[int, ...]  # the sizes that a card may get
    with_expandable_segments: bool  # the plan has to hold with them
    with_fixed_segments: bool  # and with PyTorch's default allocator
    spare_segments: int  # the margin with fixed segments, in those of the largest tensor

    def runtime(self, capability: Capability) -> Runtime:
        return Runtime(self.attention, capability, self.blas_workspaces[-1], self.fused, self.batch, self.is_fp16)


class HfReplays:
    """The replays of one model, which many settings share. Block 0 has the embeddings, and block n has layer n - 1."""

    def __init__(self, model: HfModel, weights: HfWeights) -> None:
        self.model, self.weights = model, weights
        self._blocks = len(weights.blocks)
        widths = [0, *(layer.kv_width for layer in model.layers), 0]
        self._key_widths_before = [0, *accumulate(widths)]
        states = [0, *(_state_bytes(layer, model.item) for layer in model.layers), 0]
        self._state_bytes_before = [0, *accumulate(states)]
        self._period = _period_of(model.layers, [block.nbytes for block in weights.blocks[1 : len(model.layers)]])
        self._cost = lru_cache(maxsize=None)(self._replay)
        self.few_layers = lru_cache(maxsize=None)(self._few_layers)

    def cache_bytes(self, run: range, batch: int, context: int) -> int:
        """With the states of recurrent layers."""
        states = self._state_bytes_before[run.stop] - self._state_bytes_before[run.start]
        return batch * (context * self.cache_bytes_per_token(run) + states)

    def cache_bytes_per_token(self, run: range) -> int:
        before = self._key_widths_before
        if not self.model.cache_on_first_card:
            width = before[run.stop] - before[run.start]
        else:
            width = before[-1] if run.start == 0 else 0
        return 2 * self.model.item * width

    def cost(self, conditions: Conditions, card: Device, run: range, context: int) -> Cost:
        if run.start > 1 and run.stop <= len(self.model.layers):  # runs of the same layers share a replay
            start = 1 + (run.start - 1) % self._period
            run = range(start, start + len(run))
        limits_warm_up = self.weights.nbytes(run) > card.size - WARM_UP_SPARES
        return self._cost(conditions, card.capability, card.size if limits_warm_up else 0, run, context)

    def share_of(self, run: range) -> CardShare:
        layers, is_first = self.model.layers, run.start == 0
        first_layer = max(0, run.start - 1)
        own = layers[first_layer : run.stop - 1]
        return CardShare(
            layers=own,
            is_first=is_first,
            is_last=run.stop == self._blocks,
            has_final_norm=len(layers) in run,
            later_layers=layers[len(own) :] if is_first else (),
            received_keys=self.model.keys_handed_to(first_layer),
        )

    def _make_trace(self, runtime: Runtime, share: CardShare, context: int) -> Trace:
        return generation_trace(self.model, runtime, share, _prompt_tokens(context))

    def _replay(self, conditions: Conditions, capability: Capability, card_size: int, run: range, context: int) -> Cost:
        runtime, share = conditions.runtime(capability), self.share_of(run)
        runtimes = [runtime._replace(blas_workspace=size) for size in conditions.blas_workspaces]
        if self.model.family is HfFamily.GEMMA4 and share.is_first:
            runtimes += [each._replace(wide_tables_first=True) for each in runtimes]
        traces = (self._make_trace(each, share, context) for each in runtimes)
        return most_costly(self._cost_of_trace(trace, conditions, card_size, run, context) for trace in traces)

    def _cost_of_trace(self, trace: Trace, conditions: Conditions, card_size: int, run: range, context: int) -> Cost:
        loaded = self.weights.load(run, card_size, not conditions.with_fixed_segments, None)
        # A recurrent layer's state may settle elsewhere than in the trace, and keep a page or a segment to itself.
        stray_states = PAGE * sum(1 for layer in self.share_of(run).layers if isinstance(layer.mixer, Recurrent))
        need = with_margin = 0
        if conditions.with_fixed_segments:
            need = self._need_with_fixed_segments(trace, run, card_size)
            with_margin = need + max(conditions.spare_segments * segment_for(trace.largest), stray_states)
        # Where fixed segments waste far more than expandable ones can, the second replay would change nothing.
        most_in_pages = loaded.memory.held + trace.peak_live + _MOST_IN_PAGES + stray_states
        if conditions.with_expandable_segments and with_margin < most_in_pages:
            in_pages = self._need_with_expandable_segments(trace, run, card_size)
            # On a full card a tensor may land elsewhere than it does here, and touch a new page at either end.
            need, with_margin = max(need, in_pages), max(with_margin, in_pages + 2 * PAGE + stray_states)
        weights, cache = self.weights.nbytes(run), self.cache_bytes(run, conditions.batch, context)
        temporary = max(0, need - loaded.memory.held - cache)
        persistent = need + loaded.small_pool - weights - cache - temporary
        return Cost(weights, cache, persistent, temporary, margin=with_margin - need)

    def _need_with_expandable_segments(self, trace: Trace, run: range, card_size: int) -> int:
        loaded = self.weights.load(run, card_size, True, None)
        assert isinstance(loaded.memory, ExpandableAllocator)
        return max(loaded.peak, trace.peak_pages(loaded.memory.copied()))

    def _need_with_fixed_segments(self, trace: Trace, run: range, card_size: int) -> int:
        """The least capacity from which it always runs. We go down from plenty until returning idle segments fails."""
        safe, capacity = _PLENTY, None
        while (loaded := self.weights.load(run, card_size, False, capacity)).peak < safe:
            assert isinstance(loaded.memory, Allocator)
            replays = ShrinkingReplay(trace, loaded.memory)
            while True:
                if (peak := max(loaded.peak, replays.peak(safe - 1))) >= safe:
                    return safe
                safe = peak
                if safe <= loaded.memory.peak:  # with less, the load itself packs differently
                    break
            capacity = safe - 1
        return safe

    def _few_layers(self, runtime: Runtime, context: int, is_first: bool, is_last: bool) -> Trace:
        """A short trace, with about the working memory of any run: one layer of each kind, and at least two."""
        layers = self.model.layers
        kinds = tuple(dict.fromkeys(layers))
        later = layers[:1] if is_first and not is_last else ()
        share = CardShare(kinds if len(kinds) > 1 else layers[:2], is_first, is_last, is_last, later)
        return self._make_trace(runtime, share, context)


def _state_bytes(layer: HfLayer, item: int) -> int:
    return sum(state_sizes(layer.mixer, item, batch=1)) if isinstance(layer.mixer, Recurrent) else 0


def _period_of(layers: Sequence[HfLayer], sizes: Sequence[int]) -> int:
    """After how many layers the same kinds and sizes come again."""
    periods = range(1, len(layers))
    return next((n for n in periods if layers[n:] == layers[:-n] and sizes[n:] == sizes[:-n]), len(layers))


class DeviceMapCosts(WholeBlockCostModel):
    ram_bytes = 0

    def __init__(self, replays: HfReplays, conditions: Conditions, context: int) -> None:
        model = replays.model
        self._replays, self._conditions, self._context, self.kernel = replays, conditions, context, conditions.attention
        self.cache_bytes_per_token = replays.cache_bytes_per_token(range(len(replays.weights.blocks)))
        limit = model.dimensions.max_context
        if limit and not model.rotary:  # it has no position embeddings beyond that
            self.context_limit = limit
        elif limit and model.has_square_mask:  # which can double only once
            self.context_limit = 2 * limit

    def card_cost(self, card: Device, run: range) -> Cost:
        """Only round contexts and turning points are replayed, so any other is costed as the next round one."""
        context = (
            self._context if self._context in self.turning_points(card) else ROUND_CONTEXTS.at_least(self._context)
        )
        cost = self._replays.cost(self._conditions, card, run, context)
        cache = self._replays.cache_bytes(run, self._conditions.batch, self._context)
        return cost._replace(cache=cache, margin=cost.margin + cost.cache - cache)

    def packing_swing(self, device: Device, run: range) -> int:
        if not self._conditions.with_fixed_segments:
            return _PAGE_SWING
        share, runtime = self._replays.share_of(run), self._conditions.runtime(device.capability)
        return self._replays.few_layers(runtime, self._context, share.is_first, share.is_last).largest + _PAGE_SWING

    def turning_points(self, device: Device) -> list[int]:
        """PyTorch may run grouped keys unfused, in memory that grows with the square of the prompt.

        A prompt that fills the sliding window gets a mask and repeated keys instead, which a fused kernel takes.
        """
        model, fused = self._replays.model, self._conditions.fused
        if self._conditions.attention != "sdpa" or not model.spec.window:
            return []
        if fused.select(model.dimensions.head_dim, masked=False, grouped=True) is not SdpaKernel.MATH:
            return []
        return [model.spec.window - 1 + ANSWER_TOKENS]

    def estimate(self, run: range) -> int:
        replays, weights = self._replays, self._replays.weights
        share, runtime = replays.share_of(run), self._conditions.runtime(USUAL_CAPABILITY)
        scratch = weights.blocks[1].scratch if share.layers else 0
        trace = replays.few_layers(runtime, self._context, share.is_first, share.is_last)
        working = scratch + trace.peak_live + trace.largest
        return weights.nbytes(run) + replays.cache_bytes(run, self._conditions.batch, self._context) + working

    def floor(self, run: range) -> int:
        cache = self._replays.cache_bytes(run, self._conditions.batch, _prompt_tokens(self._context))
        return self._replays.weights.nbytes(run) + cache

    def kind_of(self, device: Device) -> Hashable:
        return device.capability, device.size
