"""An upper bound on a card's compute buffer: ggml's graph allocator (ggml-alloc.c), fed the tensors of one ubatch."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.loaders.llama_cpp.graph.allocator import ALIGNMENT, NO_SPAN, Allocator, Span
from autosplit.loaders.llama_cpp.graph.card import PIPELINE_COPIES

_INDEX_VALUES = 16  # for each token: its position, its places in the caches, and whether it has logits


class MlpWork(NamedTuple):
    width: int = 0  # 0 where another card runs it and sends the result
    active_experts: int = 0  # 0 for a dense MLP
    fused_gate: bool = False  # gate and up are one matrix
    copied_in: tuple[int, int, int] = (0, 0, 0)  # bytes of gate, up and down that come from system RAM


class LayerWork(NamedTuple):
    """What a card runs of one layer."""

    kv_width: int = 0  # 0 if it runs no attention
    sliding: bool = False
    fused_qkv: bool = False
    mlps: tuple[MlpWork, ...] = ()
    copied_in: tuple[int, int, int, int] = (0, 0, 0, 0)  # bytes of q, k, v and output that come from system RAM
    cache_copied_in: int = 0  # bytes of cached keys that come from system RAM. The values have as many


class CardWork(NamedTuple):
    """What a card runs of the whole graph."""

    layers: tuple[LayerWork, ...]
    is_first: bool  # its input comes from system RAM
    makes_full_mask: bool  # no card before it has a full layer
    makes_sliding_mask: bool
    has_head: bool
    head_copied_in: int  # bytes of the head that come from system RAM


class Graph(NamedTuple):
    tokens: int  # in a ubatch
    streams: int  # separate caches
    hidden: int
    heads: int
    head_dim: int
    experts: int
    vocabulary: int
    full_cells: int  # tokens in a full layer's cache
    sliding_cells: int
    flash: bool
    pipelined: bool
    parallel_block: bool  # attention and the MLP read the same input

    def size(self, values_per_token: int) -> int:
        """Bytes of an FP32 tensor."""
        return 4 * self.tokens * values_per_token

    def cells(self, layer: LayerWork) -> int:
        return self.sliding_cells if layer.sliding else self.full_cells


class _Buffer(Allocator):
    def free_all(self, *spans: Span) -> None:
        for span in spans:
            self.free(span)

    def operation(self, output: int, *last_used: Span, copied_in: int = 0) -> Span:
        """Allocates one operation's output, and then frees the inputs that nothing else reads."""
        weights = self.allocate(copied_in)
        result = self.allocate(output)
        self.free_all(weights, *last_used)
        return result


