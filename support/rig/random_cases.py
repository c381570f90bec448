"""Seeded random cases for PyTorch's loaders: a model, settings, and 1 to 8 unequal cards that are partly in use.

The cards are of one generation or of several, and each case has a shorter prompt beside the one that fills the context.
"""

import json
import random
import sys
import tempfile
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import autosplit
from autosplit.api.request import read_request
from autosplit.common.units import PAGE_TOKENS, round_up
from support.checkpoints import GUANACO, add_tokenizer, description, multimodal, write_folder
from support.costs import longest_context_of
from support.rig import llama_cpp
from support.rig.harness import CONTEXT_MIB, MIB, blocks_placed, commas, machine_options, no_room, run_loader, run_plan

MISS_MIB, LONGEST = 256, 65024  # the rig keeps the values of no more tokens
MOST_REFUSALS = 30  # so many mean that the fault is not in the models
LLAMA_GPTQ = ["llama-7b gptq", "llama-13b gptq --group-size 32", "llama-33b gptq --legacy", GUANACO, "llama-2-70b gptq"]
DENSE = ["llama-13b", "llama-3.1-8b", "llama-3.3-70b", "mistral-7b", "yi-34b-200k", "qwen2.5-72b", "qwen3-32b"]
OTHERS = ["gemma-2-27b", "mistral-large-123b", "mixtral-8x7b", "mixtral-11bx2"]
UNUSUAL = ["many_experts", "ring", "latent", "recurrent", "recurrent_experts", "deci", "gemma3", "qwen3_draft"]
# With the forms that transformers reads, and those that GPTQModel does. It takes a minute to load Qwen3.5's experts.
MULTIMODAL = {
    "transformers": [
        *(f"{name} fp16" for name in multimodal.MODELS),
        *("qwen3.5-27b+listed gptq", "qwen3.5-27b awq", "gemma-4-31b gptq", "gemma-4-31b awq"),
    ],
    "gptqmodel": ["qwen3.5-27b gptq", "qwen3.5-27b+mlp gptq", "qwen3.5-4b awq", "gemma-4-31b gptq --act-order"],
}
# For ExLlamaV3, with the most layers to draw and whether the model has a prediction head.
RECENT = [("qwen35", 32, True), ("qwen35_experts", 12, True), ("gemma4_experts", 12, False), ("laguna", 12, False)]
RECENT += [("gemma4_unified", 48, False), ("muse_glimmer", 32, False), ("nemotron_nano", 21, True), ("qwen4", 8, True)]
WITH_EXPERTS = ["qwen35_experts", "gemma4_experts", "laguna", "nemotron_nano", "qwen4"]
MULTIMODAL_SHARE = 0.3  # of those loaders' cases
AUTOGPTQ = ["llama-7b", "llama-13b", "llama-33b", "llama-2-70b", "mistral-7b", "qwen2.5-72b", "mixtral-11bx2"]
USUAL_CAPABILITY = "8.6"
BEFORE_AMPERE, FROM_AMPERE = ["6.1", "7.5"], ["8.6", "8.9", "12.0"]
CAPABILITIES = BEFORE_AMPERE + FROM_AMPERE
MIXED_SHARE = 0.4  # of the machines, whose cards each have a generation of their own


