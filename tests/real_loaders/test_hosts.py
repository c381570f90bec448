"""The small hosts under `autosplit run`, with the real loaders behind them. Every context is the longest that fits."""

import re

import pytest

from autosplit.api.sampling import sampling_bytes
from support.checkpoints import add_tokenizer, write_folder
from support.rig.harness import CONTEXT_MIB, PYTHON, program_environment, run_program
from tests.hosts.driver import start

pytestmark = pytest.mark.rig
TIGHT = ["--fit-context", "--overhead", f"{CONTEXT_MIB}MB", "--peer-fix"]
TOO_LONG = 65536


def run(host, tmp_path, cards, recipes, flags, steps, libraries=None, options=TIGHT, **settings):
    limit = {} if libraries == "autogptq" else {"max_position_embeddings": TOO_LONG}
    for name, recipe in recipes.items():
        add_tokenizer(write_folder(recipe, tmp_path / name, **limit))
    python = [PYTHON, "server.py" if host == "webui" else "main.py"]
    base = program_environment(cards, libraries, **settings.pop("rig", {}))
    flags = ["--model-dir", tmp_path, "--gpu-split", "auto", *flags]
    session = start(host, flags, steps, run=options, python=python, base=base, REAL="1", **settings)
    assert session.status == 0, session.log[-3000:]
    return session


def test_2023_exllama_then_its_wrapper(tmp_path):
    recipes = {"a": "llama-13b gptq --act-order", "b": "llama-7b gptq"}
    flags = ["--model", "a", "--loader", "ExLlama", "--max_seq_len", TOO_LONG]
    steps = [["prompt"], ["api", "b", {"loader": "ExLlama_HF"}], ["prompt"]]
    session = run("webui", tmp_path, [6144, 5120], recipes, flags, steps, era=2023)
    assert len(set(session.splits)) == len(session.steps("prompt")) == 2


def test_2023_autogptq_gets_a_map(tmp_path):
    flags = ["--model", "a", "--loader", "AutoGPTQ"]
    session = run(
        "webui", tmp_path, [4096, 5120], {"a": "llama-13b@16 gptq"}, flags, [["prompt"]], "autogptq", era=2023
    )
    assert all(size > 500 for size in session.steps("prompt")[0]["result"])


def test_2025_a_failed_load_costs_the_next_nothing(tmp_path):
    """Nor does the host's own CUDA context."""
    recipes = {"a": "llama-13b exl2", "b": "llama-3.1-8b exl2 --bits 6"}
    flags = ["--model", "a", "--loader", "ExLlamav2", "--ctx-size", TOO_LONG]
    steps = [
        ["prompt"],
        ["api", "a", {"gpu_split": "24,24", "ctx_size": 2048}],
        ["api", "b", {"loader": "ExLlamav2_HF", "cfg_cache": True, "ctx_size": TOO_LONG}],
        ["prompt"],
        ["api", "a", {"loader": "ExLlamav2"}],
        ["prompt"],
        ["eval", "sys.modules['exllamav2.compat'].tested_peer_copy"],
    ]
    session = run("webui", tmp_path, [6144, 5120], recipes, flags, steps)
    assert [step["loaded"] for step in session.steps("api")] == [None, "b", "a"]
    assert "out of memory" in next(event["error"] for event in session.events if "error" in event)
    first, _, other, again = session.loads
    assert again == first and other["split"] != first["split"]
    assert session.steps("eval")[0]["result"] == [[-1, -1]] * 2


def test_2025_a_draft_gets_its_own_split(tmp_path):
    recipes = {"a": "llama-3.1-8b exl2", "draft": "qwen3_draft exl2"}
    flags = ["--model", "a", "--model-draft", "draft", "--loader", "ExLlamav2", "--ctx-size", TOO_LONG]
    session = run("webui", tmp_path, [5120, 4096], recipes, flags, [["prompt"]])
    assert "for the draft" in session.log and session.steps("prompt")


@pytest.mark.parametrize("release", ["exllamav3-0.0.30", pytest.param(None, marks=pytest.mark.thorough)])
def test_2026_exllamav3_with_a_draft_then_vision_then_its_wrapper(release, tmp_path):
    recipes = {"a": "llama-3.1-8b exl3", "draft": "qwen3_draft exl3", "b": "gemma3 exl3"}
    flags = ["--loader", "ExLlamav3", "--ctx-size", TOO_LONG]
    loads = [["api", "a", {"model_draft": "draft"}], ["api", "b"], ["api", "a", {"loader": "ExLlamav3_HF"}]]
    steps = [step for load in loads for step in (load, ["prompt"])]
    session = run("webui", tmp_path, [5120, 4096], recipes, flags, steps, release, era=2026)
    assert [step["result"] for step in session.steps("api")] == [[200, "OK"]] * 3 and len(set(session.splits)) == 3
    assert f"exllamav3 {'0.0.30' if release else '1.7.4'}" in session.log and "vision tower" in session.log


