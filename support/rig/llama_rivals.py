"""What llama.cpp reaches at a plan's settings with its own --fit, and with splits found by trial."""

from itertools import accumulate, pairwise, product

import autosplit
from autosplit.loaders.llama_cpp import CELL_STEP
from autosplit.loaders.llama_cpp.overrides import NO_PIPELINING
from support.rig.harness import commas

FIT = ["--fit", "on", "--fit-target", "128"]
PROMPT = 1100  # short, which favours them
_PLACING = ("-ngl", "-ts", "-c", "-ot", "-ncmoe")


def run_with_fit(case, plan, context, **more):
    """With no `context`, --fit chooses one."""
    flags = ["-c", str(context)] if context else []
    return case.serve([*_settings(plan), *flags, *FIT], lambda context: min(PROMPT, context - 8), **more)


def fit_reaches_further(case, plan):
    """Whether it runs a longer context than the plan's with all on the cards: the next one, or one of its choice."""
    if run_with_fit(case, plan, plan.context + CELL_STEP, only_on_cards=True).ok:
        return True
    chosen = run_with_fit(case, plan, None, only_on_cards=True)
    return chosen.ok and chosen.slot_context > plan.context


def longest_of_any(case, plan):
    """Among the splits whose cuts are within a layer of ours, without pipeline parallelism."""
    best = plan.context
    for split in _neighbours(plan.split):

        def runs(context, split=split):
            flags = ["-ngl", "999", "-ts", split, "-c", str(context), "-ot", NO_PIPELINING, "--fit", "off"]
            return _holds_weights_and_cache(case, split, context) and case.serve([*_settings(plan), *flags], PROMPT).ok

        best = _longest(runs, best)
    return best


def _settings(plan):
    pairs = zip(plan.flags[::2], plan.flags[1::2], strict=True)
    return [word for pair in pairs if pair[0] not in _PLACING for word in pair]


def _longest(runs, known):
    """Doubles the step until a context fails, and then halves it."""
    step = CELL_STEP
    while runs(known + step):
        known, step = known + step, 2 * step
    while (step := step // 2) >= CELL_STEP:
        if runs(known + step):
            known += step
    return known


def _neighbours(split):
    """The split itself comes first."""
    *cuts, blocks = accumulate(map(int, split.split(",")))
    for moves in product((0, -1, 1), repeat=len(cuts)):
        stops = [0, *(cut + move for cut, move in zip(cuts, moves, strict=True)), blocks]
        if stops == sorted(stops):
            yield commas(stop - start for start, stop in pairwise(stops))


def _holds_weights_and_cache(case, split, context):
    """Those two are exact, so this saves only loads that are bound to fail."""
    gpus = autosplit.check(case.model, split, **case.machine() | {"context": context}).gpus
    return all(gpu.headroom_bytes + gpu.working_bytes >= 0 for gpu in gpus)