@dataclass(frozen=True)
class Case:
    title: str
    model: Path
    options: dict
    cards: list  # MiB
    used: list  # by other programs
    capabilities: list | None = None  # of each card, such as "7.5". None for the usual one
    prompt: int | None = None  # tokens of the shorter prompt
    slow_card: int = 0  # before which chunks pile up in ExLlamaV3's generator

    @property
    def loader(self):
        return self.options["loader"]

    @property
    def capability(self):
        """The rig's option."""
        return self.capabilities or [USUAL_CAPABILITY] * len(self.cards)

    def machine(self):
        """The options for these cards, with the rig's own overhead."""
        options = machine_options(self.cards, loader=self.loader)
        gpus = [
            {"name": "Virtual GPU", "total_bytes": size * MIB, "free_bytes": (size - 317 - used) * MIB}
            | {"compute_capability": [int(part) for part in capability.split(".")]}
            for size, used, capability in zip(self.cards, self.used, self.capability, strict=True)
        ]
        return self.options | options | {"gpus": llama_cpp.machine_file(self.model.parent, gpus)}

    def with_more_used(self, more):
        return replace(self, used=[used + each for used, each in zip(self.used, more, strict=True)])

    def run(self, plan, **rig):
        """Whether the real loader ran both prompts as planned, and the most that the full one used on each card."""
        machine = {"other_mib": self.used, "capability": self.capability}
        rig |= machine | {"flash_attn": self.options.get("flash_attn")}
        # A device map has to hold for a full prompt without the plan's variables, and for any other only with them.
        rig.setdefault("env", {} if plan.device_map else plan.env)
        if self.loader == "exllamav3":  # one load serves both prompts
            slow_card = {"VGPU_SLOW_CARD": str(self.slow_card)}
            rig |= {"generator": True, "prompt": self.prompt, "env": rig["env"] | slow_card}
        report = run_plan(plan, self.model, self.cards, **rig)
        ran = report["status"] == "ok"
        if ran and self.prompt and self.loader != "exllamav3":
            rig |= {"prompt": self.prompt, "env": plan.env}
            ran = run_plan(plan, self.model, self.cards, **rig)["status"] == "ok"
        if self.loader == "exllamav3":  # where its trial may stop depends on the memory that is free now
            plan = autosplit.check(self.model, plan.split, context=plan.context, **self.machine())
        placed = plan.device_map or plan._origin.recipe.foresees(blocks_placed(report))
        peaks = [
            max(each["peak_allocated"] + each["process"] - each["reserved"] for each in phases)
            for phases in zip(*report["phases"].values(), strict=True)
        ]
        return ran and bool(placed), peaks

    def runs_with(self, plan, split, context):
        """With the plan's settings, but another split or "auto", and all of the model on the cards."""
        machine = {"other_mib": self.used, "capability": self.capability}
        settings = {name: getattr(plan, name) for name in ("loader", "cache", "chunk", "batch")}
        if self.loader == "exllamav3":  # it refuses a chunk that is longer than the cache
            settings["chunk"] = min(plan.chunk, round_up(context, PAGE_TOKENS))
            settings["option"] = ("generator=true", f"mtp={json.dumps(plan.mtp)}")
            settings["env"] = {"VGPU_SLOW_CARD": str(self.slow_card)}
        settings |= {"slots": plan.batch} if "slots" in plan._origin.recipe.options else {}
        settings |= {"option": "device_map=auto"} if plan.device_map else {}  # beside a max_memory, as hosts pass it
        settings |= machine | {"flash_attn": self.options.get("flash_attn")}
        settings |= {} if plan.device_map else {"env": plan.env}
        try:
            report = run_loader(self.model, self.cards, split=split, context=context, **settings)
        except RuntimeError as error:
            if not plan.device_map:
                raise
            print(f"{self.title} with {split}: {str(error).splitlines()[-1]}", file=sys.stderr)  # a spill, mostly
            return False
        spilled = plan.device_map and not all(str(each).startswith("cuda") for each in report["placement"].values())
        return report["status"] == "ok" and not spilled

    @property
    def full_sizes(self):
        return commas(f"{size / 1024:.1f}" for size in self.cards)


