"""Against figures from real cards."""

import pytest

import autosplit
from benchmarks.published import AT_REST, GENERATING, figures

# PyTorch's peaks in ExLlama's README (github.com/turboderp/exllama at 3b013cd), in MiB.
PEAKS = [
    ("llama-7b gptq", 2048, "24", 5194),
    ("llama-13b gptq", 2048, "24", 9127),
    ("llama-13b gptq --act-order", 2048, "24", 9127),
    ("llama-33b gptq", 2048, "24", 20795),
    ("llama-33b gptq --act-order", 2048, "24", 20795),
    ("llama-33b gptq --act-order --group-size 32", 1550, "24", 21486),
    ("llama-33b gptq --act-order --group-size -1", 2048, "24", 20199),
    ("openllama_3b gptq --act-order", 2048, "24", 3128),
    ("llama-65b gptq --act-order", 2048, "17.2,24", 39804),
    ("llama-65b gptq --act-order --group-size 32", 2048, "17.2,24", 43424),
]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "context", "split", "published"), PEAKS)
def test_never_below_and_at_most_five_percent_above(recipe, context, split, published, snapshot):
    options = {"gpus": "4090,3090ti", "loader": "exllama", "assume": "torch=2.0", "context": context, "overhead": 0}
    ours = sum(gpu.peak_bytes for gpu in autosplit.check(snapshot(recipe), split, **options).gpus) / 2**20
    print(f"{ours:,.0f} MiB, {ours / published - 1:+.1%}")
    assert published <= ours <= 1.05 * published


@pytest.mark.parametrize(
    "row", [*AT_REST[:2], AT_REST[5], GENERATING[0], GENERATING[5], GENERATING[-1]], ids=lambda row: row.name
)
def test_exllamav3_and_transformers_are_never_below_and_count_the_same_tensors(row, snapshot):
    peak, comparable = figures(row, snapshot(row.recipe))
    assert peak >= row.published and comparable == pytest.approx(row.published, rel=0.06)
