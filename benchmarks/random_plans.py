"""Seeded random cases, each planned at its longest context and run by the real loader on virtual cards.

    .venv/bin/python -m benchmarks.random_plans FIRST_SEED COUNT

Other programs take all of each card's headroom, so a plan that is 2 MiB too hopeful fails. Then
the fullest card loses a little more, which a tight plan must not survive.
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import autosplit
from tests.checkpoints import GUANACO, write_folder
from tests.rig.harness import MIB, layers_placed, machine_options, no_room, run_plan

SQUEEZE_MIB = 32
LLAMA_GPTQ = ["llama-7b gptq", "llama-13b gptq --group-size 32", "llama-33b gptq --legacy", GUANACO, "llama-2-70b gptq"]
DENSE = ["llama-13b", "llama-3.1-8b", "llama-3.3-70b", "mistral-7b", "yi-34b-200k", "qwen2.5-72b", "qwen3-32b"]
OTHERS = ["gemma-2-27b", "mistral-large-123b", "mixtral-8x7b", "mixtral-11bx2"]


def draw_model(draw):
    if draw.random() < 0.25:
        return draw.choice(LLAMA_GPTQ), {"loader": "exllama"}
    form = draw.choice([*[f"exl2 --bits {draw.uniform(2.5, 6.5):.2f} --seed {draw.randrange(99)}"] * 4, "gptq", "fp16"])
    options = {"loader": "exllamav2", "flash_attn": draw.random() < 0.5, "batch": draw.choice([1] * 5 + [2])}
    return f"{draw.choice(DENSE + OTHERS)} {form}", options | {"cache": draw.choice(["fp16", "fp8", "q8", "q6", "q4"])}


def draw_plan(draw, model, options):
    """On 1 to 4 unequal cards that leave a context which the rig can run in a minute."""
    size = sum(file.stat().st_size for file in model.glob("*.safetensors")) / MIB
    for _ in range(100):
        shares = [draw.uniform(1, 3) for _ in range(draw.randint(1, 4))]
        total = size * draw.uniform(0.95, 1.3) + draw.uniform(0, 3000)
        cards = [int(total * share / sum(shares)) + 1700 for share in shares]
        if max(cards) <= 24576:
            options |= machine_options(cards)
            longest = autosplit.check(model, [99] * len(cards), context=16, **options).memory_max_context
            if 1024 < longest < (65000 if options.get("flash_attn") else 14 * options["chunk"]):
                return autosplit.plan(model, context=longest, **options), cards
    return None


def run_case(seed):
    draw, drawn = random.Random(seed), None
    with tempfile.TemporaryDirectory() as scratch:
        while not drawn:
            recipe, options = draw_model(draw)
            options["chunk"] = draw.choice([2048, 2048, 2048, 1024, 512])
            model = write_folder(recipe, Path(tempfile.mkdtemp(dir=scratch)))
            drawn = draw_plan(draw, model, options)
        plan, cards = drawn
        flash, others = options.get("flash_attn"), no_room(plan)
        report = run_plan(plan, model, cards, flash_attn=flash, other_mib=others)
        fullest = min((gpu for gpu in plan.gpus if gpu.contents), key=lambda gpu: gpu.headroom_bytes)
        others[fullest.index] += SQUEEZE_MIB
        results = {
            "ran": report["status"] == "ok",
            "placed as planned": layers_placed(report, cards) == [gpu.layers for gpu in plan.gpus],
            f"failed with {SQUEEZE_MIB} MiB less": run_plan(plan, model, cards, flash_attn=flash, other_mib=others)[
                "status"
            ]
            != "ok",
        }
    settings = f"{plan.loader} {plan.cache} chunk {plan.chunk} batch {plan.batch}{' flash' * bool(flash)}"
    print(seed, recipe, settings, cards, plan.context, plan.split, list(results.values()), flush=True)
    return Counter(results)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with ProcessPoolExecutor() as pool:
        totals = sum(pool.map(run_case, range(first, first + count)), Counter())
    print(f"Of {count} plans:", ", ".join(f"{number} {name}" for name, number in totals.items()))
    sys.exit(totals["ran"] < count or totals["placed as planned"] < count)
