"""The shortcuts in replaying a pass, against playing it from the start."""

import random

import pytest

from autosplit.api.request import read_request
from autosplit.common.units import MIB
from autosplit.loaders.exllamav2 import cost as v2_cost
from autosplit.loaders.hf import forward
from autosplit.memory.allocator import Allocator
from autosplit.memory.trace import ShrinkingReplay, Trace
from support.costs import cost_model, cost_of


@pytest.mark.parametrize("seed", range(20))
def test_a_shrinking_replay_agrees_with_a_fresh_replay(seed):
    draw, trace, live = random.Random(seed), Trace(), []
    for _ in range(700):
        live.append(trace.allocate(draw.randint(1, draw.choice([MIB, 30 * MIB, 300 * MIB]))))
        if len(live) > 8 and draw.random() < 0.95:
            trace.free(live.pop(draw.randrange(-8, 0)))
    replays, capacity = ShrinkingReplay(trace, Allocator()), 2**50
    while (peak := replays.peak(capacity)) <= capacity:
        assert peak == trace.replay(capacity)
        capacity = peak - 1
    assert trace.replay(capacity) > capacity


@pytest.mark.parametrize(
    ("loader", "form"),
    [
        ("exllama", "gptq"),
        ("exllamav2", "exl2"),
        ("exllamav3", "exl3"),
        ("transformers", "fp16"),
        ("autogptq", "gptq"),
        ("gptqmodel", "awq"),
    ],
)
@pytest.mark.parametrize("context", [16, 3000, 8000])
def test_the_floor_is_below_the_cost(loader, form, context, snapshot):
    request = read_request(snapshot(f"mistral-7b@8 {form}"), {"loader": loader, "gpus": "3090"})
    end = len(request.loader.blocks)
    for run in [(0, 1), (0, 4), (3, 7), (5, end), (0, end)]:
        assert 0 < cost_model(request, context).floor(range(*run)) <= cost_of(request, context, *run).total


@pytest.mark.parametrize(
    ("loader", "form", "assume"),
    [("transformers", "fp16", "transformers=4.38.2"), ("gptqmodel", "awq", None), ("autogptq", "gptq", None)],
)
def test_copied_layers_are_the_same_as_followed_ones(loader, form, assume, snapshot, monkeypatch):
    request = read_request(snapshot(f"mistral-7b@8 {form}"), {"loader": loader, "gpus": "3090", "assume": assume})
    model, runtime = request.loader._model, request.loader._conditions(request.settings).runtime((8, 6))

    def steps():
        shares = [forward.CardShare(model.layers, first, not first, not first) for first in (True, False)]
        return [forward.generation_trace(model, runtime, share, n).steps for n in (10, 5000, 40000) for share in shares]

    copied = steps()
    monkeypatch.setattr(forward, "_LAYERS_TRACED", 9)
    assert steps() == copied


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "context", "chunk", "run"),
    [
        ("llama-3.1-8b@20 exl2", 1472, 1024, (17, 41)),
        ("yi-34b-200k@20 exl2", 3872, 512, (13, 28)),
        ("gemma-2-27b@20 fp16", 6368, 2048, (17, 29)),
    ],
)
def test_a_pattern_costs_no_less_than_the_whole_run(recipe, context, chunk, run, snapshot, monkeypatch):
    options = {"loader": "exllamav2", "gpus": "3090", "flash_attn": False, "chunk": chunk}
    abridged = cost_of(read_request(snapshot(recipe), options), context, *run).total
    monkeypatch.setattr(v2_cost, "_MODULES_TRACED", 99)
    monkeypatch.setattr(v2_cost, "_pattern", lambda modules: tuple(s for each in modules for s in each.sublayers))
    assert 0 <= abridged - cost_of(read_request(snapshot(recipe), options), context, *run).total <= 22 * MIB
