"""Judging a plan for vLLM: run it, and look for a partition or an order that gets a larger cache."""

import random
import tempfile
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import autosplit
from support.checkpoints import add_tokenizer, description, write_folder
from support.rig import harness
from support.rig.vllm_harness import run_vllm

_GENERATIONS = {"7.5": "turing", "8.6": "ampere", "8.9": "ada", "9.0": "hopper", "12.0": "blackwell"}
_NEAR_ENOUGH = 0.9  # another order is run if its estimate reaches this share of the plan's


class Case(NamedTuple):
    recipe: str
    cards: tuple[int, ...]  # MiB
    options: dict = {}  # noqa: RUF012 - of `plan`
    capabilities: tuple[str, ...] = ()  # 8.6 by default
    real_weights: bool = (
        False  # read from the safetensors files, and not made up by vLLM, whose made-up cache scales can stop it
    )

    @property
    def name(self):
        options = (name if value is True else f"{name}={value}" for name, value in self.options.items())
        sizes = "+".join(f"{size / 1024:g}" for size in self.cards)
        return " ".join([self.recipe, sizes, *dict.fromkeys(self.capabilities), *options])

    def generation(self, card):
        return self.capabilities[card] if self.capabilities else "8.6"

    def write(self, folder):
        """Qwen3.5's published configs keep the recurrent state in FP32."""
        config = {}
        if self.recipe.startswith("qwen3.5"):
            whole, more = description(self.recipe.split()[0])["config"], {"mamba_ssm_dtype": "float32"}
            config = {"text_config": whole["text_config"] | more} if "text_config" in whole else more
        return add_tokenizer(write_folder(self.recipe, folder, **config))

    def plan(self, model, order=None, split=None):
        order = range(len(self.cards)) if order is None else order
        gpus = [f"{self.cards[card]}MiB {_GENERATIONS[self.generation(card)]}" for card in order]
        options = {"loader": "vllm", "gpus": gpus, "overhead": f"{harness.CONTEXT_MIB}MiB", **self.options}
        return autosplit.check(model, split, **options) if split else autosplit.plan(model, **options)

    def run(self, model, plan, order, partition, **options):
        """With the plan's settings. The cards go in the stages' order. With no `partition`, vLLM splits evenly."""
        keywords = plan.load_kwargs | options
        if self.real_weights:
            keywords["load_format"] = "auto"
        env = {name: value for name, value in plan.env.items() if name != "CUDA_VISIBLE_DEVICES"}
        env.pop("VLLM_PP_LAYER_PARTITION", None)
        if partition and not plan.tensor_parallel:
            env["VLLM_PP_LAYER_PARTITION"] = harness.commas(partition)
        env |= {"VGPU_CAPABILITY": harness.commas(map(self.generation, order))}
        return run_vllm(model, [self.cards[card] for card in order], keywords, env)


def stages_of(plan):
    """The cards in use and their layers, by the plan's variables."""
    partition = [int(word) for word in plan.env.get("VLLM_PP_LAYER_PARTITION", plan.split).split(",")]
    visible = plan.env.get("CUDA_VISIBLE_DEVICES")
    return [int(word) for word in visible.split(",")] if visible else list(range(len(partition))), partition


def best_rival(case, model, plan, report):
    """The largest cache that vLLM finds with another split, and that split.

    Only a layer less on the tightest stage can help, so those moves are run, for as long as one does help.
    """
    if plan.tensor_parallel:  # it has no other shares
        return 0, None
    (order, partition), results = stages_of(plan), {}

    def cache_of(order, partition):
        key = tuple(order), tuple(partition)
        if key not in results:
            results[key] = case.run(model, plan, order, partition, prompt=False)
        return results[key].get("cache_tokens", 0)

    results[tuple(order), tuple(partition)] = report
    while True:
        stages = results[tuple(order), tuple(partition)]["stages"]
        tightest = min(range(len(order)), key=lambda stage: stages[stage]["available"] / partition[stage])
        best = max(_moves(partition, tightest), key=lambda each: cache_of(order, each), default=partition)
        if cache_of(order, best) <= cache_of(order, partition):
            break
        partition = best
    if other := _best_in_another_order(case, model, plan, order):
        cache_of(*other)
    del results[tuple(order), tuple(stages_of(plan)[1])]
    return max(((each.get("cache_tokens", 0), split) for split, each in results.items()), default=(0, None))


def _moves(partition, giver):
    for taker in range(len(partition)):
        if taker != giver and partition[giver] > 1:
            moved = list(partition)
            moved[giver] -= 1
            moved[taker] += 1
            yield moved


def _best_in_another_order(case, model, plan, order):
    """By our estimates, over all partitions near the plan's."""
    layers, found = dict(zip(*stages_of(plan), strict=True)), []
    for other in permutations(order):
        if list(other) == order or [float(case.generation(card)) for card in other[:1]] > [
            float(case.generation(order[0]))
        ]:
            continue
        asked = case._replace(options=case.options | {"context": 2048})
        frontier, seen = [[layers[card] for card in other]], {}
        while frontier:
            partition = frontier.pop()
            if (
                tuple(partition) in seen
                or max(abs(n - layers[card]) for n, card in zip(partition, other, strict=True)) > 6
            ):
                continue
            try:
                checked = asked.plan(model, other, harness.commas(partition))
                seen[tuple(partition)] = checked.cache_tokens if checked.fits else 0
            except autosplit.AutosplitError:  # a stage without a recurrent layer, say
                seen[tuple(partition)] = 0
            frontier += [moved for giver in range(len(other)) for moved in _moves(partition, giver)]
        found += [(tokens, other, partition) for partition, tokens in seen.items()]
    own = case._replace(options=case.options | {"context": 2048}).plan(model, order, plan.split).cache_tokens
    tokens, *split = max(found, default=(0,))
    return split if tokens >= _NEAR_ENOUGH * own else None


