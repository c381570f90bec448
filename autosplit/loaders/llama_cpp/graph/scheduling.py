"""What one card allocates for a layer: ggml's scheduler (`ggml_backend_sched_split_graph`) and tensor lifetimes.

A split is a series of operations on one device. What it reads from other devices is copied in when it starts.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from autosplit.loaders.llama_cpp.graph.recording import NOTHING, Operation, Product, Recorder, Size, Tensor, Where

STATE, HISTORY = 0, 1  # the slots of the hidden state between layers, and of an `EarlyRead`


class Action(IntEnum):
    ALLOCATE = auto()
    FREE = auto()
    RENAME = auto()


class Step(NamedTuple):
    """A slot names a live tensor: a number within the layer, or text if layers share the tensor."""

    action: Action
    slot: Hashable
    size: Size = NOTHING
    new_slot: Hashable = None


@dataclass
class Segment:
    """The part of a split that lies within one layer."""

    starts_split: bool
    copied_in: list[Step] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


@dataclass(eq=False)
class Program:
    """One card's part of one layer."""

    segments: list[Segment]
    shared: frozenset[str]  # the slots that it shares with other layers
    pools: frozenset[tuple[Size, Product | None]]  # what each operation takes from the pool
    largest_activation: int  # of those that do not grow with the context
    largest_copy: int  # of weights from another device
    ends_on: Where


def schedule(graph: Recorder, state: Tensor, new_state: Tensor) -> Program:
    operations, previous = graph.operations, graph.place.previous
    devices = _devices(operations, previous)
    splits = _splits(operations, devices, previous)
    for operation, device in zip(operations, devices, strict=True):
        if operation.output is not None:
            operation.output.home = device
    copies: dict[Tensor, Tensor] = {}
    reads = _reads(operations, devices, copies)
    for first, last, kept in graph.fusions:
        if devices[last] is Where.HERE and splits[first] == splits[last]:
            reads[last] += [copies.get(tensor, tensor.base) for tensor in kept]
    last_read = {tensor: position for position, tensors in enumerate(reads) for tensor in tensors}
    for tensor in (new_state.base, *graph.held, *filter(None, [graph.next_history])):
        last_read[tensor] = len(operations)

    lowering = _Lowering(last_read, set(copies.values()), pipelined=graph.ubatch.pipelined)
    for handed_in, slot in ((state, STATE), (graph.history, HISTORY)):
        if handed_in is not None and handed_in.home is Where.HERE:
            lowering.slots[handed_in] = slot
    for position, operation in enumerate(operations):
        if devices[position] is Where.HERE:
            if position == 0 or splits[position] != splits[position - 1]:
                lowering.segments.append(Segment(starts_split=splits[position] > 0))
            lowering.run(operation, position, [copies.get(source, source) for source in operation.sources])
        lowering.free([tensor for tensor in reads[position] if last_read[tensor] == position])
    lowering.hand_on(new_state.base, STATE)
    lowering.hand_on(graph.next_history, HISTORY)

    own = [operation for operation, device in zip(operations, devices, strict=True) if device is Where.HERE]
    sizes = (operation.output.size for operation in own if operation.output)
    return Program(
        segments=lowering.segments,
        shared=frozenset(lowering.shared),
        pools=frozenset((operation.pool, operation.product) for operation in own),
        largest_activation=max((size.fixed for size in sizes if not size.per_cell), default=0),
        largest_copy=max((source.size.fixed for source in copies if source.is_weight), default=0),
        ends_on=devices[-1] if devices else previous,
    )


def _devices(operations: Sequence[Operation], previous: Where) -> list[Where]:
    """An operation that nothing ties to a device goes to the card before it, or else to the one after it."""
    devices = [operation.device for operation in operations]

    def spread(positions: range, current: Where | None) -> None:
        for position in positions:
            if devices[position] is not None:
                current = devices[position]
            elif current is not Where.RAM:
                devices[position] = current

    spread(range(len(devices)), previous)
    spread(range(len(devices) - 1, -1, -1), None)
    return [device or Where.RAM for device in devices]


def _splits(operations: Sequence[Operation], devices: Sequence[Where], previous: Where) -> list[int]:
    """Each operation's split. 0 is the one that the layer before has left open."""
    splits, count = [], 0
    for operation, device in zip(operations, devices, strict=True):
        # Weights from another device start a split, so that their copy can take the place of the last one.
        if device is not previous or any(each.is_weight and each.home is not device for each in operation.sources):
            count += 1
        splits.append(count)
        previous = device
    return splits


def _reads(
    operations: Sequence[Operation], devices: Sequence[Where], copies: dict[Tensor, Tensor]
) -> list[list[Tensor]]:
    """The tensors on this card that each operation reads. Those that have to be brought here are added to `copies`."""
    reads, sent = [], set()
    for operation, device in zip(operations, devices, strict=True):
        tensors = []
        for source in operation.sources:
            if source.base.home is Where.HERE:
                if device is Where.HERE or (source, device) not in sent:  # a device copies a tensor only once
                    tensors.append(source.base)
                    sent.add((source, device))
            elif device is Where.HERE:
                if source not in copies:
                    copies[source] = Tensor(source.size, Where.HERE)
                    copies[source].shared_as = source.shared_as
                tensors.append(copies[source])
        reads.append(tensors)
    return reads


class _Lowering:
    """Turns operations into steps, as `ggml_gallocr_alloc_graph_impl` does."""

    def __init__(self, last_read: dict[Tensor, int], copies: set[Tensor], *, pipelined: bool) -> None:
        self._last_read, self._copies, self._pipelined = last_read, copies, pipelined
        self.segments = [Segment(starts_split=False)]
        self.slots: dict[Tensor, Hashable] = {}  # of the live tensors
        self.shared: set[str] = set()
        self._copied: set[Tensor] = set()
        self._count = HISTORY

    def run(self, operation: Operation, position: int, sources: Sequence[Tensor]) -> None:
        segment, output = self.segments[-1], operation.output
        for source in sources:
            if source in self._copies and source not in self._copied:
                self._copied.add(source)
                segment.copied_in.append(Step(Action.ALLOCATE, self._new_slot(source), source.size))
                if self._pipelined:  # the copies then stay for good
                    del self.slots[source]
            elif source.base.shared_as and source.base.home is Where.HERE and source not in self._copies:
                self.slots.setdefault(source.base, source.base.shared_as)
                self.shared.add(source.base.shared_as)
        if output is None:
            return
        for source in sources if operation.in_place else ():
            is_last_read = self._last_read.get(source) == position and source in self.slots and not source.shared_as
            if is_last_read and source.size == output.size:
                self.slots[output] = self.slots.pop(source)
                if output.shared_as:
                    segment.steps.append(Step(Action.RENAME, self.slots[output], new_slot=self._new_slot(output)))
                return
        segment.steps.append(Step(Action.ALLOCATE, self._new_slot(output), output.size))

    def free(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self.slots:
                self.segments[-1].steps.append(Step(Action.FREE, self.slots.pop(tensor)))

    def hand_on(self, tensor: Tensor | None, slot: int) -> None:
        """To the next layer, if the tensor is on this card."""
        if tensor in self.slots:
            self.segments[-1].steps.append(Step(Action.RENAME, self.slots[tensor], new_slot=slot))

    def _new_slot(self, tensor: Tensor) -> Hashable:
        self._count += 1
        self.slots[tensor] = tensor.shared_as or self._count
        if tensor.shared_as:
            self.shared.add(tensor.shared_as)
        return self.slots[tensor]
