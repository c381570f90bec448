"""Our bound on the compute buffers of llama.cpp's build 7880, beside the real ones, for random models and splits.

.venv/bin/python -m benchmarks.llama_7880 FIRST_SEED COUNT
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from support.rig.harness import require_rig
from support.rig.llama_cpp import random_compute_buffers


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
        sys.exit(random_shapes(range(args.first, args.first + args.count), scratch) > 0)
