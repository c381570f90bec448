"""Random plans for every architecture that is calculated, in the real llama-server on virtual cards.

    .venv/bin/python -m benchmarks.llama_cpp FIRST_SEED COUNT             with no headroom
    .venv/bin/python -m benchmarks.llama_cpp FIRST_SEED COUNT --rivals    the longest context, beside others' longest
    .venv/bin/python -m benchmarks.llama_cpp FIRST_SEED COUNT --experts   the weights left in system RAM, beside --fit's
    .venv/bin/python -m benchmarks.llama_cpp 0 10 --published           as --rivals, for real models and cards

The seeds go through the architectures in turn. docs/accuracy.md has the figures.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import autosplit
from support.checkpoints.gguf_files import model_named, write_gguf
from support.rig import llama_rivals
from support.rig.harness import MIB, require_rig
from support.rig.llama_cases import WITH_EXPERTS, Case, differences, draw_case

SHORT_CONTEXT, LONGEST_PROMPT = 2048, 32768  # the rig's time grows with the square of a prompt
PUBLISHED = [  # the model, the cards in GiB, and the cache
    ("llama-3-70b", [24, 24], "fp16"),
    ("llama-3-70b", [24, 24], "q8_0"),
    ("qwen3-32b", [24, 12], "fp16"),
    ("qwen3-32b", [24, 12], "q8_0"),
    ("qwen3-30b-a3b", [24, 12], "fp16"),
    ("qwen3.5-27b", [12, 12], "fp16"),
    ("qwen3.5-35b-a3b", [16, 8], "fp16"),
    ("gemma-4-31b", [16, 12], "fp16"),
    ("gemma-4-26b-a4b", [12, 8], "fp16"),
    ("glm-4.7-flash", [12, 12], "fp16"),
]


def tight_runs(seed):
    """For each plan: its kind, whether it ran as planned, and by how much each card's peak was below ours."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        case, longest = draw_case(seed, first)
        short = autosplit.plan(case.model, context=SHORT_CONTEXT, **case.machine())
        plans = {"The longest context": (case, longest), f"{SHORT_CONTEXT:,} tokens": (case, short)}
        plans["A part in system RAM"] = draw_case(seed, second, offload=True)
        rows = []
        for kind, (case, plan) in plans.items():
            report = case.run_tightly(plan, longest_prompt=LONGEST_PROMPT)
            found = differences(plan, report, case.options.get("mmproj"))
            print(seed, case.title, *plan.flags, found or "ran", file=sys.stderr, flush=True)
            peaks = [] if found else zip(plan.gpus, report.peaks, strict=True)
            rows.append((kind, not found, [(gpu.peak_bytes - peak) / MIB for gpu, peak in peaks if gpu.contents]))
        return rows


def report_tight_runs(results):
    rows = [row for each in results for row in each]
    for kind in dict.fromkeys(row[0] for row in rows):
        ran = [row[1] for row in rows if row[0] == kind]
        excess = [size for row in rows if row[0] == kind for size in row[2]]
        spread = statistics.median(excess), statistics.quantiles(excess, n=10)[-1]
        print("|", kind, "|", len(ran), "|", sum(ran), "|", " | ".join(f"{size:.0f} MiB" for size in spread), "|")
    return all(row[1] for row in rows)


def longest_contexts(seed):
    with tempfile.TemporaryDirectory() as folder:
        return _beside_rivals(seed, *draw_case(seed, folder, plain=True))


def longest_contexts_of_published(position):
    name, sizes, cache = PUBLISHED[position]
    with tempfile.TemporaryDirectory() as folder:
        file = write_gguf(model_named(name, context=2**20), Path(folder, "m.gguf"), words=True)
        case = Case(name, file, {"cache": cache}, [1024 * size for size in sizes], ["8.6"] * len(sizes))
        return _beside_rivals(position, case, autosplit.plan(file, **case.machine()))


def _beside_rivals(number, case, plan):
    contexts = plan.context, llama_rivals.fit_reaches_further(case, plan), llama_rivals.longest_of_any(case, plan)
    print(number, case.title, case.cards, *plan.flags, contexts, file=sys.stderr, flush=True)
    return contexts


def report_longest_contexts(results):
    beaten = sum(1 for _, is_beaten, _ in results if is_beaten)
    ratios = sorted(ours / best for ours, _, best in results)
    print(f"--fit reached further in {beaten} of {len(results)}.")
    spread = statistics.median(ratios), statistics.quantiles(ratios, n=10)[0], ratios[0]
    print("Ours against the best split's: median {:.1%}, nine in ten {:.1%}, least {:.1%}".format(*spread))
    return not beaten


def weights_kept(seed):
    """Whether our plan ran, and the MiB that we keep on the cards beyond what --fit does, or None if its load fails."""
    with tempfile.TemporaryDirectory() as folder:
        architecture = WITH_EXPERTS[seed % len(WITH_EXPERTS)]
        case, plan = draw_case(seed, folder, architecture, offload=True, plain=True, with_experts=True)
        ours, theirs = case.run_tightly(plan, longest_prompt=4096), llama_rivals.run_with_fit(case, plan, plan.context)
        more = sum(ours.mib("model")) - sum(theirs.mib("model")) if theirs.ok else None
        print(seed, case.title, case.cards, *plan.flags, ours.ok, more, file=sys.stderr, flush=True)
        return ours.ok, more


def report_weights_kept(results):
    ran, more = sum(1 for ok, _ in results if ok), sorted(each for _, each in results if each is not None)
    print(f"Ours ran {ran} of {len(results)}.")
    print(f"--fit ran {len(more)} of {len(results)}. We left more in system RAM in {sum(each < -1 for each in more)}.")
    print(
        f"On the cards we kept {more[0]:+.0f} to {more[-1]:+.0f} MiB, and {statistics.median(more):+.0f} in the median."
    )
    return ran == len(results) and more[0] >= -1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--rivals", action="store_true")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--published", action="store_true")
    args = parser.parse_args()
    require_rig()
    run, report = tight_runs, report_tight_runs
    if args.rivals:
        run, report = longest_contexts, report_longest_contexts
    elif args.published:
        run, report = longest_contexts_of_published, report_longest_contexts
    elif args.experts:
        run, report = weights_kept, report_weights_kept
    with ProcessPoolExecutor() as pool:
        sys.exit(not report(list(pool.map(run, range(args.first, args.first + args.count)))))
