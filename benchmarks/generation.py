"""Fit the speed estimate to published runs, and score it on contributors that the fit has not seen.

    .venv/bin/python -m benchmarks.generation

It prints the constants of each loader's `INFO.speed`, and the tables of docs/choosing.md, which describes the data.
"""

import csv
import statistics
from collections import Counter
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autosplit.cli.speed_words import bounds_of
from autosplit.loaders.contract.speed import BYTES_PER_GB, DeviceSpeed, Reads, SpeedModel
from autosplit.solver.speed import USUAL_RAM_BANDWIDTH, seconds_per_token

DATA = Path(__file__).parent / "data" / "generation.csv"
USUAL_ERROR = 0.1  # in log time. Runs that are further off count for less
APART = 1.1  # two runs that are closer than this have no order to get right
DEEP = 16_000  # tokens
_ROUNDS = 40
_LAYER_UNIT = 1e-4  # seconds, so that all four unknowns are near 1


class Run(NamedTuple):
    loader: str
    contributor: str
    model: str
    quant: str
    card: str
    cards: int
    card_gb_s: float
    ram_gb_s: float  # 0 with all weights on the cards
    depth: int
    cache: str
    layers: int
    ram_layers: int
    card_bytes: int
    ram_bytes: int
    fp16_cache_bytes: int
    tokens_per_second: float
    source: str


def runs_of(loader):
    with DATA.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["loader"] == loader]
    return [Run(**{name: kind(row[name] or 0) for name, kind in Run.__annotations__.items()}) for row in rows]


def fit(runs):
    """Robust least squares on log time. A contributor's total weight is the square root of their number of runs."""
    terms = np.array([_terms(run) for run in runs])
    terms = terms[:, terms.any(axis=0)]
    seconds, counts = np.array([1 / run.tokens_per_second for run in runs]), Counter(run.contributor for run in runs)
    votes, factors = np.array([counts[run.contributor] ** -0.5 for run in runs]), np.ones(terms.shape[1])
    for _ in range(_ROUNDS):  # Gauss-Newton, with the weights of a soft L1 loss
        estimates = terms @ factors
        errors = np.log(seconds / estimates)
        weights = np.sqrt(votes / np.hypot(1, errors / USUAL_ERROR))
        factors += np.linalg.lstsq(terms * (weights / estimates)[:, None], errors * weights, rcond=None)[0]
    devices = factors.reshape(-1, 2).tolist()
    return SpeedModel(*(DeviceSpeed(1 / slowness, per_layer * _LAYER_UNIT) for slowness, per_layer in devices))


def _terms(run):
    on_cards = (run.card_bytes + run.fp16_cache_bytes) / (run.card_gb_s * BYTES_PER_GB)
    in_ram = run.ram_bytes / (run.ram_gb_s * BYTES_PER_GB) if run.ram_bytes else 0
    return on_cards, run.layers * _LAYER_UNIT, in_ram, run.ram_layers * _LAYER_UNIT


def estimate(model, run, *, knows_ram=False):
    on_cards = [(run.card_bytes + run.fp16_cache_bytes, run.card_gb_s)]
    ram_bandwidth = run.ram_gb_s if knows_ram and run.ram_bytes else USUAL_RAM_BANDWIDTH
    return 1 / seconds_per_token(model, on_cards, run.layers, Reads(run.ram_bytes, run.ram_layers), ram_bandwidth)


def held_out(runs, group="contributor", **options):
    """Each run with its estimate, from a fit to the runs of all the other groups."""
    names = {getattr(run, group) for run in runs}
    models = {name: fit([run for run in runs if getattr(run, group) != name]) for name in names}
    return [(run, estimate(models[getattr(run, group)], run, **options)) for run in runs]


def errors(scored):
    return [abs(ours / run.tokens_per_second - 1) for run, ours in scored]


def ordered_pairs(scored, same):
    """For each pair of clearly unequal runs that agree in the fields `same`: whether the estimates order them so."""
    return [
        (ours - theirs) * (one.tokens_per_second - other.tokens_per_second) > 0
        for (one, ours), (other, theirs) in combinations(scored, 2)
        if all(getattr(one, field) == getattr(other, field) for field in same)
        and not 1 / APART <= one.tokens_per_second / other.tokens_per_second <= APART
    ]


def print_row(title, scored):
    within = 0
    for run, ours in scored:
        low, high = bounds_of(ours, uses_ram=bool(run.ram_bytes))
        if low <= run.tokens_per_second <= high:
            within += 1
    found, contributors = errors(scored), len({run.contributor for run, _ in scored})
    spread = f"{statistics.median(found):.0%} | {np.percentile(found, 90):.0%}"
    print(f"| {title} | {len(scored)} | {contributors} | {spread} | {within / len(scored):.0%} |")


def main():
    llama, exllama = runs_of("llama.cpp"), runs_of("exllamav2")
    print(f"llama.cpp: {fit(llama)}\nExLlamaV2: {fit(exllama)}\n")
    print("| Runs | Number | Contributors | Median error | Nine in ten | Within the range shown |")
    scored = held_out(llama)
    print_row("llama.cpp, all", scored)
    print_row("All on the cards", [each for each in scored if not each[0].ram_bytes])
    print_row("On two to four cards", [each for each in scored if each[0].cards > 1])
    print_row(f"{DEEP:,} tokens deep or more", [each for each in scored if each[0].depth >= DEEP])
    print_row("A part in system RAM", [each for each in scored if each[0].ram_bytes])
    with_ram = held_out(llama, knows_ram=True)
    print_row("The same, with `--ram-bandwidth`", [each for each in with_ram if each[0].ram_bytes])
    print_row("ExLlamaV2, fitted on the other card", held_out(exllama, "card"))
    machine = ("contributor", "card", "cards")
    for title, same in (("one model", (*machine, "model")), ("any models", machine)):
        pairs = ordered_pairs(scored, same)
        print(f"Pairs on one machine, of {title}: {sum(pairs)} of {len(pairs)} in the right order.")


if __name__ == "__main__":
    main()
