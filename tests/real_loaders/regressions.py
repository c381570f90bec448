"""Cases on which a plan once ran out of memory, or a predicted miss ran. benchmarks/accuracy.py found them."""

from dataclasses import dataclass

import autosplit
from support.checkpoints import add_tokenizer, write_folder
from support.rig.random_cases import Case


@dataclass(frozen=True)
class Regression:
    name: str
    recipe: str
    options: dict
    context: int
    cards: list  # MiB
    used: list  # MiB that other programs hold
    squeezed: int | None  # the card that is made too small for the miss. None where no miss is tried
    capabilities: list | None = None
    prompt: int | None = None  # tokens of a shorter one
    slow_card: int = 0
    lands_elsewhere: bool = False  # than at the likeliest placement, whose headroom the plan gives

    def __str__(self):
        return self.name

    def planned(self, folder):
        """The case, and its plan at the context that showed the fault, or at the longest if that no longer fits."""
        model = add_tokenizer(write_folder(self.recipe, folder / "model"))
        machine = self.cards, self.used, self.capabilities
        case = Case(self.recipe, model, self.options, *machine, self.prompt, self.slow_card)
        longest = autosplit.plan(model, context=256, **case.machine()).memory_max_context
        return case, autosplit.plan(model, context=min(self.context, longest), **case.machine())


