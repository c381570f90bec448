"""Seeded random cases for every loader and mode, each planned to its limit and run by the real loader on virtual cards.

    .venv/bin/python -m benchmarks.accuracy FIRST_SEED COUNT [--mode WORD] [--rivals N] [--plot FILE] [--keep FOLDER]

It prints the tables of docs/accuracy.md, and fails if a plan ran out of memory. The plot needs matplotlib.
Each case has a process of its own, so one that crashes or hangs is recorded as that, and the others go on.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from autosplit.common.programs import running
from autosplit.common.units import GIB
from benchmarks.accuracy_modes import MODES, mode_of
from support.rig.harness import ROOT, require_rig

SECONDS_FOR_A_CASE = 2400
IN_A_CHILD = "import sys; from benchmarks.accuracy import measure; measure(*sys.argv[1:])"


def measure(what, seed, scratch):
    """`what` is a field of a Mode."""
    result = getattr(mode_of(int(seed)), what)(int(seed), scratch)
    Path(scratch, "result").write_text(json.dumps({what: result}))


def measure_in_a_child(what, seed):
    with tempfile.TemporaryDirectory() as scratch:
        log, result = Path(scratch, "log"), Path(scratch, "result")
        command = [sys.executable, "-c", IN_A_CHILD, what, str(seed), scratch]
        with running(command, os.environ | {"PYTHONPATH": str(ROOT)}, log) as child:
            try:
                child.wait(SECONDS_FOR_A_CASE)
            except subprocess.TimeoutExpired:
                return {"crash": f"It took over {SECONDS_FOR_A_CASE} seconds."}
        if result.exists():
            return json.loads(result.read_text())
        return {"crash": f"Exit status {child.returncode}: {log.read_text(errors='replace')[-4000:]}"}


def record(what, folder, seed):
    file = folder / f"{what}-{seed}.json"
    if not file.exists():
        file.write_text(json.dumps({"seed": seed, "mode": mode_of(seed).title} | measure_in_a_child(what, seed)))
        print(file.read_text(), file=sys.stderr, flush=True)
    return json.loads(file.read_text())


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_plans(records):
    row("Loader and mode", "Cases", "Ran", "Crashed", "Misses that failed", "Over measured: median", "Nine in ten")
    for title in [*dict.fromkeys(mode.title for mode in MODES), None]:
        if not (own := [each for each in records if title in (None, each["mode"])]):
            continue
        runs = [each["run"] for each in own if "run" in each]
        misses = [each["miss_failed"] for each in runs if "miss_failed" in each]
        excess = sorted(ours / real - 1 for each in runs if each["ran"] for ours, real in each["peaks"])
        spread = (f"{excess[int(part * len(excess))]:+.1%}" if excess else "" for part in (0.5, 0.9))
        counts = len(own), sum(each["ran"] for each in runs), len(own) - len(runs)
        row(title or "**All**", *counts, f"{sum(misses)} of {len(misses)}" if misses else "", *spread)
    runs = [each["run"] for each in records if "run" in each]
    print("Cases by capability:", dict(sorted(Counter(each for run in runs for each in run["capabilities"]).items())))
    if caches := [each["cache_tokens"] for each in runs if each["ran"] and "cache_tokens" in each]:
        print(f"vLLM's cache, promised over found: {_spread([ours / real for ours, real in caches])}")
    print("Not as planned:", [each["seed"] for each in records if not each.get("run", {}).get("ran")])


def print_rivals(records):
    row("Method", "Cases", "Ran our context", "Ran 5% more", "Its longest context against ours")
    found = [each["rivals"] for each in records if "rivals" in each]
    for name in dict.fromkeys(name for each in found for name in each):
        shares = [each[name] for each in found if name in each]
        counts = (sum(1 for share in shares if share >= least) for least in (1, 1.05))
        row(name, len(shares), *counts, _spread(shares))
    print("Crashed:", [each["seed"] for each in records if "crash" in each])


def _spread(shares):
    return f"{statistics.median(shares):.0%} in the median, {min(shares):.0%} to {max(shares):.0%}"


def plot(records, file):
    from matplotlib.figure import Figure

    by_loader = {}
    for each in records:
        if each.get("run", {}).get("ran") and each["run"]["peaks"]:
            by_loader.setdefault(each["mode"].partition(",")[0], []).extend(each["run"]["peaks"])
    axes = Figure(figsize=(6, 6), layout="tight").add_subplot()
    axes.axline((0, 0), slope=1, color="gray", linewidth=0.7, zorder=0)
    for name, peaks in by_loader.items():
        axes.scatter([real / GIB for _, real in peaks], [ours / GIB for ours, _ in peaks], s=9, label=name)
    axes.set(xlabel="Measured on a virtual card (GiB)", ylabel="Predicted (GiB)", xlim=0, ylim=0)
    axes.set_title("Peak memory, one dot for each card")
    axes.legend()
    axes.figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--rivals", type=int, help="try other methods too: those of PyTorch's loaders on N seeds only")
    parser.add_argument("--mode", default="", help="only the loaders and modes with this in their title")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for each case's result, so that a run can be resumed")
    args = parser.parse_args()
    require_rig()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        seeds, folder = range(args.first, args.first + args.count), args.keep or Path(scratch)
        seeds = [seed for seed in seeds if args.mode.lower() in mode_of(seed).title.lower()]
        folder.mkdir(exist_ok=True)
        plans = list(pool.map(partial(record, "run", folder), seeds))
        print_plans(plans)
        if args.plot:
            plot(plans, args.plot)
        if args.rivals is not None:
            seeds = [seed for seed in seeds if mode_of(seed).rivals]
            seeds = [seed for seed in seeds if seed < args.first + args.rivals or not mode_of(seed).rivals_are_slow]
            print_rivals(list(pool.map(partial(record, "rivals", folder), seeds)))
    return 0 if all(each.get("run", {}).get("ran") for each in plans) else 1


if __name__ == "__main__":
    sys.exit(main())
