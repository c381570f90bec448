"""Random cases for today's llama.cpp: every architecture that is calculated, with companions and offloading."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import autosplit
from autosplit.common.errors import OptionError
from autosplit.hardware.generations import USUAL_CAPABILITY
from autosplit.loaders.llama_cpp.families import ARCHITECTURES
from autosplit.loaders.llama_cpp.projector.cost import projector_cost
from autosplit.profiler.model.projector import describe_projector
from autosplit.profiler.sources import read_headers
from support.checkpoints import gguf_draws
from support.checkpoints.gguf_files import model_named, tensors_of, write_gguf
from support.checkpoints.gguf_projectors import png, write_projector
from support.rig import llama_cpp
from support.rig.harness import CONTEXT_MIB, MIB, no_room
from support.rig.llama_images import prompt_with

DRIVER_MIB, MOST_DRAWS = 317, 100
CACHES = ["fp16"] * 5 + ["q8_0"] * 3 + ["q4_0", "q8_0/q4_0", "q5_1", "bf16", "fp16/q8_0", "f8_e4m3", "q4_1/q5_0"]
CAPABILITIES = ["8.6"] * 4 + ["6.1", "7.0", "7.5", "8.9", "12.0"]
WITH_EXPERTS = [
    "llama",
    "qwen3moe",
    "gpt-oss",
    "glm4moe",
    "qwen3vlmoe",
    "minimax-m2",
    "qwen35moe",
    "qwen3next",
    "gemma4",
]
WITH_EXPERTS += ["laguna", "step35", "llama4", "nemotron_h_moe", "lfm2moe", "deepseek2", "mistral4", "kimi-linear"]
OVERRIDES = [
    "exps=CPU",
    r"\.ffn_(up|down)_exps\.=CPU",
    r"blk\.[0-9]*[02468]\.ffn_.*=CPU",
    r"blk\.[3-5]\.ffn_.*=CUDA0,blk\.1[0-9]\.ffn_up=CPU",
    "exps=CPU,.*=CUDA0",
    "token_embd=CUDA0",
    r"^output\.weight=CPU",
    "token_embd=CPU",
]
# With these, llama.cpp sorts tokens by expert on the CPU, from values that virtual cards do not compute.
_UNROUTABLE = ("IQ1_M", "F16", "BF16")
_PROJECTORS = {"qwen35": "qwen3.5", "qwen35moe": "qwen3.5", "qwen3vl": "qwen3-vl", "qwen3vlmoe": "qwen3-vl"}
_PROJECTORS |= {"gemma3": "gemma-3", "gemma4": "gemma-4", "llama4": "llama-4", "mistral3": "mistral-small"}


@dataclass(frozen=True)
class Case:
    title: str
    model: Path
    options: dict
    cards: list  # MiB
    capabilities: list

    def machine(self):
        """The options for these cards, with the rig's own overhead."""
        gpus = [
            {"name": "Virtual GPU", "total_bytes": size * MIB, "free_bytes": (size - DRIVER_MIB) * MIB}
            | {"compute_capability": [int(part) for part in capability.split(".")]}
            for size, capability in zip(self.cards, self.capabilities, strict=True)
        ]
        file = llama_cpp.machine_file(self.model.parent, gpus)
        return self.options | {"gpus": file, "overhead": f"{CONTEXT_MIB}MB"}

    def serve(self, flags, *prompts, **variables):
        command = [llama_cpp.SERVER, "-m", self.model, *flags]
        variables |= {"driver_mib": DRIVER_MIB, "capability": self.capabilities}
        return llama_cpp.serve(command, self.cards, *prompts, **variables)

    def run_tightly(self, plan, *, longest_prompt=None, image=(1024, 768)):
        """Other programs take all the headroom. An answer comes between two prompts, so the graph is planned again."""
        tokens = min(plan.context - 8, longest_prompt or plan.context)
        prompts = [[301] * (plan.chunk * 3 // 4), tokens]
        if plan.vision:
            prompts.append(prompt_with(png(*image)))
        return self.serve([*plan.flags, "--fit", "off"], *prompts, other_mib=no_room(plan))


def draw_model(draw, architecture):
    is_recent = architecture in gguf_draws.RECENT_ARCHITECTURES
    draw_sizes = gguf_draws.draw_recent_model if is_recent else gguf_draws.draw_model
    while True:
        model = draw_sizes(draw, architecture)
        size = sum(tensor.nbytes for tensor in tensors_of(model).values()) / MIB
        if not (model.experts and model.quant in _UNROUTABLE) and size < 80_000:
            return replace(model, context=262144), size


def draw_case(seed, folder, architecture=None, *, offload=False, plain=False, with_experts=False):
    """A case, and its plan. A `plain` one has no companions, so that llama.cpp's --fit can be set beside it."""
    draw = random.Random(seed)
    architecture = architecture or list(ARCHITECTURES)[seed % len(ARCHITECTURES)]
    for _ in range(MOST_DRAWS):
        model, size = draw_model(draw, architecture)
        if with_experts and not model.experts:
            continue
        options = {"chunk": draw.choice([256, 512, 512, 512, 512, 1024, 2048]), "cache": draw.choice(CACHES)}
        if not plain:
            options |= _draw_extras(draw, model, folder)
        count = draw.choice([1, 2, 2, 2, 3, 3, 4])
        shares = [draw.uniform(1, 3) for _ in range(count)]
        total = size * draw.uniform(0.4, 0.9) + 1500 if offload else size + 2 ** draw.uniform(8, 13)
        cards = [int(total * share / sum(shares)) + DRIVER_MIB + CONTEXT_MIB + 400 for share in shares]
        if offload:
            options |= {"cpu_moe" if model.experts else "gpu_layers": "auto", "context": 1024 * draw.choice([4, 8, 32])}
        file = write_gguf(model, Path(folder, "m.gguf"), words=True)
        case = Case(f"{architecture} {model.quant}", file, options, cards, [draw.choice(CAPABILITIES) for _ in cards])
        try:
            plan = autosplit.plan(file, **case.machine())
        except (autosplit.DoesNotFit, OptionError):  # too large, or settings that this model cannot have
            continue
        is_bound_by_memory = plan.host_bytes > size * MIB / 20 if offload else plan.context < model.context
        # Weights in system RAM are never read, but a cache there takes this machine's memory.
        cache_in_ram = plan.cache_bytes_per_token * plan.cache_tokens - sum(gpu.cache_bytes for gpu in plan.gpus)
        if is_bound_by_memory and cache_in_ram < 4096 * MIB:
            return case, plan
    raise RuntimeError(f"Seed {seed} gave no case for {architecture}.")


def _draw_extras(draw, model, folder):
    options = draw.choice([{}] * 7 + [{"batch": 2}, {"batch": 3}, {"flash_attn": False, "cache": "fp16"}])
    if draw.random() < 0.15:
        options |= {"override_tensor": draw.choice(OVERRIDES)}
    if model.architecture in _PROJECTORS and draw.random() < 0.4:
        options |= {"mmproj": write_projector(_PROJECTORS[model.architecture], Path(folder, "p.gguf"), model.hidden)}
    if model.predicting and draw.random() < 0.7:
        return options | {"mtp": True}
    if draw.random() < 0.12 and not ("mmproj" in options and model.architecture.startswith("qwen")):  # for M-RoPE
        draft = model_named("llama-3.2-1b", layers=draw.randint(4, 12), vocabulary=model.vocabulary, context=262144)
        return options | {"draft": write_gguf(draft, Path(folder, "draft.gguf"), words=True)}
    return options


def differences(plan, report, mmproj=None):
    """How a load differs from its plan: in where the layers land, or by more than 1 MiB in weights or caches."""
    if not report.ok:
        return ["it failed"]
    counts = map(int, plan.split.split(","))
    wanted = [card for card, count in enumerate(counts) for _ in range(count)]
    found = ["it gave up pipelining"] if report.gave_up_pipelining else []
    if [card for card in report.slots if card is not None] != wanted:
        found.append(f"the layers landed on {report.slots}")
    caches = map(sum, zip(report.mib("KV"), report.mib("RS"), strict=True))
    for gpu, weights, cache in zip(plan.gpus, report.mib("model"), caches, strict=True):
        projector = _projector_bytes(mmproj, plan) if f"CUDA{gpu.index}" == _value_of("-mmdev", plan) else 0
        for what, ours, real in (
            ("weights", gpu.weights_bytes - projector, weights),
            ("cache", gpu.cache_bytes, cache),
        ):
            if abs(ours / MIB - real) > 1:
                found.append(f"GPU {gpu.index} has {real:.0f} MiB of {what}, not {ours / MIB:.0f}")
    return found


def _value_of(flag, plan):
    return plan.flags[plan.flags.index(flag) + 1] if flag in plan.flags else None


def _projector_bytes(mmproj, plan):
    """Its weights are not in the log. test_llama_projectors.py judges them by the card's peak."""
    spec = describe_projector(read_headers(mmproj, None, None))
    return projector_cost(spec, USUAL_CAPABILITY, flash=True, ubatch=plan.chunk).weights
