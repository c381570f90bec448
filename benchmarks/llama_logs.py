"""Our figures for llama.cpp beside those that people have published from real cards. It needs no rig.

    .venv/bin/python -m benchmarks.llama_logs

The models are rebuilt from their shapes. docs/accuracy.md names the sources.
"""

import tempfile
from pathlib import Path

import autosplit
from autosplit.api.request import read_request
from autosplit.common.units import MIB
from support.checkpoints.gguf_files import snapshot_of
from support.costs import compute_buffers

OLD = {"platform": "linux", "flash_attn": False, "context": 8192, "assume": "llama-cpp=7880"}
# The cards, then the logged weights, cache and compute buffer of each.
LOGS = [
    ("3090", [4403.49], [1024], [560]),
    ("2x3090", [2113.28, 2290.21], [544, 480], [640.01, 640.02]),
    ("8x4090", [647.03, 483.59, 483.59, 499.06, 483.59, 499.06, 499.06, 808.49], [160, *[128] * 6, 96], [640.01] * 8),
]
OUTCOMES = [
    ("ran", "llama-3-70b", {}, "1,1", {"gpus": "2x3090"}),
    ("ran", "llama-3-70b", {}, "1,1", {"gpus": "2x4090"}),
    ("marginal", "llama-3-70b", {"quant": "F16"}, "1,1,1,1,1,1", {"gpus": "6x3090"}),
    ("out of memory", "command-r-plus", {}, "499,524,523", {"gpus": "3x4090", "context": 512, "reserve": "2GB,0,0"}),
]
MISTRAL_24B = {"layers": 40, "hidden": 5120, "width": 32768, "vocabulary": 131072, "head_dim": 128, "quant": "Q8_0"}
QWEN_235B = {"layers": 94, "hidden": 4096, "width": 1536, "heads": 64}
# The model, its settings and split, and what was logged of the weights, cache and compute buffer of each card.
LOGS_OF_2025 = [
    (
        ("Cydonia-24B", "llama-3-8b", MISTRAL_24B),
        ({"context": 150272, "chunk": 4096, "flash_attn": True}, "1,1"),
        ([11826.45, 11380.14], [12327, 11153], [12710.31]),
    ),
    (
        ("Qwen3-30B-A3B", "qwen3-30b-a3b", {}),
        ({"context": 16384, "cpu_moe": "all"}, "9862,31518"),
        ([135.76, 648.66], [384, 1152], [1080, 1080]),
    ),
    (
        ("Qwen3-235B-A22B", "qwen3-30b-a3b", QWEN_235B),
        ({"context": 32768, "cache": "q8_0", "flash_attn": True}, "1,1"),
        ([], [1632.02, 1564.02], []),
    ),
]
# Qwen3.8-27B Q4_K_M on a 3090 Ti with a q4_0 cache: the context, whether with MTP, and the MiB in use on the card.
TOTALS = [(131072, False, 18842), (131072, True, 20134), (262144, False, 21786), (262144, True, 23718)]


def errors(ours, theirs):
    each = sorted(a / MIB / b - 1 for a, b in zip(ours, theirs, strict=False))
    if not each:
        return ""
    return " to ".join(dict.fromkeys(f"{error:+.1%}" for error in (each[0], each[-1])))


def buffers(request, split):
    costs = request.planner.judge(request.asked_settings, split).shown.costs
    compute = compute_buffers(request, request.asked_settings, split)
    return [cost.weights for cost in costs], [cost.cache for cost in costs], compute


def logs_of_2024(file):
    for gpus, *logged in LOGS:
        request = read_request(snapshot_of("llama-3-8b", file), OLD | {"gpus": gpus})
        ours = buffers(request, ",".join("1" * len(logged[0])))
        print("| Llama-3-8B", gpus, *map(errors, ours, logged), "", sep=" | ")
    # Nemotron 51B's layers are not published with its log, but its widest are the 70B's.
    request = read_request(snapshot_of("llama-3-70b", file), OLD | {"gpus": "2x3090", "context": 10016})
    compute = compute_buffers(request, request.asked_settings, "1,1")
    print("| Nemotron 51B | 2x3090 | | |", errors(compute, [1335.56, 1335.57]), "|")
    for outcome, name, changes, split, options in OUTCOMES:
        plan = autosplit.check(snapshot_of(name, file, **changes), split, **OLD | options)
        print("|", name, options["gpus"], outcome, min(gpu.headroom_bytes for gpu in plan.gpus) // MIB, "MiB to spare")


def logs_of_2025(file):
    for (title, name, changes), (options, split), logged in LOGS_OF_2025:
        request = read_request(snapshot_of(name, file, **changes), OLD | {"gpus": "2x80GB"} | options)
        print(f"| {title}", *map(errors, buffers(request, split), logged), "", sep=" | ")


def totals_of_2026(file):
    for context, mtp, measured in TOTALS:
        options = {"gpus": "3090 Ti", "platform": "linux", "context": context, "cache": "q4_0", "mtp": mtp}
        plan = autosplit.check(snapshot_of("qwen3.5-27b-mtp", file), "1", **options)
        peak, verdict = plan.gpus[0].peak_bytes, "fits" if plan.fits else "does not fit"
        print(f"| {context:,} | {mtp} | {measured:,} | {peak // MIB:,} | {errors([peak], [measured])} | {verdict} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for table in (logs_of_2024, logs_of_2025, totals_of_2026):
            table(Path(scratch, "model.json"))
