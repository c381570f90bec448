"""Seeded random cases, each planned at its longest context and run by the real loader on virtual cards.

    .venv/bin/python -m benchmarks.accuracy FIRST_SEED COUNT [--loader NAME] [--rivals N] [--plot FILE] [--keep FOLDER]

It prints the tables of docs/accuracy.md, and fails if a plan ran out of memory. The plot needs matplotlib.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from autosplit.common.units import GIB, PAGE_TOKENS
from autosplit.loaders import LOADERS
from support.rig.harness import require_rig
from support.rig.random_cases import LONGEST, a_miss_fails, draw_case, loader_of, run_tightly

STEP = 512  # tokens, to which a rival's longest context is sought
TIGHT_SHARE = 0.95
OWN_CHOICE = dict.fromkeys(["exllamav2", "exllamav3", "llama.cpp"], "The loader's own autosplit, or `--fit`")
OWN_CHOICE |= dict.fromkeys(["transformers", "autogptq", "gptqmodel"], '`device_map="auto"`')


def plan_record(seed, case, plan):
    ran, measured = run_tightly(case, plan)
    peaks = [(gpu.peak_bytes, size) for gpu, size in zip(plan.gpus, measured, strict=False) if gpu.weights_bytes]
    squeezed = random.Random(seed).choice([gpu.index for gpu in plan.gpus if gpu.contents])
    failed = None if case.loader == "llama.cpp" else a_miss_fails(case, plan, squeezed)
    return {"ran": ran, "miss_failed": failed, "peaks": peaks}


def rivals_record(seed, case, plan):
    """Each is tried at our context, and then by halving the range, as a user would."""
    rivals = {}
    for name, split in ((OWN_CHOICE.get(case.loader), "auto"), ("The cards' sizes as the split", case.full_sizes)):
        if name:
            runs, fails, loads = 0, LONGEST // STEP + 1, 0
            while fails - runs > 1:
                middle, loads = (runs + fails) // 2, loads + 1
                runs, fails = (middle, fails) if case.runs_with(plan, split, middle * STEP) else (runs, middle)
            undecided = runs * STEP < plan.context < fails * STEP
            at_ours = case.runs_with(plan, split, plan.context) if undecided else runs * STEP >= plan.context
            rivals[name] = {"ran": at_ours, "context": runs * STEP, "loads": loads}
    return {"rivals": rivals}


def tightness_record(seed, case, plan):
    """Whether plain card sizes run so much more context that ours is under TIGHT_SHARE of it."""
    longer = (int(plan.context / TIGHT_SHARE) // PAGE_TOKENS + 1) * PAGE_TOKENS
    return {"is_tight": not case.runs_with(plan, case.full_sizes, longer)}


def record(measure, folder, seed):
    file = folder / f"{measure.__name__}-{seed}.json"
    if not file.exists():
        with tempfile.TemporaryDirectory() as scratch:
            case, plan = draw_case(seed, scratch)
            about = {"seed": seed, "model": case.title, **case.options, "cards": case.cards, "context": plan.context}
            about |= {"capabilities": case.capabilities, "used": case.used, "prompt": case.prompt}
            file.write_text(json.dumps(about | measure(seed, case, plan)))
        print(file.read_text(), file=sys.stderr, flush=True)
    return json.loads(file.read_text())


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_plans(records):
    row("Loader", "Plans", "Ran", "Misses tried", "Failed", "Predicted over measured: median", "Nine in ten")
    for name, title in [*((name, info.title) for name, info in LOADERS.items()), (None, "**All**")]:
        if own := [each for each in records if name in (None, each["loader"])]:
            misses = [each["miss_failed"] for each in own if each["miss_failed"] is not None]
            excess = sorted(ours / real - 1 for each in own if each["ran"] for ours, real in each["peaks"])
            spread = (f"{excess[int(part * len(excess))]:+.1%}" for part in (0.5, 0.9))
            row(title, len(own), sum(each["ran"] for each in own), len(misses), sum(misses), *spread)


def print_rivals(records):
    row("Method", "Cases", "Ran at our context", "Longest context against ours: median", "Range", "Loads to find it")
    for name in dict.fromkeys(name for each in records for name in each["rivals"]):
        own = [(each["rivals"][name], each["context"]) for each in records if name in each["rivals"]]
        shares = [rival["context"] / ours for rival, ours in own]
        spread = f"{statistics.median(shares):.0%}", f"{min(shares):.0%} to {max(shares):.0%}"
        loads = statistics.median(rival["loads"] for rival, _ in own)
        row(name, len(own), sum(rival["ran"] for rival, _ in own), *spread, f"{loads:g}")


def plot(records, file):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 6), layout="tight").add_subplot()
    axes.axline((0, 0), slope=1, color="gray", linewidth=0.7, zorder=0)
    for name in LOADERS:
        peaks = [pair for each in records if each["loader"] == name and each["ran"] for pair in each["peaks"]]
        axes.scatter([real / GIB for _, real in peaks], [ours / GIB for ours, _ in peaks], s=9, label=name)
    axes.set(xlabel="Measured on a virtual card (GiB)", ylabel="Predicted (GiB)", xlim=(0, 24), ylim=(0, 24))
    axes.set_title("Peak memory, one dot for each card")
    axes.legend()
    axes.figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--rivals", type=int, default=0, help="also try the other methods on the first N cases")
    parser.add_argument("--loader", help="only the seeds that draw this loader")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for each case's result, so that a run can be resumed")
    args = parser.parse_args()
    require_rig()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        seeds, folder = range(args.first, args.first + args.count), args.keep or Path(scratch)
        seeds = [seed for seed in seeds if args.loader in (None, loader_of(seed))]
        folder.mkdir(exist_ok=True)
        plans = list(pool.map(partial(record, plan_record, folder), seeds))
        print_plans(plans)
        of_v3 = [each["seed"] for each in plans if each["loader"] == "exllamav3"]
        tight = sum(each["is_tight"] for each in pool.map(partial(record, tightness_record, folder), of_v3))
        print(f"ExLlamaV3: {tight} of {len(of_v3)} reach {TIGHT_SHARE:.0%} of the context that plain card sizes run")
        if args.plot:
            plot(plans, args.plot)
        if args.rivals:
            print_rivals(list(pool.map(partial(record, rivals_record, folder), seeds[: args.rivals])))
    sys.exit(not all(each["ran"] for each in plans))