def _draw_model(draw, loader, folder):
    """Its title, its path and its settings. Most are cut short, because the rig's time goes by the layer."""
    options = {"loader": loader}
    if loader.startswith("exllama"):
        options["chunk"], layers = draw.choice([2048, 2048, 2048, 1024, 512]), draw.randint(16, 48)
        unusual = UNUSUAL if loader == "exllamav3" else []
        name, seed = draw.choice(DENSE + OTHERS + unusual), draw.randrange(99)
        if loader == "exllama":
            name, form = draw.choice(LLAMA_GPTQ).split(" ", 1)
        elif loader == "exllamav2":
            form = draw.choice([*[f"exl2 --bits {draw.uniform(2.5, 6.5):.2f} --seed {seed}"] * 4, "gptq", "fp16"])
            options |= {"flash_attn": draw.random() < 0.5, "batch": draw.choice([1] * 5 + [2])}
            options["cache"] = draw.choice(["fp16", "fp8", "q8", "q6", "q4"])
        else:
            form = f"exl3 --bits {draw.uniform(2, 6):.2f} --seed {seed}"
            options["cache"] = draw.choice(["fp16", "fp16", "q8", "q4", "q6_q3"])
    else:
        name = draw.choice(AUTOGPTQ if loader == "autogptq" else [*DENSE, *OTHERS, "qwen3-30b-a3b"])
        forms = ["gptq", "gptq --act-order", "gptq --group-size 32"]
        forms += ["gptq --zero-bias" if loader == "autogptq" else "awq"]
        unquantized = ["fp16"] * 8 if loader == "transformers" else []
        form, layers = draw.choice(forms + unquantized), draw.randint(6, 16)
    cut = name not in UNUSUAL and layers < description(name)["config"]["num_hidden_layers"]
    recipe = f"{name}{f'@{layers}' * cut} {form}"
    return recipe, add_tokenizer(write_folder(recipe, folder / "model")), options


def _draw_multimodal(draw, loader, folder):
    name, form = draw.choice(MULTIMODAL[loader]).split(" ", 1)
    recipe = f"{name}@{draw.randint(6, 16)} {form}"
    return recipe, add_tokenizer(write_folder(recipe, folder / "model")), {"loader": loader}


def _draw_recent(draw, loader, folder):
    name, most_layers, has_head = draw.choice(RECENT)
    recipe = f"{name}@{draw.randint(6, most_layers)} exl3 --bits {draw.uniform(2, 6):.2f} --seed {draw.randrange(99)}"
    options = {"loader": loader, "chunk": draw.choice([2048, 2048, 1024]), "cache": draw.choice(["fp16", "fp16", "q8"])}
    options |= {"mtp": True} if has_head and draw.random() < 0.5 else {}
    return recipe, add_tokenizer(write_folder(recipe, folder / "model")), options