def test_2026_transformers_gets_a_map_and_the_peer_fix_that_a_probe_asks_for(tmp_path):
    flags = ["--model", "a", "--loader", "transformers", "--ctx-size", 2048]
    hooks = "[type(each).__name__ for each in __import__('gc').get_objects()].count('ThroughHost')"
    settings = {"options": [], "era": 2026, "rig": {"peer": "corrupt", "copy_mib": 64}}
    recipes = {"a": "llama-3.1-8b@8 fp16"}
    session = run("webui", tmp_path, [4096, 5120], recipes, flags, [["prompt"], ["eval", hooks]], **settings)
    assert all(size > 500 for size in session.steps("prompt")[0]["result"]) and session.steps("eval")[0]["result"] > 8


def test_tabby_two_models_in_a_row(tmp_path):
    recipes = {"a": "llama-3.1-8b exl3", "b": "mixtral-11bx2@12 exl3", "draft": "qwen3_draft exl3"}
    draft = {"draft_model_name": "draft", "draft_model_dir": str(tmp_path)}
    steps = [
        ["prompt"],
        ["api", "b", {"max_seq_len": TOO_LONG, "gpu_split": [24, 24]}],
        ["api", "b", {"max_seq_len": TOO_LONG, "draft_model": draft}],
        ["prompt"],
    ]
    session = run(
        "tabby", tmp_path, [4096, 4608], recipes, ["--model-name", "a", "--cuda-malloc-async", "false"], steps
    )
    failed, loaded = session.steps("api")
    assert "Insufficient VRAM" in failed["result"] and loaded["loaded"] == "b"
    assert session.splits[0] != session.splits[2] and all(step["result"] > 8192 for step in session.steps("prompt"))


@pytest.mark.parametrize("release", ["exllamav3-1.4.1", None])  # a number caps the process, or only the load
def test_tabby_a_remedy_holds_after_the_unload(release, tmp_path):
    """Neither the loader's cached tensors nor an embedding model may count as freed. A surprise costs only context."""
    recipes = {"a": "llama-3.1-8b@4 exl3", "b": "llama-3.1-8b@12 exl3"}
    small, too_long = ["api", "a", {"max_seq_len": 2048}], ["api", "b", {"max_seq_len": TOO_LONG}]
    steps = [["prompt"], ["embed", 100], ["embed", 600], too_long, ["follow", "b", "Shorten"], small]
    steps += [too_long, ["take", 250], ["follow", "b", "Shorten"], ["prompt"]]
    flags = ["--model-name", "a", "--max-seq-len", 2048, "--cuda-malloc-async", "false"]
    session = run("tabby", tmp_path, [4096, 2560], recipes, flags, steps, release, options=TIGHT[1:])
    assert [step["loaded"] for step in session.steps("api")] == ["a", "a", "a"]
    assert [step["loaded"] for step in session.steps("follow")] == ["b", "b"]
    offered = [int(tokens) for tokens in re.findall(r"the context to [\d,]+ tokens: max_seq_len: (\d+)", session.log)]
    first, second = (load["max_seq_len"] for load in session.loads if load["load"] == "b")
    assert first == offered[0] and second < offered[1] and session.log.count("less memory free than expected") == 1


LEFT_BEHIND = """
import torch, exllamav3 as v3
from autosplit.hosts.hook.session import release_memory
model = v3.Model.from_config(v3.Config.from_directory({folder!r}))
cache = v3.Cache(model, 2048, max_batch_size=1)
model.load(use_per_device=[8])
params = {{"attn_mode": "flash_attn", "cache": cache, "batch_shape": (1, 2048), "past_len": 0}}
model.forward(torch.ones((1, 1), dtype=torch.long), params)
model.unload()
del model, cache, params
release_memory()
result = torch.cuda.memory_reserved()
"""


def test_exllamav3_leaves_nothing_in_pytorch_after_an_unload(folder):
    source = LEFT_BEHIND.format(folder=str(folder("ring exl3")))
    assert run_program(source, program_environment([8192])) == 0


SAMPLING = """
import torch, transformers as t
result = []
for words in (32000, 128256, 262144):
    ids = torch.ones((1, 8192), dtype=torch.long, device=0)
    logits = torch.zeros((1, words), dtype=torch.half, device=0).float()
    chain = [t.RepetitionPenaltyLogitsProcessor(1.1), t.TemperatureLogitsWarper(0.7), t.TopKLogitsWarper(40)]
    scores = t.LogitsProcessorList([*chain, t.TypicalLogitsWarper(0.9), t.TopPLogitsWarper(0.9)])(ids, logits.clone())
    scores.softmax(-1)
    result.append([words, torch.cuda.max_memory_reserved()])
    del ids, logits, scores
    torch.cuda.empty_cache()
"""


def test_what_the_hf_variants_take_to_sample():
    for words, reserved in run_program(SAMPLING, program_environment([4096])):
        assert reserved <= sampling_bytes(words, 8192) <= 2 * reserved
