"""One card's layers, played through ggml's allocator."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache

from autosplit.common.units import round_up
from autosplit.loaders.llama_cpp import CELL_STEP
from autosplit.loaders.llama_cpp.graph.allocator import ALIGNMENT
from autosplit.loaders.llama_cpp.graph.replay import LayerSteps, Peaks
from autosplit.loaders.llama_cpp.graph.scheduling import Action, Program, Step

PIPELINE_COPIES = 4  # GGML_SCHED_MAX_COPIES: with pipeline parallelism, each input of a split has so many
Steps = tuple[Step, ...]


class CardGraph:
    """It holds for any context, so that the look back over shorter ones records nothing anew."""

    def __init__(self, programs: Sequence[Program], *, pipelined: bool) -> None:
        kinds = set(programs)
        self.pools = {each for program in kinds for each in program.pools}
        self._pool_sizes = {size for size, _ in self.pools}
        self.largest_activation = max((program.largest_activation for program in kinds), default=0)
        self.largest_copy = max((program.largest_copy for program in kinds), default=0)
        self.is_empty = not self.largest_activation
        self._largest: list[int] = []  # up to each multiple of CELL_STEP
        self._pipeline_inputs: list[Step] = []
        self._layers = tuple(self._joined(programs, pipelined=pipelined))
        self._peaks = _peaks_of(self._layers)

    def pool(self, cells: int) -> int:
        """The most that any one operation takes from the pool."""
        return max((size.at(cells) for size in self._pool_sizes), default=0)

    def compute_buffer(self, cells: int) -> int:
        inputs = sum(round_up(step.size.at(cells), ALIGNMENT) for step in self._pipeline_inputs)
        return PIPELINE_COPIES * inputs + self._peaks.at(cells)

    def largest_compute_buffer(self, cells: int) -> int:
        """At any point of a prompt. The graph reads only the cells in use, and fewer of them may pack worse."""
        peaks = self._largest
        for count in range((len(peaks) + 1) * CELL_STEP, cells + 1, CELL_STEP):
            peaks.append(max([*peaks[-1:], self.compute_buffer(count)]))
        return peaks[cells // CELL_STEP - 1]

    def _joined(self, programs: Sequence[Program], *, pipelined: bool) -> list[LayerSteps]:
        """Each layer's steps. A split can span many layers, and the copies for all of them come at its start."""
        last_use = {name: position for position, program in enumerate(programs) for name in program.shared}
        early: list[list[Step]] = [[] for _ in programs]  # what later layers add to a layer's last split
        known: list[frozenset[str]] = []
        seen: frozenset[str] = frozenset()
        opened_by = 0
        for position, program in enumerate(programs):
            known.append(program.shared & seen)
            for segment in program.segments:
                if segment.starts_split:
                    opened_by = position
                for step in segment.copied_in:
                    if step.slot in seen:
                        continue
                    if pipelined:
                        self._pipeline_inputs.append(step)
                    elif not segment.starts_split:
                        early[opened_by].append(step._replace(slot=_early_slot(step.slot, position)))
            seen |= program.shared
        return [
            _steps(
                program,
                known[position],
                frozenset(name for name in program.shared if last_use[name] > position),
                tuple(early[position]),
                None if pipelined else position if _has_early_copies(program) else 0,
            )
            for position, program in enumerate(programs)
        ]


def _early_slot(slot: Hashable, position: int) -> Hashable:
    """A layer's own slots are numbers, which the layers before it use too."""
    return slot if isinstance(slot, str) else (position, slot)


def _has_early_copies(program: Program) -> bool:
    steps = (step for segment in program.segments if not segment.starts_split for step in segment.copied_in)
    return any(not isinstance(step.slot, str) for step in steps)


@lru_cache(maxsize=4096)
def _steps(
    program: Program, known: frozenset[str], kept: frozenset[str], early: Steps, position: int | None
) -> LayerSteps:
    """The shared tensors that are `known` are there already, and those that are `kept` stay for later layers.

    `position` is None with pipeline parallelism, where the copies are not in the allocator's hands.
    """
    steps: list[Step] = []
    last_start = max((index for index, each in enumerate(program.segments) if each.starts_split), default=0)
    for index, segment in enumerate(program.segments):
        if position is not None:
            for step in segment.copied_in:
                if segment.starts_split and step.slot not in known:
                    steps.append(step)
                elif not isinstance(step.slot, str):
                    steps.append(Step(Action.RENAME, _early_slot(step.slot, position), new_slot=step.slot))
        if index == last_start:
            steps += early
        steps += [step for step in segment.steps if not (step.action is Action.FREE and step.slot in kept)]
    return _same(tuple(steps))


@lru_cache(maxsize=4096)
def _same(steps: Steps) -> LayerSteps:
    """One object for equal steps, such as those of layers that differ only in their weights' types."""
    return LayerSteps(steps)


@lru_cache(maxsize=4096)
def _peaks_of(layers: tuple[LayerSteps, ...]) -> Peaks:
    """Runs of the same layers share theirs, even in another quant of the model."""
    return Peaks(layers)