def draw_case(seed, folder, *, tensor_parallel=False):
    """A shortened model on cards that hold it with a little to spare: the case, the model's folder, and the plan."""
    draw = random.Random(seed)
    for _ in range(_MOST_DRAWS):
        name, most_layers, forms = draw.choice(_DRAWN_MODELS)
        recipe = f"{name}@{draw.randint(most_layers // 2, most_layers)} {draw.choice(forms)}"
        count = 2 if tensor_parallel else draw.choice([2, 2, 3])
        capabilities = [draw.choice(_DRAWN_CAPABILITIES) for _ in range(count)]
        options = {"context": 1024 * draw.choice([4, 8, 16]), "cache": draw.choice(["fp16", "fp16", "fp8"])}
        options |= {"enforce_eager": draw.random() < 0.8, "tensor_parallel": tensor_parallel}
        case = Case(recipe, (), options, tuple(capabilities if draw.random() < 0.4 else capabilities[:1] * count))
        case = case._replace(real_weights=options["cache"] == "fp8")
        model = case.write(Path(tempfile.mkdtemp(dir=folder), "model"))
        size = sum(file.stat().st_size for file in model.iterdir()) // harness.MIB
        shares, spare = [draw.uniform(1, 1.3 if tensor_parallel else 3) for _ in range(count)], draw.uniform(2500, 5000)
        case = case._replace(cards=tuple(int(size * share / sum(shares) + spare) for share in shares))
        try:
            return case, model, case.plan(model)
        except autosplit.AutosplitError:  # too large, or a format or a cache that these cards do not run
            continue
    raise RuntimeError(f"Seed {seed} gave no case.")


_MOST_DRAWS = 40
_DRAWN_CAPABILITIES = ["7.5", "8.6", "8.6", "8.9", "12.0"]
_DRAWN_MODELS = [  # the most layers to draw, and the formats
    ("llama-3.1-8b", 24, ["gptq", "awq", "fp16", "ct-int8", "ct-fp8"]),
    ("mistral-7b", 24, ["gptq", "awq"]),
    ("qwen3-32b", 16, ["awq", "gptq", "fp8", "nvfp4", "ct-int"]),
    ("qwen2.5-72b", 10, ["gptq", "awq"]),
    ("qwen3-30b-a3b", 12, ["gptq", "ct-int", "ct-fp8"]),
    ("qwen3.5-27b", 24, ["ct-int", "awq", "fp8"]),
    ("gemma-4-31b", 18, ["awq", "ct-int"]),
]
EAGER = {"enforce_eager": True}
TENSOR = {"tensor_parallel": True}
_24_12, _24_16_12 = (24576, 12288), (24576, 16384, 12288)
CASES = [
    Case("qwen3-32b awq", _24_12),
    Case("qwen3-32b awq", _24_12, EAGER, real_weights=True),
    Case("qwen3-32b fp8", _24_16_12, {"cache": "fp8"} | EAGER, ("12.0", "8.9", "8.9"), real_weights=True),
    Case("qwen3-32b nvfp4", (16384, 12288), EAGER, ("12.0", "12.0")),
    Case("llama-3.1-8b fp16", (16384, 8192), EAGER),
    Case("llama-3.1-8b ct-int8", (12288, 8192)),
    Case("llama-3.3-70b gptq", (24576, 24576, 12288), EAGER),
    Case("mistral-7b gptq", (11264, 8192), EAGER, ("7.5", "8.6")),
    Case("qwen3-30b-a3b gptq", (16384, 8192)),
    Case("qwen3-30b-a3b ct-fp8", _24_16_12, EAGER, ("8.9", "8.9", "8.9")),
    Case("qwen3.5-27b ct-int --asymmetric", _24_12),
    Case("qwen3.5-27b+mtp fp8", (32768, 16384), {"mtp": True} | EAGER, ("12.0", "12.0")),
    Case("qwen3.5-27b awq", _24_16_12, {"vision": True} | EAGER),
    Case("qwen3.5-35b-a3b+apart ct-nvfp4", (16384, 12288, 8192), EAGER),
    Case("gemma-4-31b awq", (32768, 16384)),
    Case("gemma-4-26b-a4b+apart ct-int --group-size 32", _24_12, {"vision": True} | EAGER),
    Case("gemma-4-12b ct-fp8", (16384, 12288, 8192), {"cache": "fp8", "vision": True} | EAGER, ("8.9", "8.9", "8.9")),
    Case("qwen3-32b awq", (16384, 16384), TENSOR),
    Case("llama-3.1-8b gptq", (12288, 8192), TENSOR | EAGER, real_weights=True),
    Case("qwen3-30b-a3b gptq", (16384, 12288), TENSOR | EAGER),
    Case("qwen3.5-27b+mtp ct-int", (24576, 16384), TENSOR | EAGER | {"mtp": True}),
    Case("gemma-4-26b-a4b+apart ct-int --group-size 32", (16384, 16384), TENSOR | EAGER),
]