def _draw_with_experts_in_ram(draw, loader, folder):
    layers = draw.randint(6, 10)
    recipe = f"{draw.choice(WITH_EXPERTS)}@{layers} exl3 --bits {draw.uniform(2, 6):.2f} --seed {draw.randrange(99)}"
    options = {"loader": loader, "chunk": draw.choice([2048, 1024]), "cache": draw.choice(["fp16", "q8"])}
    options |= {"cpu_moe": draw.randint(1, layers // 2), "ram": "200GB"}
    return recipe, add_tokenizer(write_folder(recipe, folder / "model")), options


def _draw_capabilities(draw, loader, count):
    """Only mixes in which the loader can use every card, since the cards are sized for that."""
    choices = ["7.5", *FROM_AMPERE] if loader == "exllamav3" else CAPABILITIES
    if draw.random() >= MIXED_SHARE:
        return [draw.choice(choices)] * count
    capabilities = [draw.choice(choices) for _ in range(count)]
    older = [each for each in capabilities if each in BEFORE_AMPERE]
    if older and loader != "exllamav2":  # PyTorch picks its attention kernel for the first card
        capabilities.remove(older[0])
        capabilities.insert(0, older[0])
    return capabilities


def _draw_prompt(draw, context):
    """Half are nearly full, since those are the likeliest to need more than a full one."""
    shortest = draw.choice([1, context * 9 // 10])
    return draw.randint(shortest, context - 8)


def draw_case(seed, scratch, loader, *, experts_in_ram=False):
    """A case and its plan, at the longest context that the memory allows."""
    draw = random.Random(seed)
    count = draw.choice([1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8])
    # What is drawn from a second generator does not shift the draws of models and sizes.
    extra = random.Random(f"generations and prompt {seed}")
    capabilities = _draw_capabilities(extra, loader, count)
    is_multimodal = loader in MULTIMODAL and extra.random() < MULTIMODAL_SHARE
    draw_model = _draw_multimodal if is_multimodal else _draw_model
    if loader == "exllamav3" and extra.random() < MULTIMODAL_SHARE:
        draw_model = _draw_recent
    if experts_in_ram:
        draw_model = _draw_with_experts_in_ram
    refusals = 0
    while True:
        title, model, options = draw_model(draw, loader, Path(tempfile.mkdtemp(dir=scratch)))
        size = sum(file.stat().st_size for file in model.parent.rglob("*") if file.is_file()) / MIB
        unfused = options.get("flash_attn", loader not in ("exllama", "exllamav2")) is False
        if loader == "exllamav2" and set(capabilities) & set(BEFORE_AMPERE):  # flash-attn does not run there
            options["flash_attn"], unfused = False, True
        most = min(LONGEST, 14 * options["chunk"]) if unfused else LONGEST
        for _ in range(12):
            shares = [draw.uniform(1, 3) for _ in range(count)]
            total = size * draw.uniform(*(0.5, 1.1) if experts_in_ram else (0.95, 1.3)) + draw.uniform(0, 2500)
            used = [draw.choice([0, 0, draw.randint(100, 1500)]) for _ in shares]
            fixed = 317 + CONTEXT_MIB + draw.uniform(300, 1200 if "chunk" in options else 3000)
            cards = [int(total * share / sum(shares) + fixed) + more for share, more in zip(shares, used, strict=True)]
            if max(cards) > 24576:
                continue
            case = Case(title, model, options, cards, used, capabilities)
            try:
                longest = longest_context_of(read_request(model, case.machine()))
            except autosplit.AutosplitError:  # not a model for this loader
                refusals += 1
                if refusals == MOST_REFUSALS:
                    raise
                break
            if 2048 <= longest <= most:
                case = replace(case, prompt=_draw_prompt(extra, longest), slow_card=extra.randrange(count))
                return case, autosplit.plan(model, context=longest, **case.machine())


def run_tightly(case, plan):
    """Other programs take all the headroom, so a plan that is 2 MiB too hopeful fails."""
    return case.with_more_used(no_room(plan)).run(plan)


def fullest_that_fits(case, plan):
    """The case with each card in turn as full as `check` still accepts for the plan's split.

    A plan's headroom is that of the likeliest placement. ExLlamaV3's trial may end in another, which needs some of it.
    """

    def fuller(start, card, mib):
        return start.with_more_used([mib if index == card else 0 for index in range(len(start.cards))])

    def is_too_full(start, card, mib):
        machine = fuller(start, card, mib).machine()
        return not autosplit.check(start.model, plan.split, context=plan.context, **machine).fits

    for card, headroom in enumerate(no_room(plan)):
        most = bisect_left(range(1, headroom + 1), True, key=partial(is_too_full, case, card))
        case = fuller(case, card, most)
    return case


def a_miss_fails(case, plan, card):
    """Whether the plan's split fails once `card` is so much fuller that `check` has it miss by just over MISS_MIB."""
    while True:
        verdict = autosplit.check(case.model, plan.split, context=plan.context, **case.machine())
        short = -min(gpu.headroom_bytes for gpu in verdict.gpus) // MIB
        if not verdict.fits and short > MISS_MIB:
            return not case.runs_with(plan, plan.split, plan.context)
        if not verdict.gpus[card].contents:  # a max_memory that is dealt out differently
            card = next(gpu.index for gpu in verdict.gpus if gpu.contents)
        more = max(32, verdict.gpus[card].headroom_bytes // MIB + MISS_MIB + 2)
        case = case.with_more_used([more if index == card else 0 for index in range(len(case.cards))])