REGRESSIONS = [
    Regression(
        "ExLlamaV3 on six cards",
        "latent exl3 --bits 2.41 --seed 24",
        {"loader": "exllamav3", "chunk": 2048, "cache": "q8"},
        context=62976,
        cards=[3116, 2210, 2261, 2019, 2011, 2611],
        used=[1268, 0, 0, 0, 0, 743],
        squeezed=5,
    ),
    Regression(
        "AutoGPTQ",
        "qwen2.5-72b@16 gptq",
        {"loader": "autogptq"},
        context=4064,
        cards=[12512, 12957],
        used=[309, 761],
        squeezed=0,
    ),
    Regression(
        "the load's idle segments are returned in mid-pass",
        "mixtral-8x7b@24 fp16",
        {"loader": "exllamav2", "chunk": 2048, "flash_attn": True, "batch": 1, "cache": "fp8"},
        context=4096,
        cards=[14905, 13136, 12843, 11651, 12916, 13007],
        used=[0, 0, 0, 133, 0, 0],
        squeezed=4,
    ),
    Regression(
        "Marlin packs large zero points anew",
        "mistral-large-123b@10 awq",
        {"loader": "gptqmodel"},
        context=3744,
        cards=[3195, 3112, 2544, 3648, 4140, 3274],
        used=[0, 0, 0, 0, 371, 0],
        squeezed=4,
    ),
    Regression(
        "ExLlama's last rotary temporaries outlive empty_cache",
        "llama-2-70b@42 gptq",
        {"loader": "exllama", "chunk": 2048},
        context=6144,
        cards=[5674, 7391, 7547, 6383],
        used=[746, 0, 0, 0],
        squeezed=3,
    ),
    Regression(
        "Gemma 2 makes two masks within its window",
        "gemma-2-27b@15 fp16",
        {"loader": "transformers"},
        context=2528,
        cards=[17528, 8970],
        used=[0, 0],
        squeezed=0,
    ),
    Regression(
        "the final norm stays off a card that has only the head",
        "qwen2.5-72b@8 gptq --group-size 32",
        {"loader": "transformers"},
        context=12032,
        cards=[6262, 6716, 6093, 4703],
        used=[1436, 685, 0, 0],
        squeezed=3,
    ),
    Regression(
        "softmax in FP16, and cuBLAS after Marlin",
        "gemma-2-27b@12 gptq --act-order",
        {"loader": "transformers"},
        context=2304,
        cards=[3267, 3761, 3249, 4092, 2977, 4157],
        used=[0, 0, 0, 865, 0, 859],
        squeezed=4,
    ),
    Regression(
        "Gemma 2 without flash-attn, in 50 chunks",
        "gemma-2-27b@22 exl2 --bits 3.24 --seed 38",
        {"loader": "exllamav2", "chunk": 2048, "flash_attn": False, "batch": 1, "cache": "q8"},
        context=24576,
        cards=[5366, 8574],
        used=[425, 0],
        squeezed=0,
    ),
    Regression(
        "a prompt skips the last MLP",
        "llama-3.3-70b@20 fp16",
        {"loader": "exllamav2", "chunk": 2048, "flash_attn": True, "batch": 1, "cache": "q6"},
        context=46592,
        cards=[11059, 6178, 12169, 14454, 7588],
        used=[1098, 0, 0, 1370, 0],
        squeezed=4,
    ),
    Regression(
        "AutoGPTQ's state returns to the first card after every layer",
        "qwen2.5-72b@13 gptq",
        {"loader": "autogptq"},
        context=3456,
        cards=[10662, 11116],
        used=[0, 0],
        squeezed=0,
    ),
    Regression(
        "ExLlama's fourth layer packs worst",
        "llama-2-70b@20 gptq",
        {"loader": "exllama", "chunk": 2048},
        context=11264,
        cards=[4071, 5462, 3878, 4528],
        used=[0, 1025, 0, 0],
        squeezed=3,
    ),
    Regression(
        "each of ExLlama's small rotary tables pins a segment",
        "llama-13b@30 gptq --group-size 32",
        {"loader": "exllama", "chunk": 1024},
        context=2048,
        cards=[1973, 1931, 2045, 2117, 2235, 2284, 1930],
        used=[0, 0, 0, 580, 0, 0, 0],
        squeezed=6,
    ),
    Regression(
        "a rejected layer leaves its slab behind",
        "recurrent exl3 --bits 4.87 --seed 38",
        {"loader": "exllamav3", "chunk": 2048, "cache": "q4"},
        context=52480,
        cards=[2050, 2046, 2281, 2004],
        used=[0, 0, 383, 0],
        squeezed=3,
    ),
    Regression(
        "on one card, small tensors load in the file's order too",
        "mistral-large-123b@10 gptq --group-size 32",
        {"loader": "gptqmodel"},
        context=10752,
        cards=[13959],
        used=[0],
        squeezed=0,
    ),
    Regression(
        "a trial that may stop in three places",
        "deci exl3 --bits 4.34 --seed 60",
        {"loader": "exllamav3", "chunk": 2048, "cache": "fp16"},
        context=58368,
        cards=[1647, 1569, 1818, 1878, 1932, 2747, 1603, 1691],
        used=[0, 0, 0, 0, 256, 971, 0, 168],
        squeezed=6,
        lands_elsewhere=True,
    ),
    Regression(
        "a card gets the larger cuBLAS workspace of the first",
        "llama-13b@12 gptq --act-order",
        {"loader": "gptqmodel"},
        context=3072,
        cards=[4019, 4109, 3755, 3836],
        used=[0, 0, 0, 0],
        squeezed=3,
        capabilities=["12.0", "6.1", "7.5", "8.6"],
    ),
    Regression(
        "a card gets the smaller cuBLAS workspace of the first",
        "yi-34b-200k@16 gptq --group-size 32",
        {"loader": "gptqmodel"},
        context=6912,
        cards=[4575, 5579, 5130, 4291, 5114, 5371, 4812],
        used=[0, 300, 0, 0, 483, 1072, 260],
        squeezed=5,
        capabilities=["7.5", "8.9", "6.1", "7.5", "8.6", "12.0", "12.0"],
    ),
    Regression(
        "the delta rule's state ends elsewhere than in a short trace",
        "qwen3.5-27b+mlp@14 gptq",
        {"loader": "gptqmodel"},
        context=7936,
        cards=[9237, 9623],
        used=[0, 0],
        squeezed=None,  # the margin for the untraced chunks is larger than a miss
        capabilities=["12.0", "12.0"],
    ),
    Regression(
        "the card is full in the middle of a module",
        "qwen2.5-72b@27 fp16",
        {"loader": "exllamav2", "chunk": 512, "flash_attn": False, "batch": 1, "cache": "fp8"},
        context=2752,
        cards=[9883, 12498, 14827, 6447, 14277],
        used=[0, 0, 0, 0, 0],
        squeezed=None,
        capabilities=["6.1"] * 5,
    ),
    Regression(
        "ExLlamaV3's cards get the larger cuBLAS workspace of the first",
        "gemma-2-27b@22 exl3 --bits 4.86 --seed 1",
        {"loader": "exllamav3", "chunk": 2048, "cache": "q4"},
        context=30464,
        cards=[5078, 5459, 5170],
        used=[0, 468, 0],
        squeezed=2,
        capabilities=["12.0", "8.6", "8.6"],
    ),
    Regression(
        "Turing keeps a second copy of each gated residual's matrix",
        "qwen4@7 exl3 --bits 2.26 --seed 74",
        {"loader": "exllamav3", "chunk": 2048, "cache": "fp16", "mtp": True},
        context=3072,
        cards=[4197, 5266, 2876, 3053],
        used=[0, 0, 0, 0],
        squeezed=None,
        capabilities=["7.5"] * 4,
    ),
    Regression(
        "the model fills the slab that its prediction head has opened",
        "qwen35@30 exl3 --bits 2.72 --seed 86",
        {"loader": "exllamav3", "chunk": 2048, "cache": "q8", "mtp": True},
        context=8448,
        cards=[2199, 3957, 3808, 3511],
        used=[0, 0, 796, 599],
        squeezed=None,
        capabilities=["8.9"] * 4,
    ),
    Regression(
        "each layer's output pushes the next MLP back, and the extension finds no room for its buffers",
        "qwen2.5-72b@35 exl3 --bits 2.12 --seed 80",
        {"loader": "exllamav3", "chunk": 2048, "cache": "q6_q3"},
        context=40448,
        cards=[9838, 6249],
        used=[1471, 0],
        squeezed=None,
        slow_card=1,
    ),
]
