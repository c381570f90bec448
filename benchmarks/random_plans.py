"""Seeded random cases, each planned at its longest context and run by the real loader on virtual cards.

    .venv/bin/python -m benchmarks.random_plans FIRST_SEED COUNT [LOADER]

Other programs take all of each card's headroom, so a plan that is 2 MiB too hopeful fails. A second run asks whether
the plan is tight. In ExLlamaV3, the loader's own autosplit gets one more page of context; in the others, the fullest
card loses a little. Without LOADER the cases are ExLlama's and ExLlamaV2's.
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import autosplit
from autosplit.api.job import Job
from tests.checkpoints import GUANACO, add_tokenizer, write_folder
from tests.rig.harness import MIB, blocks_placed, machine_options, no_room, run_plan

SQUEEZE_MIB = 32
LLAMA_GPTQ = ["llama-7b gptq", "llama-13b gptq --group-size 32", "llama-33b gptq --legacy", GUANACO, "llama-2-70b gptq"]
DENSE = ["llama-13b", "llama-3.1-8b", "llama-3.3-70b", "mistral-7b", "yi-34b-200k", "qwen2.5-72b", "qwen3-32b"]
OTHERS = ["gemma-2-27b", "mistral-large-123b", "mixtral-8x7b", "mixtral-11bx2"]
UNUSUAL = ["many_experts", "ring", "latent", "recurrent", "recurrent_experts", "deci", "gemma3", "qwen3_draft"]
AUTOGPTQ = ["llama-7b", "llama-13b", "llama-33b", "llama-2-70b", "mistral-7b", "qwen2.5-72b", "mixtral-11bx2"]


def draw_exllama(draw):
    if draw.random() < 0.25:
        return draw.choice(LLAMA_GPTQ), {"loader": "exllama"}
    form = draw.choice([*[f"exl2 --bits {draw.uniform(2.5, 6.5):.2f} --seed {draw.randrange(99)}"] * 4, "gptq", "fp16"])
    options = {"loader": "exllamav2", "flash_attn": draw.random() < 0.5, "batch": draw.choice([1] * 5 + [2])}
    return f"{draw.choice(DENSE + OTHERS)} {form}", options | {"cache": draw.choice(["fp16", "fp8", "q8", "q6", "q4"])}


def draw_model(draw, loader):
    if loader in (None, "exllamav3"):
        form = f"exl3 --bits {draw.uniform(2, 6):.2f} --seed {draw.randrange(99)}" if loader else ""
        recipe, options = (
            draw_exllama(draw) if loader is None else (f"{draw.choice(DENSE + OTHERS + UNUSUAL)} {form}", {})
        )
        options["chunk"] = draw.choice([2048, 2048, 2048, 1024, 512])
        if loader:
            options |= {"loader": loader, "cache": draw.choice(["fp16", "fp16", "q8", "q4", "q6_q3"])}
        return recipe, options
    # Cut short, because these loaders take the rig half a second a layer.
    name = draw.choice(AUTOGPTQ if loader == "autogptq" else [*DENSE, *OTHERS, "qwen3-30b-a3b"])
    forms = ["gptq", "gptq --act-order", "gptq --group-size 32", "awq" if loader != "autogptq" else "gptq --zero-bias"]
    form = draw.choice(forms + ["fp16"] * 8 * (loader == "transformers"))
    return f"{name}@{draw.randint(6, 20)} {form}", {"loader": loader}


def draw_plan(draw, model, options):
    """On 1 to 4 unequal cards that leave a context which the rig can run in a minute."""
    size = sum(file.stat().st_size for file in model.glob("*.safetensors")) / MIB
    quick = options.get("flash_attn") or options["loader"] not in ("exllama", "exllamav2")
    for _ in range(100):
        shares = [draw.uniform(1, 3) for _ in range(draw.randint(1, 4))]
        total = size * draw.uniform(0.95, 1.3) + draw.uniform(0, 3000)
        cards = [int(total * share / sum(shares)) + (1700 if "chunk" in options else 3500) for share in shares]
        if max(cards) <= 24576:
            options |= machine_options(cards, loader=options["loader"])
            try:
                longest = Job.prepare(model, dict(options)).memory_limit
            except autosplit.AutosplitError:  # not a model for this loader
                return None
            if 2048 <= longest < (65000 if quick else 14 * options["chunk"]):
                return autosplit.plan(model, context=longest, **options), cards
    return None


def run_case(seed, loader):
    draw, drawn = random.Random(seed), None
    with tempfile.TemporaryDirectory() as scratch:
        while not drawn:
            recipe, options = draw_model(draw, loader)
            model = add_tokenizer(write_folder(recipe, Path(tempfile.mkdtemp(dir=scratch))))
            drawn = draw_plan(draw, model, options)
        plan, cards = drawn
        run, others = partial(run_plan, model=model, cards=cards, flash_attn=options.get("flash_attn")), no_room(plan)
        report = run(plan, other_mib=others)
        if loader == "exllamav3":
            rival = run(replace(plan, split="auto", context=plan.context + 256))
        else:
            fullest = min((gpu for gpu in plan.gpus if gpu.contents), key=lambda gpu: gpu.headroom_bytes)
            others[fullest.index] += SQUEEZE_MIB
            rival = run(plan, other_mib=others)
        results = {
            "ran": report["status"] == "ok",
            "placed as planned": blocks_placed(report) in plan._origin.recipe.placements or bool(plan.device_map),
            "tight": rival["status"] != "ok",
        }
    settings = f"{plan.loader} {plan.cache} chunk {plan.chunk} batch {plan.batch}"
    print(seed, recipe, settings, cards, plan.context, plan.split, list(results.values()), flush=True)
    return Counter(results)


if __name__ == "__main__":
    first, count, loader = int(sys.argv[1]), int(sys.argv[2]), (sys.argv[3:] or [None])[0]
    with ProcessPoolExecutor() as pool:
        totals = sum(pool.map(run_case, range(first, first + count), [loader] * count), Counter())
    print(f"Of {count} plans:", ", ".join(f"{number} {name}" for name, number in totals.items()))
    sys.exit(totals["ran"] < count or totals["placed as planned"] < count)
