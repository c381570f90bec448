"""The real llama-server takes the largest input, and its projector needs no more than we say."""

from typing import NamedTuple

import pytest

from autosplit.loaders.llama_cpp.projector.cost import projector_cost
from autosplit.profiler.model.projector import describe_projector
from autosplit.profiler.sources import read_headers
from support.checkpoints.gguf_projectors import png, projector_named, wav, write_projector
from support.rig.harness import MIB
from support.rig.llama_images import prompt_with, serve_projector

pytestmark = pytest.mark.rig


class Case(NamedTuple):
    name: str
    model_width: int
    images: list  # the width and height of each, in one request
    changes: tuple = ()  # of the projector, as pairs
    flash: bool = True
    capability: tuple = (8, 6)
    ubatch: int = 512
    max_tokens: int | None = None
    seconds: int = 0  # of sound, in a second request


BF16, F32, Q8_0 = ((("quant", quant),) for quant in ("BF16", "F32", "Q8_0"))
QUICK = [
    Case("qwen3.5", 5120, [(2048, 2048)]),
    Case("gemma-4", 2816, [(1536, 768)] * 3, BF16),
    Case("mistral-small", 5120, [(1540, 1540)], Q8_0),
]
THOROUGH = [
    Case("qwen3.5", 2048, [(8192, 512)], BF16, capability=(12, 0)),
    Case("qwen3.5", 2560, [(1024, 1024)], flash=False, max_tokens=1024),
    Case("qwen3.5", 1024, [(2048, 2048)], (("width", 768), ("mlp", 3072), ("heads", 12), ("layers", 12))),
    Case("qwen3-vl", 2048, [(640, 480), (1024, 4096)], Q8_0, capability=(7, 5)),
    Case("qwen2.5-vl", 3584, [(1120, 1120)], Q8_0, max_tokens=1600),
    Case("qwen2.5-vl", 2048, [(448, 1792)], BF16, flash=False, capability=(6, 1), max_tokens=1024),
    Case("gemma-3", 5376, [(1000, 300), (896, 896)]),
    Case("gemma-3", 2560, [(896, 896)], F32, flash=False),
    Case("gemma-4", 5376, [(1680, 1536)], Q8_0, ubatch=2048),
    Case("gemma-4", 2816, [(1536, 768)] * 2, flash=False, ubatch=640),
    Case("gemma-4-e4b", 2560, [(1680, 1536)], capability=(6, 1), seconds=31),
    Case("gemma-4-e4b", 1536, [(384, 384)] * 16, BF16, max_tokens=70),
    Case("gemma-4-12b", 3840, [(1536, 768)], BF16, seconds=120),
    Case("pixtral", 5120, [(16, 16384)], capability=(7, 5)),
    Case("mistral-small", 3072, [(896, 896)], BF16, flash=False, capability=(7, 5), max_tokens=1024),
    Case("muse-glimmer", 6656, [(1568, 784)], Q8_0, max_tokens=1568),
    Case("glm-4.6v", 4096, [(1792, 1792)], Q8_0, capability=(12, 0)),
    Case("glm-5", 4096, [(2800, 2240)], BF16),
    Case("llama-4", 5120, [(672, 672)], flash=False),
]


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.thorough) for case in THOROUGH)], ids=lambda case: case.name
)
def test_the_cost_covers_the_largest_input(case, tmp_path):
    file = write_projector(case.name, tmp_path / "mmproj.gguf", case.model_width, **dict(case.changes))
    spec = describe_projector(read_headers(file, None, None))
    cost = projector_cost(spec, case.capability, flash=case.flash, ubatch=case.ubatch, image_max_tokens=case.max_tokens)
    flags = ["-fa", "on" if case.flash else "off", "-ub", str(case.ubatch)]
    if case.max_tokens:
        flags += ["--image-max-tokens", str(case.max_tokens)]
    prompts = [prompt_with(*(png(*size, shade) for shade, size in enumerate(case.images)))]
    if case.seconds:
        prompts.append(prompt_with(wav(case.seconds)))
    input_width = case.model_width * (1 + len(projector_named(case.name).deepstack))
    report, peak = serve_projector(file, input_width, flags, *prompts, capability="{}.{}".format(*case.capability))
    assert report.ok, report.log[-2000:]
    print(f"{case}: {peak // MIB} MiB, ours {(cost.total - peak) // MIB:+} with a margin of {cost.margin // MIB}")
    assert peak <= cost.total
    assert cost.total - cost.margin - peak <= max(60 * MIB, peak // 20)