class _GraphReplay:
    def __init__(self, graph: Graph, card: CardWork, *, exact_fits: bool, late_masks: bool) -> None:
        """With `late_masks`, a mask is allocated where it is first used, and not with the other inputs."""
        self._graph, self._card, self._buffer = graph, card, _Buffer(exact_fits=exact_fits)
        self._state_size = graph.size(graph.hidden)
        self._pipeline_inputs = 0  # bytes of the inputs' copies, which are never freed
        self._highest_state, self._mask_hole_end = self._state_size, 0
        self._state = self._input(self._state_size)
        # The card before may have made the first norm, which is then an input too.
        self._first_norm = NO_SPAN if card.is_first else self._input(self._state_size)
        self._input(graph.size(_INDEX_VALUES))
        self._masks: list[Span] = []
        self._fp32_masks: dict[bool, Span] = {}  # for sliding layers or not. They are converted at their first use
        attending = [layer for layer in card.layers if layer.kv_width]
        for sliding in dict.fromkeys(layer.sliding for layer in attending):
            mask = graph.size(graph.sliding_cells if sliding else graph.full_cells)
            if not graph.flash:  # the values are cached transposed, so each element has an int64 index of its own
                widest = max(layer.kv_width for layer in attending)
                self._masks += [self._input(2 * graph.size(widest)), self._input(mask)]
            elif card.makes_sliding_mask if sliding else card.makes_full_mask:
                self._fp32_masks[sliding] = NO_SPAN if late_masks else self._input(mask)
            else:  # it arrives in FP16
                self._masks.append(self._input(mask // 2))

    def peak(self, margin: int) -> int:
        card = self._card
        for count, layer in enumerate(card.layers, 1):
            self._layer(layer, before_head=card.has_head and count == len(card.layers))
        peak = self._buffer.peak + margin
        if card.has_head:
            # The logits lie above the last state, which may drift as far as the end of the hole that a mask has left.
            below_logits = max(self._highest_state + margin, self._mask_hole_end + self._state_size)
            peak = max(peak, below_logits + card.head_copied_in + self._graph.size(self._graph.vocabulary))
        return self._pipeline_inputs + peak

    def _input(self, size: int) -> Span:
        if self._graph.pipelined:
            self._pipeline_inputs += PIPELINE_COPIES * round_up(size, ALIGNMENT)
            return NO_SPAN
        return self._buffer.allocate(size)

    def _norm(self) -> Span:
        normed, self._first_norm = self._first_norm, NO_SPAN
        return normed if normed[1] else self._buffer.allocate(self._state_size)

    def _layer(self, layer: LayerWork, *, before_head: bool) -> None:
        buffer, parallel, parallel_outputs = self._buffer, self._graph.parallel_block, []
        if layer.kv_width:
            normed = self._norm()
            queries = self._projections(layer, NO_SPAN if parallel else normed)
            heads = self._attention(layer, queries)
            if parallel:
                parallel_outputs = self._mlps(layer, normed)
            attended = buffer.operation(self._state_size, heads, copied_in=layer.copied_in[3])
            if before_head:  # only the rows that need logits go on
                buffer.free_all(*self._masks)
                attended = buffer.operation(self._state_size, attended)
                self._state = buffer.operation(self._state_size, self._state)
            self._add_to_state(*parallel_outputs, attended)
        if layer.mlps and not parallel_outputs:
            self._add_to_state(*self._mlps(layer, self._norm()))

    def _add_to_state(self, first: Span, *others: Span) -> None:
        """The sum is written in the place of its first term."""
        self._buffer.free_all(self._state, *others)
        self._state, self._highest_state = first, max(self._highest_state, sum(first))

    def _projections(self, layer: LayerWork, last_used: Span) -> Span:
        """Returns the queries. The keys and values are freed once they are in the cache."""
        graph, buffer = self._graph, self._buffer
        query_size, key_size = graph.size(graph.heads * graph.head_dim), graph.size(layer.kv_width)
        q_weights, k_weights, v_weights, _ = layer.copied_in
        if layer.fused_qkv:
            held = [buffer.operation(query_size + 2 * key_size, last_used, copied_in=q_weights)]
            queries = buffer.allocate(query_size)
            held.append(buffer.allocate(key_size))
        else:
            queries = buffer.operation(query_size, copied_in=q_weights)
            held = [buffer.operation(key_size, copied_in=v_weights)]
            held.append(buffer.operation(key_size, last_used, copied_in=k_weights))
        buffer.free_all(*held)
        return queries

    def _attention(self, layer: LayerWork, queries: Span) -> Span:
        graph, buffer, output = self._graph, self._buffer, queries[1]
        mask, fp32_mask = graph.size(graph.cells(layer)), self._fp32_masks.pop(layer.sliding, None)
        if fp32_mask == NO_SPAN and not graph.pipelined:
            fp32_mask = buffer.allocate(mask)
        keys, values = buffer.allocate(layer.cache_copied_in), buffer.allocate(layer.cache_copied_in)
        if fp32_mask is not None:
            self._masks.append(buffer.operation(mask // 2, fp32_mask))
            self._mask_hole_end = max(self._mask_hole_end, sum(fp32_mask))
        if graph.flash:
            return buffer.operation(output, queries, keys, values)
        scores = buffer.operation(graph.size(graph.heads * graph.cells(layer)), queries, keys)
        return buffer.operation(output, buffer.operation(output, scores, values))  # and then made contiguous

    def _mlps(self, layer: LayerWork, normed: Span) -> list[Span]:
        """They all read `normed`, and the last one frees it."""
        last = len(layer.mlps) - 1
        return [self._mlp(mlp, normed if index == last else NO_SPAN) for index, mlp in enumerate(layer.mlps)]

    def _mlp(self, mlp: MlpWork, last_used: Span) -> Span:
        graph, buffer = self._graph, self._buffer
        routing = buffer.allocate(2 * graph.size(graph.experts)) if mlp.active_experts else NO_SPAN
        if not mlp.width:
            return buffer.operation(self._state_size, routing, last_used)
        experts, (gate_weights, up_weights, down_weights) = max(1, mlp.active_experts), mlp.copied_in
        size = graph.size(mlp.width * experts)
        gate = NO_SPAN if mlp.fused_gate else buffer.operation(size, copied_in=gate_weights)
        up = buffer.operation(2 * size if mlp.fused_gate else size, last_used, copied_in=up_weights)
        down = buffer.operation(self._state_size * experts, buffer.operation(size, gate, up), copied_in=down_weights)
        return buffer.operation(self._state_size, down, routing) if mlp.active_experts else down


class ComputeBuffer(NamedTuple):
    size: int
    margin: int  # the part of `size` that allows for an unusable hole


@lru_cache(maxsize=4096)
def compute_buffer(graph: Graph, card: CardWork) -> ComputeBuffer:
    """Where large tensors land depends on tiny ones, which differ between files. This is the worst of a few ways."""
    margin = unusable_hole(graph, card)
    largest_copy = max((_largest_copy(graph, layer) for layer in set(card.layers)), default=0)
    sizes = []
    # Each copy from system RAM starts a new part of the graph, which brings in its own inputs.
    for late_masks in (False, True) if largest_copy else (False,):
        sizes.append(_GraphReplay(graph, card, exact_fits=False, late_masks=late_masks).peak(margin))
        # One copy may still be there when the next is allocated.
        sizes.append(_GraphReplay(graph, card, exact_fits=True, late_masks=late_masks).peak(margin) + largest_copy)
    return ComputeBuffer(max(sizes), margin)


def _largest_copy(graph: Graph, layer: LayerWork) -> int:
    """The largest tensor that this layer brings in from system RAM, or 0 if its weights are on the card."""
    weights = max(*layer.copied_in, *(size for mlp in layer.mlps for size in mlp.copied_in))
    fp16_mask = graph.size(graph.full_cells) // 2
    return max(weights, layer.cache_copied_in, fp16_mask) if weights else 0


def unusable_hole(graph: Graph, card: CardWork) -> int:
    """One hole may stay empty. It is as large as a group of tensors that are freed together."""
    widths = [3 * graph.hidden]  # a state, its norm and their sum
    for layer in set(card.layers):
        if layer.kv_width:
            widths.append(2 * graph.heads * graph.head_dim)
        if layer.kv_width and not graph.flash:
            widths.append(graph.cells(layer))
        if not graph.pipelined:  # the inputs then leave holes too, which an MLP's tensors may just miss
            widths += [max(mlp.width, graph.hidden) * max(1, mlp.active_experts) for mlp in layer.mlps]
    return graph.size(max(widths))
