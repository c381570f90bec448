"""An upper bound on a card's compute buffer: ggml's graph allocator (ggml-alloc.c), fed the tensors of one ubatch."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from autosplit.common.units import round_up

_COPIES = 4  # of each input, with pipeline parallelism
_ALIGNMENT = 128
_INDEX_VALUES = 16  # per token: its position, its places in the caches, whether it has logits
Span = tuple[int, int]  # offset and size
_NOTHING: Span = (0, 0)


class Mlp(NamedTuple):
    width: int = 0  # none where another card runs it, and sends the result
    active: int = 0  # experts; none in a dense one
    fused: bool = False  # gate and up are one matrix
    staged: tuple[int, int, int] = (0, 0, 0)  # bytes of gate, up and down that are fetched from the host


class Step(NamedTuple):
    """What a card does of one layer."""

    keys: int = 0  # values per token; none where there is no attention here
    sliding: bool = False
    fused: bool = False  # queries, keys and values are one matrix
    mlps: tuple[Mlp, ...] = ()
    staged: tuple[int, int, int, int] = (0, 0, 0, 0)  # queries, keys, values and output, as for an MLP
    staged_cache: int = 0  # the keys, and the values likewise


class Share(NamedTuple):
    """What a card does of the whole graph."""

    steps: tuple[Step, ...]
    first: bool  # its input comes from the host
    makes_masks: tuple[bool, bool]  # no card before it has a full layer, a sliding one
    head: int | None  # None on a card without it, or else the bytes of it that are fetched from the host


@dataclass(frozen=True)
class Graph:
    tokens: int
    hidden: int
    heads: int
    head_dim: int
    experts: int
    vocabulary: int
    cells: tuple[int, int]  # that a token attends to in a full layer, and in a sliding one
    flash: bool
    pipelined: bool
    parallel: bool  # attention and the MLP start from the same state

    def size(self, values_per_token: int) -> int:
        return 4 * self.tokens * values_per_token


class _Buffer:
    """`ggml_dyn_tallocr`: the smallest hole that fits, or else the end. If `nibbled`, no hole fits exactly."""

    def __init__(self, nibbled: bool) -> None:
        self.holes: list[Span] = []
        self.end = self.peak = 0
        self._nibbled = nibbled

    def allocate(self, size: int) -> Span:
        if not size:
            return _NOTHING
        size = round_up(size, _ALIGNMENT)
        if fitting := [hole for hole in self.holes if hole[1] >= size + self._nibbled]:
            offset, room = hole = min(reversed(fitting), key=lambda hole: hole[1])
            position = self.holes.index(hole)
            self.holes[position : position + 1] = [(offset + size, room - size)] * (room > size)
            return offset, size
        self.end += size
        self.peak = max(self.peak, self.end)
        return self.end - size, size

    def free(self, *spans: Span) -> None:
        for span in spans:
            if span[1]:
                insort(self.holes, span)
        joined: list[Span] = []
        for offset, size in self.holes:
            touches = joined and sum(joined[-1]) == offset
            joined.append((joined[-1][0], joined.pop()[1] + size) if touches else (offset, size))
        if joined and sum(joined[-1]) == self.end:
            self.end = joined.pop()[0]
        self.holes = joined

    def product(self, size: int, staged: int, *used_up: Span) -> Span:
        weights = self.allocate(staged)
        result = self.allocate(size)
        self.free(weights, *used_up)
        return result


class _Pass:
    def __init__(self, graph: Graph, share: Share, nibbled: bool, late_masks: bool) -> None:
        self.graph, self.buffer, self.state = graph, _Buffer(nibbled), graph.size(graph.hidden)
        self._share = share
        self.kept, self.highest_state, self._mask_hole_end = 0, self.state, 0
        self.x = self._input(self.state)
        self._first_norm = _NOTHING if share.first else self._input(self.state)  # the card before may have made it
        self._input(graph.size(_INDEX_VALUES))
        self.masks: list[Span] = []
        self._raw_masks: dict[bool, Span] = {}  # in FP32, on the first card that needs one
        attending = [step for step in share.steps if step.keys]
        for sliding in dict.fromkeys(step.sliding for step in attending):
            mask = graph.size(graph.cells[sliding])
            if not graph.flash:  # the values are cached transposed, so each has an index of its own
                keys = max(step.keys for step in attending)
                self.masks += [self._input(2 * graph.size(keys)), self._input(mask)]
            elif share.makes_masks[sliding]:
                self._raw_masks[sliding] = _NOTHING if late_masks else self._input(mask)
            else:
                self.masks.append(self._input(mask // 2))

    def _input(self, size: int) -> Span:
        self.kept += _COPIES * round_up(size, _ALIGNMENT) * self.graph.pipelined
        return _NOTHING if self.graph.pipelined else self.buffer.allocate(size)

    def _norm(self) -> Span:
        normed, self._first_norm = self._first_norm, _NOTHING
        return normed if normed[1] else self.buffer.allocate(self.state)

    def _layer(self, step: Step, last: bool) -> None:
        buffer, beside = self.buffer, []
        if step.keys:
            normed = self._norm()
            queries = self._projections(step, _NOTHING if self.graph.parallel else normed)
            heads = self._attention(step, queries)
            beside = self._mlps(step, normed) if self.graph.parallel else []
            attended = buffer.product(self.state, step.staged[3], heads)
            if last:  # only the rows with logits go on
                buffer.free(*self.masks)
                attended, self.x = buffer.product(self.state, 0, attended), buffer.product(self.state, 0, self.x)
            self._add(*beside, attended)
        if step.mlps and not beside:
            self._add(*self._mlps(step, self._norm()))

    def _add(self, result: Span, *others: Span) -> None:
        """A sum takes the place of its first term."""
        self.buffer.free(self.x, *others)
        self.x, self.highest_state = result, max(self.highest_state, sum(result))

    def _projections(self, step: Step, used_up: Span) -> Span:
        graph, buffer = self.graph, self.buffer
        wide, narrow = graph.size(graph.heads * graph.head_dim), graph.size(step.keys)
        if step.fused:
            held = [buffer.product(wide + 2 * narrow, step.staged[0], used_up)]
            queries = buffer.allocate(wide)
            held.append(buffer.allocate(narrow))
        else:
            queries = buffer.product(wide, step.staged[0])
            held = [buffer.product(narrow, step.staged[2]), buffer.product(narrow, step.staged[1], used_up)]
        buffer.free(*held)
        return queries

    def _attention(self, step: Step, queries: Span) -> Span:
        graph, buffer = self.graph, self.buffer
        mask, raw = graph.size(graph.cells[step.sliding]), self._raw_masks.pop(step.sliding, None)
        if raw == _NOTHING and not graph.pipelined:
            raw = buffer.allocate(mask)
        cache = [buffer.allocate(step.staged_cache), buffer.allocate(step.staged_cache)]
        if raw is not None:
            self.masks.append(buffer.product(mask // 2, 0, raw))
            self._mask_hole_end = max(self._mask_hole_end, sum(raw))
        if graph.flash:
            return buffer.product(queries[1], 0, queries, *cache)
        scores = buffer.product(graph.size(graph.heads * graph.cells[step.sliding]), 0, queries, cache[0])
        return buffer.product(queries[1], 0, buffer.product(queries[1], 0, scores, cache[1]))

    def _mlps(self, step: Step, normed: Span) -> list[Span]:
        return [self._mlp(mlp, normed if n == len(step.mlps) else _NOTHING) for n, mlp in enumerate(step.mlps, 1)]

    def _mlp(self, mlp: Mlp, used_up: Span) -> Span:
        graph, buffer = self.graph, self.buffer
        routing = buffer.allocate(2 * graph.size(graph.experts) * bool(mlp.active))
        if not mlp.width:
            return buffer.product(self.state, 0, routing, used_up)
        size = graph.size(mlp.width * max(1, mlp.active))
        gate = _NOTHING if mlp.fused else buffer.product(size, mlp.staged[0])
        up = buffer.product(size * (1 + mlp.fused), mlp.staged[1], used_up)
        down = buffer.product(self.state * max(1, mlp.active), mlp.staged[2], buffer.product(size, 0, gate, up))
        return buffer.product(self.state, 0, down, routing) if mlp.active else down

    def peak(self) -> int:
        steps, head = self._share.steps, self._share.head
        for count, step in enumerate(steps, 1):
            self._layer(step, head is not None and count == len(steps))
        stranded = _stranded(self.graph, self._share)
        # The logits lie above the last state. That drifts, as far as the end of the hole that a mask has left.
        below_logits = max(self.highest_state + stranded, self._mask_hole_end + self.state)
        logits = 0 if head is None else below_logits + head + self.graph.size(self.graph.vocabulary)
        return self.kept + max(self.buffer.peak + stranded, logits)


@lru_cache(maxsize=4096)
def compute_buffer(graph: Graph, share: Share) -> int:
    """Where the big tensors land depends on tiny ones, which differ between files. So no replay is exact."""
    fetched = max((_largest_fetch(graph, step) for step in set(share.steps)), default=0)
    return max(
        _Pass(graph, share, nibbled, late_masks).peak() + fetched * (not nibbled)  # the last may not give way in time
        for nibbled in (False, True)
        for late_masks in {False, bool(fetched)}  # each fetch starts a new split, which brings in its own inputs
    )


def _largest_fetch(graph: Graph, step: Step) -> int:
    weights = max(*step.staged, *(size for mlp in step.mlps for size in mlp.staged))
    return weights and max(weights, step.staged_cache, graph.size(graph.cells[0]) // 2)  # the last is the mask


def _stranded(graph: Graph, share: Share) -> int:
    """One hole that stays empty, as large as a group of tensors that is freed together."""
    widths = [3 * graph.hidden]  # a state, its norm and their sum
    for step in set(share.steps):
        if step.keys:
            widths += [2 * graph.heads * graph.head_dim, graph.cells[step.sliding] * (not graph.flash)]
        if not graph.pipelined:  # the inputs then leave holes too, which an MLP's tensors may just miss
            widths += [max(mlp.width, graph.hidden) * max(1, mlp.active) for mlp in step.mlps]
    return graph.size(max(widths))
