"""One replay for a stretch of contexts, against a replay for each."""

import random

import pytest

from autosplit.loaders.llama_cpp.graph.allocator import Allocator
from autosplit.loaders.llama_cpp.graph.recording import Size
from autosplit.loaders.llama_cpp.graph.replay import LayerSteps, Peaks, replay
from autosplit.loaders.llama_cpp.graph.scheduling import Action, Step


def draw_layer(draw):
    """Round sizes, so that some are equal at some contexts. All that it allocates, it frees."""
    steps, live = [], []
    for slot in range(2, 40):
        size = draw.choice(
            [Size(draw.randint(1, 2**20)), Size(2**18 * draw.randint(1, 8)), Size(0, draw.randint(1, 9) * 32)]
        )
        steps.append(Step(Action.ALLOCATE, slot, size))
        live.append(slot)
        while len(live) > 3 and draw.random() < 0.5:
            steps.append(Step(Action.FREE, live.pop(draw.randrange(len(live)))))
    return LayerSteps((*steps, *(Step(Action.FREE, slot) for slot in live)))


@pytest.mark.parametrize("seed", range(10))
def test_every_context_has_the_peak_of_its_own_replay(seed):
    draw = random.Random(seed)
    held = LayerSteps((Step(Action.ALLOCATE, "mask", Size(0, 64)),))
    layers = [held, *draw.choices([draw_layer(draw), draw_layer(draw)], k=5)]
    peaks, contexts = Peaks(layers), list(range(256, 2**15, 256))
    draw.shuffle(contexts)
    assert [peaks.at(cells) for cells in contexts] == [replay(layers, Allocator(), 1, cells).peak for cells in contexts]
