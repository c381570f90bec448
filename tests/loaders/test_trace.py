"""The shortcuts in replaying a pass, against playing it from the start."""

import random

import pytest

from autosplit.api.job import Job
from autosplit.common.units import MIB
from autosplit.loaders import exllamav2
from autosplit.loaders.hf import forward
from autosplit.memory.allocator import Allocator
from autosplit.memory.trace import Descent, Trace


@pytest.mark.parametrize("seed", range(20))
def test_a_descent_agrees_with_a_fresh_replay(seed):
    draw, trace, live = random.Random(seed), Trace(), []
    for _ in range(700):
        live.append(trace.allocate(draw.randint(1, draw.choice([MIB, 30 * MIB, 300 * MIB]))))
        if len(live) > 8 and draw.random() < 0.95:
            trace.free(live.pop(draw.randrange(-8, 0)))
    descent, capacity = Descent(trace, Allocator()), 2**50
    while (peak := descent.peak(capacity)) <= capacity:
        assert peak == trace.replay(capacity)
        capacity = peak - 1
    assert trace.replay(capacity) > capacity


@pytest.mark.parametrize(
    ("loader", "form"), [("exllamav2", "exl2"), ("transformers", "fp16"), ("autogptq", "gptq"), ("gptqmodel", "awq")]
)
@pytest.mark.parametrize("context", [16, 3000, 8000])
def test_the_floor_is_below_the_cost(loader, form, context, snapshot):
    job = Job.prepare(snapshot(f"mistral-7b@8 {form}"), {"loader": loader, "gpus": "3090"})
    planned, settings = job.planner.loader, job.settings_at(context)
    end = len(planned.blocks)
    for run in [(0, 1), (0, 4), (3, 7), (5, end), (0, end)]:
        assert 0 < planned.floor(settings, *run) <= planned.cost(settings, *run, None).total


@pytest.mark.parametrize(
    ("loader", "form", "assume"),
    [("transformers", "fp16", "transformers=4.38.2"), ("gptqmodel", "awq", None), ("autogptq", "gptq", None)],
)
def test_copied_layers_are_the_same_as_followed_ones(loader, form, assume, snapshot, monkeypatch):
    job = Job.prepare(snapshot(f"mistral-7b@8 {form}"), {"loader": loader, "gpus": "3090", "assume": assume})
    planned = job.planner.loader

    def steps():
        runs = [forward.Run(planned._shapes, first, not first, not first) for first in (True, False)]
        return [planned._generation(job.settings_at(n), run, (8, 6)).steps for n in (12, 5000, 40000) for run in runs]

    copied = steps()
    monkeypatch.setattr(forward, "_LAYERS_FOLLOWED", 9)
    assert steps() == copied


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
    job = Job.prepare(snapshot(recipe), options)
    abridged = job.planner.loader.cost(job.settings_at(context), *run, None).total
    monkeypatch.setattr(exllamav2, "_PATTERN_LENGTH", 99)
    monkeypatch.setattr(exllamav2, "_pattern", lambda parts: tuple(s for part in parts for s in part.shapes))
    assert 0 <= abridged - job.planner.loader.cost(job.settings_at(context), *run, None).total <= 22 * MIB
