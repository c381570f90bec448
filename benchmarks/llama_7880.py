"""Our figures for llama.cpp, beside the real program's and beside published logs.

    .venv/bin/python -m benchmarks.llama_cpp FIRST_SEED COUNT

docs/accuracy.md names the sources.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import autosplit
from autosplit.api.request import read_request
from autosplit.common.units import MIB
from support.checkpoints.gguf_files import snapshot_of
from support.costs import compute_buffers
from support.rig.harness import require_rig
from support.rig.llama_cpp import random_compute_buffers

OLD = {"platform": "linux", "flash_attn": False, "context": 8192}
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


def errors(ours, theirs):
    each = sorted(a / MIB / b - 1 for a, b in zip(ours, theirs, strict=True))
    return " to ".join(dict.fromkeys(f"{error:+.1%}" for error in (each[0], each[-1])))


def published(file):
    for gpus, *logged in LOGS:
        request = read_request(snapshot_of("llama-3-8b", file), OLD | {"gpus": gpus})
        split = ",".join("1" * len(logged[0]))
        outcome = request.planner.judge(request.asked_settings, split).shown
        compute = compute_buffers(request, request.asked_settings, split)
        ours = [cost.weights for cost in outcome.costs], [cost.cache for cost in outcome.costs], compute
        print("| Llama-3-8B", gpus, *map(errors, ours, logged), "", sep=" | ")
    # Nemotron 51B's layers are not published with its log, but its widest are the 70B's.
    request = read_request(snapshot_of("llama-3-70b", file), OLD | {"gpus": "2x3090", "context": 10016})
    compute = compute_buffers(request, request.asked_settings, "1,1")
    print("| Nemotron 51B | 2x3090 | | |", errors(compute, [1335.56, 1335.57]), "|")
    for outcome, name, changes, split, options in OUTCOMES:
        plan = autosplit.check(snapshot_of(name, file, **changes), split, **OLD | options)
        print("|", name, options["gpus"], outcome, min(gpu.headroom_bytes for gpu in plan.gpus) // MIB, "MiB to spare")


def random_shapes(seeds, scratch):
    with ProcessPoolExecutor() as pool:
        cases = list(pool.map(random_compute_buffers, seeds, [scratch] * len(seeds)))
    below = 0
    for title, kinds in (("All on the cards", [False]), ("With a part on the host", [True]), ("Both", [False, True])):
        sizes = [pair for offloads, pairs in cases if offloads in kinds for pair in pairs]
        excess, below = [ours / real - 1 for ours, real in sizes], sum(ours < real - 0.01 for ours, real in sizes)
        spread = (f"{value:+.0%}" for value in (statistics.median(excess), statistics.quantiles(excess, n=10)[-1]))
        wasted = statistics.median(ours - real for ours, real in sizes)
        print("|", " | ".join(map(str, [title, f"{len(sizes):,}", below, *spread, f"{wasted:.0f} MiB"])), "|")
    return below


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    require_rig()
    with tempfile.TemporaryDirectory() as scratch:
        published(Path(scratch, "model.json"))
        sys.exit(random_shapes(range(args.first, args.first + args.count), scratch) > 0)
