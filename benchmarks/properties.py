"""The promises about the longest context, on more random cases than the quick tests have time for.

.venv/bin/python -m benchmarks.properties FIRST_SEED CASES_PER_LOADER [LOADER ...]
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from autosplit.loaders import LOADERS
from support.properties import PROPERTIES, draw_case

SAMPLES = 8


def broken(loader, seed):
    """For each property, whether this case breaks it."""
    with tempfile.TemporaryDirectory() as scratch:
        case = draw_case(loader, seed, scratch)
        faults = [check(case, SAMPLES) for check in PROPERTIES]
    for fault in (fault for each in faults for fault in each):
        print(f"{loader} {seed} ({case.title}, {case.options}): {fault}", file=sys.stderr, flush=True)
    return [bool(each) for each in faults]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("loaders", nargs="*", default=list(LOADERS))
    args = parser.parse_args()
    print("| Loader | Cases |", " | ".join(check.__name__ for check in PROPERTIES), "|")
    total = 0
    with ProcessPoolExecutor() as pool:
        for loader in args.loaders:
            cases = list(pool.map(broken, [loader] * args.count, range(args.first, args.first + args.count)))
            counts = [sum(column) for column in zip(*cases, strict=True)]
            print("|", " | ".join(map(str, [loader, len(cases), *counts])), "|", flush=True)
            total += sum(counts)
    sys.exit(total > 0)
