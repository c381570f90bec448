"""Figures that others measured on real cards with ExLlamaV3 and transformers, beside ours. Prints two tables.

    .venv/bin/python -m benchmarks.published

docs/accuracy.md names the sources.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

from autosplit.api.request import read_request
from autosplit.common.units import GIB, MIB
from autosplit.loaders.contract.layout import runs
from autosplit.loaders.hf.forward import generation_trace
from support.checkpoints import write_snapshot_of


class Row(NamedTuple):
    name: str
    recipe: str
    published: float  # bytes
    options: dict
    prompt: int = 0  # where the rest of the context was generated


V3 = {"loader": "exllamav3", "assume": "exllamav3=0.0.30", "platform": "linux"}
QWEN_32B, NEMOTRON = "qwen2_32b exl3 --bits 4 --stock-rates", "nemotron_49b exl3 --bits 3 --stock-rates"
AT_REST = [
    *(
        Row(f"Qwen2.5-32B, 8k, {cache}", QWEN_32B, mib * MIB, V3 | {"gpus": "48GB", "context": 8192, "cache": cache})
        for cache, mib in (("fp16", 18665), ("q4", 16827), ("q4_q8", 17097))
    ),
    Row(
        "Qwen2.5-32B, 55k, q4",
        f"{QWEN_32B} --head-bits 8",
        20 * GIB,
        V3 | {"gpus": "3090", "context": 56320, "cache": "q4"},
    ),
    *(
        Row(
            f"Nemotron 49B, {k}k, WSL2",
            NEMOTRON,
            mib * MIB,
            V3 | {"gpus": "4090", "platform": "wsl2", "context": k * 1024},
        )
        for k, mib in ((2, 19162), (12, 21342), (20, 23094), (21, 23194))
    ),
]
OLD = {"loader": "transformers", "platform": "linux", "gpus": "80GB"}
OPTIMUM = OLD | {"assume": "transformers=4.32.0,torch=2.0.1,auto-gptq=0.4.2", "context": 1024}
QWEN = OLD | {"assume": "transformers=4.46.0,torch=2.3.1,auto-gptq=0.7.1", "overhead": 0, "flash_attn": True}
GENERATING = [
    *(
        Row(f"Llama-2-13B, batch {batch}{kernel}", "llama-13b gptq", mb * 10**6, OPTIMUM | {"batch": batch}, 512)
        for batch, kernel, mb in ((1, "", 10484), (1, ", old kernel", 10345), (4, "", 15519), (16, "", 34777))
    ),
    *(
        Row(f"{name}, prompt {prompt:,}", recipe, gib * GIB, QWEN | {"context": prompt + 2048} | more, prompt)
        for name, recipe, more, figures in (
            ("Qwen2.5-72B", "qwen2.5-72b gptq", {}, {1: 39.91, 6144: 42.5, 14336: 46.86}),
            ("Qwen2.5-72B", "qwen2.5-72b gptq", {"gpus": "2x80GB", "strategy": "spread"}, {30720: 62.57}),
            ("72B at 8 bits", "qwen2.5-72b gptq --bits 8", {"gpus": "2x80GB"}, {1: 72.61, 30720: 94.75}),
            ("Qwen2.5-1.5B", "qwen2_1b5 gptq", {}, {1: 1.18, 30720: 3.85}),
        )
        for prompt, gib in figures.items()
    ),
]


def tensors_alive(loader, settings, run, prompt, cache):
    """Beside the weights, at the worst moment of `generate` on an A100."""
    replays = loader._replays
    trace = generation_trace(replays.model, loader._conditions(settings).runtime((8, 0)), replays.share_of(run), prompt)
    caches = 2 * cache if replays.model.release.holds_previous_cache else cache
    return max(trace.peak_live, caches) + replays.weights.blocks[1].scratch


def figures(row, snapshot):
    """Our peak, and our figure for what was measured: the memory at rest, or the tensors alive for that prompt."""
    request = read_request(snapshot, dict(row.options))
    settings = request.settings_at(row.options["context"])
    outcome = request.planner.plan(settings).shown
    peak = comparable = 0
    for budget, cost, run in zip(request.planner.budgets, outcome.costs, runs(outcome.placement), strict=True):
        if cost is None:
            continue
        held = tensors_alive(request.loader, settings, run, row.prompt, cost.cache) if row.prompt else cost.cache
        peak += cost.total + budget.overhead
        comparable += cost.weights + held + budget.overhead
    return peak, comparable


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (AT_REST, GENERATING):
            for row in rows:
                peak, comparable = figures(row, write_snapshot_of(row.recipe, Path(scratch, "model.json")))
                errors = (f"{ours / row.published - 1:+.1%}" for ours in (comparable, peak))
                print("", row.name, f"{row.published / MIB:,.0f}", *errors, "", sep=" | ")
            print()
