"""Loading, peer fixes and `verify` for ExLlamaV3 and the device-map loaders; drafts and towers."""

import json
from itertools import product

import pytest

from support.rig.harness import MIB, PYTHON, program_environment, run_command, run_program
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
LOADERS = {
    "exllamav3": ("llama-3.1-8b@8 exl3", [2560, 3072], None),
    "transformers": ("llama-3.1-8b@8 fp16", [4608, 5120], None),
    "autogptq": ("llama-7b@8 gptq", [3072, 3072], "autogptq"),
    "gptqmodel": ("llama-3.1-8b@8 gptq", [3072, 3584], "gptqmodel"),
}
GENERATE = """
import torch
prompt = torch.ones((1, {context} - 2), dtype=torch.long, device=0)
model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2, do_sample=False)
layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
devices = [next(layer.parameters()).device.index for layer in layers]
result = [devices.count(0), devices.count(1)]
"""
PREFILL = """
import torch
def fill(model, cache):
    for past in range(0, {context} - 1, 2048):
        params = dict(attn_mode="flash_attn", cache=cache, past_len=past, batch_shape=(1, {context}))
        model.prefill(torch.ones((1, min(2048, {context} - 1 - past)), dtype=torch.long), dict(params))
    model.forward(torch.ones((1, 1), dtype=torch.long), dict(params, past_len={context} - 1))
    devices = [module.device.index for module in model.modules if hasattr(module, "attn")]
    return [devices.count(0), devices.count(1)]
result = fill(model, cache)
"""
FORWARD = """
import torch
def fill(model, cache):
    model.forward(torch.ones((1, {context} - 1), dtype=torch.long), cache, preprocess_only=True)
    model.forward(torch.ones((1, 1), dtype=torch.long), cache)
    devices = [state.device.index for state in cache.key_states]
    return [devices.count(0), devices.count(1)]
result = fill(model, cache)
"""
FILL = {"exllamav2": FORWARD, "exllamav3": PREFILL}
LOAD = "import autosplit\nloaded = autosplit.load({model!r}, **{options!r})\nglobals().update(vars(loaded))\n"


def plan_of(environment, model, *more):
    done = run_command(environment, "plan", model, "--python", PYTHON, *more)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in more else done.stdout


@pytest.mark.parametrize(("loader", "way"), sample(product(LOADERS, ["load", "snippet"]), 0, 1, 2, 3, 4, 7))
def test_load_and_the_snippet_run_at_full_context(loader, way, folder_with_tokenizer):
    recipe, cards, libraries = LOADERS[loader]
    model, environment = folder_with_tokenizer(recipe), program_environment(cards, libraries)
    plan = plan_of(environment, model, "--loader", loader, "--json")
    fill = FILL.get(loader, GENERATE).format(context=plan["context"]) + "assert tokenizer is not None"
    if way == "load":
        source = LOAD.format(model=str(model), options={"loader": loader})
    else:
        source = plan_of(environment, model, "--loader", loader, "--print", "python")
    layers = run_program(source + fill, environment, with_autosplit=way == "load")
    assert layers == [gpu["layers"] for gpu in plan["gpus"]] and all(layers)


# Nothing is computed here, so what reaches the second card should be the very state that left the first.
CROSSING = """
import torch
v3 = isinstance(model.modules, list)
modules = model.modules if v3 else model.modules()
layers = [m for m in modules if type(m).__name__.endswith(("TransformerBlock", "DecoderLayer"))]
second = [(m.device if v3 else next(m.parameters()).device).index for m in layers].index(1)
sent, arrived = torch.rand((1, 2047, 4096)).to(torch.float if v3 else torch.half), []
def send(state, *args, **kwargs):
    output = forward(state, *args, **kwargs)
    return (sent.to(0), *output[1:]) if isinstance(output, tuple) else sent.to(0)
forward, layers[second - 1].forward = layers[second - 1].forward, send
norm = layers[second].attn_norm if v3 else layers[second].input_layernorm
def receive(state, *args, **kwargs):
    arrived.append(state.cpu())
    return normalize(state, *args, **kwargs)
normalize, norm.forward = norm.forward, receive
prompt = torch.ones((1, 2047), dtype=torch.long)
if v3:
    model.prefill(prompt, dict(attn_mode="flash_attn", cache=cache, past_len=0, batch_shape=(1, 2048)))
else:
    model(input_ids=prompt.to(0))
result = torch.equal(arrived[0], sent)
"""


@pytest.mark.parametrize(
    ("loader", "libraries"),
    sample(
        [
            ("exllamav3", None),
            ("transformers", None),
            ("autogptq", "autogptq"),
            ("gptqmodel", "gptqmodel"),
            ("exllamav3", "exllamav3-0.0.30"),
        ],
        *(0, 2),
    ),
)
def test_a_crossing_tensor_arrives_wrong_without_us_and_right_with_us(loader, libraries, folder_with_tokenizer):
    """Only large copies fail, which ExLlamaV3's own test misses. It is imported first, as people do."""
    model = folder_with_tokenizer(f"llama-7b@4 {LOADERS[loader][0].split()[1]}")
    environment = program_environment([8192] * 2, libraries, peer="corrupt", peer_min_kib=512, copy_mib=64)
    for peer_fix, intact in ((False, False), ("auto", True)):
        options = {"loader": loader, "strategy": "spread", "context": 2048, "peer_fix": peer_fix}
        first_import = "import exllamav3\n" if loader == "exllamav3" else ""
        source = first_import + LOAD.format(model=str(model), options=options)
        assert run_program(source + CROSSING, environment) is intact


@pytest.mark.parametrize("loader", sample(list(LOADERS), 0, 1))
def test_verify_and_a_profile(loader, folder_with_tokenizer):
    recipe, cards, libraries = LOADERS[loader]
    model, environment = folder_with_tokenizer(recipe), program_environment(cards, libraries)
    done = run_command(environment, "verify", model, "--loader", loader, "--python", PYTHON, "--save", "ours", "--json")
    report = json.loads(done.stdout)
    assert report["ok"], report["error"]
    assert all(0 < gpu["measured_peak_bytes"] <= gpu["predicted_peak_bytes"] for gpu in report["gpus"])
    saved = json.loads(run_command(environment, "plan", "--profile", "ours", "--json").stdout)
    assert saved["verified"] and [saved[key] for key in ("split", "device_map")] == [
        report["plan"][key] for key in ("split", "device_map")
    ]


@pytest.mark.parametrize("loader", sample(list(LOADERS), 0))
def test_memory_taken_during_the_load_leads_to_one_new_plan(loader, folder_with_tokenizer):
    recipe, cards, libraries = LOADERS[loader]
    source = f"""
import ctypes, torch, autosplit
from autosplit.adapters.base import Adapter
load_all, loads = Adapter.load_all, []
def intruded(self, progress):
    loads.append(self.recipe.used_cards)
    if len(loads) == 1:
        with torch.cuda.device(self.recipe.used_cards[0]):
            size = torch.cuda.mem_get_info()[0] - (400 << 20)
            assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)) == 0
    return load_all(self, progress)
Adapter.load_all = intruded
autosplit.load({str(folder_with_tokenizer(recipe))!r}, loader={loader!r}, context=2048)
result = loads, torch.cuda.memory_allocated(1)
"""
    loads, left = run_program(source, program_environment([sum(cards), sum(cards) + 512], libraries))
    assert loads == [[1], [0]] and left < 16 * MIB


@pytest.mark.parametrize(
    ("loader", "form", "libraries"),
    sample([("exllamav2", "exl2", None), ("exllamav3", "exl3", None), ("exllamav3", "exl3", "exllamav3-0.0.30")], 1),
)
def test_a_32b_with_a_draft_on_24_and_12_gb(loader, form, libraries, folder):
    """At the longest context, where the 32B has to share the slower card with the draft."""
    model, draft = folder(f"qwen3-32b {form} --bits 4.65"), folder(f"qwen3_draft {form} --bits 4")
    environment = program_environment([24576, 12288], libraries, name=["RTX 3090", "RTX 3060"], flash_attn=1)
    words = ["--draft", draft, "--overhead", "300MB", "--flash-attn"]
    short = plan_of(environment, model, *words, "--context", "4096", "--json")
    assert [gpu["contents"] for gpu in short["gpus"]] == ["0-63, head", "draft"]

    plan = plan_of(environment, model, *words, "--json")
    fill = FILL[loader].format(context=plan["context"]) + "result = [fill(draft_model, draft_cache), result]"
    expected = [[0, 28], [gpu["layers"] for gpu in plan["gpus"]]]
    assert plan["loader"] == loader and all(expected[1])
    options = {"draft": str(draft), "overhead": "300MB", "flash_attn": True}
    assert run_program(LOAD.format(model=str(model), options=options) + fill, environment) == expected
    snippet = plan_of(environment, model, *words, "--print", "python")
    assert run_program(snippet + fill, environment, with_autosplit=False) == expected


READ_PICTURE = {
    "exllamav2": "vision_model.process(torch.zeros((1, 3, 896, 896)).half(), (64, 64))",
    "exllamav3": "vision_model.forward(torch.zeros((1, 3, 896, 896)).half(), {'causal': False})",
    "transformers": "model.get_image_features(torch.zeros((1, 3, 896, 896), device=0).half())",
}


@pytest.mark.parametrize(
    ("loader", "form", "cards"),
    sample(
        [
            ("exllamav3", "exl3", [3072, 2560]),
            ("exllamav2", "exl2", [3072, 2816]),
            ("transformers", "fp16", [5120, 4096]),
        ],
        0,
    ),
)
def test_a_vision_tower_reads_a_picture_beside_a_full_context(loader, form, cards, folder):
    model, environment = (
        folder(f"gemma3 {form}"),
        program_environment(cards, flash_attn=int(loader == "exllamav2") or ""),
    )
    options = {"loader": loader, "vision": True, "overhead": "300MB", "flash_attn": loader == "exllamav2"}
    words = ["--loader", loader, "--vision", "--overhead", "300MB"]
    if options["flash_attn"]:
        words.append("--flash-attn")
    context = plan_of(environment, model, *words, "--context", "256", "--json")["memory_max_context"]
    picture = f"import torch\nwith torch.inference_mode():\n    {READ_PICTURE[loader]}\n"
    source = LOAD.format(model=str(model), options=options | {"context": context})
    assert (
        sum(run_program(source + picture + FILL.get(loader, GENERATE).format(context=context) + picture, environment))
        == 18
    )


@pytest.mark.thorough
def test_smollm2_from_the_hub_across_two_cards_that_cannot_hold_it_alone():
    """It has 257 MiB of weights, and each card has 250 MiB left beside its CUDA context."""
    source = """
import autosplit, torch
loaded = autosplit.load("HuggingFaceTB/SmolLM2-135M-Instruct", loader="transformers", context=256, overhead="300MB")
prompt = loaded.tokenizer("The first load is", return_tensors="pt").to(0)
loaded.model.generate(**prompt, max_new_tokens=2, do_sample=False)
result = sorted({tensor.device.index for tensor in loaded.model.parameters()})
"""
    assert run_program(source, program_environment([4096, 4096], other_mib=4096 - 317 - 300 - 250)) == [0, 1]
