"""autosplit.load, the manual way, and the printed program."""

import json
import shutil
import subprocess

import pytest

from support.checkpoints import GUANACO, write_folder
from support.rig.harness import HOME, PYTHON, program_environment, run_command, run_program
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
EQUAL = {"cards": [24576, 24576]}
REVERSED = {"cards": [16384, 32768], "name": ["Small", "Large"], "cuda_order": [1, 0]}
FILL = """
import torch
model.forward(torch.ones((1, cache.max_seq_len - 1), dtype=torch.long), cache, preprocess_only=True)
model.forward(torch.ones((1, 1), dtype=torch.long), cache)
devices = [state.device.index for state in cache.key_states]
result = {"context": cache.current_seq_len, "layers": [devices.count(0), devices.count(1)]}
"""
# Takes memory as another program would: outside PyTorch, and after the plan was made.
INTRUDER = """
import ctypes, torch, autosplit
def intrude(card, mib):
    with torch.cuda.device(card):
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib << 20)) == 0
def at_each_start(*intrusions):
    left, last = list(intrusions), [10**9]
    def progress(done, total):
        if done < last[0]:
            starts.append(done)
            if left:
                intrude(*left.pop(0))
        last[0] = done
    return progress
starts = []
"""


@pytest.mark.parametrize("machine", sample([EQUAL, REVERSED], 1), ids=["2x24GB", "reversed"])
@pytest.mark.parametrize(
    ("recipe", "loader"),
    sample([(GUANACO, "exllama"), (GUANACO, "exllamav2"), ("llama-3.3-70b exl2 --bits 4.65", "exllamav2")], 0, 2),
)
def test_load_and_the_snippet_run_at_full_context(recipe, loader, machine, folder):
    model, environment = folder(recipe), program_environment(**machine)
    command = ["plan", model, "--loader", loader, "--python", PYTHON]
    plan = json.loads(run_command(environment, *command, "--json").stdout)
    expected = {"context": plan["max_context"], "layers": [gpu["layers"] for gpu in plan["gpus"]]}
    assert all(expected["layers"]) and (machine is EQUAL or plan["gpus"][0]["name"] == "Large")

    program = f"import autosplit\nloaded = autosplit.load({str(model)!r}, loader={loader!r})\n"
    assert run_program(program + "model, cache = loaded.model, loaded.cache" + FILL, environment) == expected
    snippet = run_command(environment, *command, "--print", "python").stdout
    assert "autosplit" not in snippet.replace(str(model), "")
    assert run_program(snippet + FILL, environment, with_autosplit=False) == expected


def test_a_checkout_of_exllama_imported_as_model(folder, tmp_path):
    """The repository has the package's files at its top level, importing each other plainly."""
    (package,) = HOME.glob("lib/*/site-packages/exllama")
    checkout = shutil.copytree(package, tmp_path / "checkout", ignore=shutil.ignore_patterns("__*"))
    (checkout / "model.py").write_text((package / "model.py").read_text().replace("from . import", "import"))
    program = f"""
import sys; sys.modules["exllama"] = None
import autosplit
loaded = autosplit.load({str(folder("llama-7b gptq"))!r}, loader="exllama")
names = {{}}
exec(loaded.plan.to_python(), names)
result = [type(each).__module__ for each in (loaded.model, loaded.cache, names["model"])]
"""
    assert run_program(program, program_environment([24576]), cwd=checkout) == ["model"] * 3


def test_the_manual_way_and_its_mistakes(folder):
    program = f"""
import logging, os, autosplit
from exllamav2 import ExLlamaV2, ExLlamaV2Config
import exllama.model
logged = []
logging.getLogger("autosplit").addFilter(lambda record: logged.append(record.getMessage()))
logging.getLogger("autosplit").setLevel("INFO")
path = {str(folder("llama-3.1-8b exl2 --bits 5"))!r}
def failure(action):
    try:
        action()
    except autosplit.AutosplitError as error:
        return str(error)
def build(plan, **changes):
    config = ExLlamaV2Config(path)
    plan.configure(config)
    vars(config).update(changes)
    model = ExLlamaV2(config)
    model.load(**plan.load_kwargs)
    plan.finish(model)
    return model
options = dict(context=8192, batch=2, chunk=1024, cache="q4", strategy="spread", peer_fix=False)
plan = autosplit.plan(path, **options)
cache = plan.make_cache(build(plan))
result = dict(cache=[type(cache).__name__, cache.batch_size, cache.max_seq_len], logged=" ".join(logged))
result["moved"] = failure(lambda: build(plan, max_seq_len=1024))
result["flash"] = failure(lambda: build(autosplit.plan(path, flash_attn=True, **options)))
result["other loader"] = failure(lambda: plan.configure(object()))
os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"
result["late"] = failure(lambda: build(autosplit.plan(path, **options)))
"""
    result = run_program(program, program_environment([24576, 24576]))
    assert result["cache"] == ["ExLlamaV2Cache_Q4", 2, 8192] and "max_input_len=1024" in result["logged"]
    assert "config.max_seq_len is 1024, not 8192" in result["moved"]
    assert "flash attention" in result["flash"] and "ExLlamaV2Config" in result["other loader"]
    assert "too late" in result["late"] and "CUDA_VISIBLE_DEVICES=GPU-02" in result["late"]


@pytest.mark.parametrize("loader", ["exllama", "exllamav2"])
def test_the_tokenizer(loader, tmp_path):
    model = write_folder("tiny gptq", tmp_path / 'it\'s a "model" é')
    train = f"""
import sentencepiece
with open({str(model / "tokenizer.model")!r}, "wb") as file:
    words = iter(["the first load is the right load"] * 9)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=words, model_writer=file, vocab_size=300,
        hard_vocab_limit=False, byte_fallback=True)
import tokenizers
pairs = tokenizers.ByteLevelBPETokenizer()
pairs.train_from_iterator(["the first load is the right load"], special_tokens=["<unk>", "<s>", "</s>"])
pairs.save({str(model / "tokenizer.json")!r})
"""
    subprocess.run([PYTHON, "-c", train], check=True, capture_output=True)
    program = f"""
import autosplit
loaded = autosplit.load({str(model)!r}, loader={loader!r})
names = {{}}
exec(loaded.plan.to_python(), names)
result = [each.decode(each.encode("the right load")[0]) for each in (loaded.tokenizer, names["tokenizer"])]
"""
    assert run_program(program, program_environment([8192])) == ["the right load"] * 2


@pytest.mark.parametrize("loader", ["exllama", "exllamav2"])
def test_memory_taken_during_the_load_leads_to_one_new_plan(loader, folder):
    program = f"""{INTRUDER}
options = dict(loader={loader!r}, context=2048, peer_fix=True)
first = autosplit.plan({str(folder(GUANACO))!r}, **options)
loaded = autosplit.load({str(folder(GUANACO))!r}, progress=at_each_start((0, 6000)), **options)
model, cache = loaded.model, loaded.cache
{FILL}
result |= dict(starts=len(starts), first=first.gpus[0].layers)
"""
    result = run_program(program, program_environment([24576, 24576]))
    assert (result["starts"], result["context"]) == (2, 2048) and result["layers"][0] < result["first"]


@pytest.mark.parametrize(
    ("loader", "intrusions", "starts"),
    [("exllama", [(0, 14000)], 1), ("exllamav2", [(0, 14000)], 1), ("exllamav2", [(0, 6000), (1, 6000)], 2)],
)
def test_otherwise_it_raises_and_holds_nothing(loader, intrusions, starts, folder):
    program = f"""{INTRUDER}
try:
    autosplit.load({str(folder(GUANACO))!r}, loader={loader!r}, context=2048, peer_fix=True,
        progress=at_each_start(*{intrusions}))
except autosplit.DoesNotFit as miss:
    held = [torch.cuda.memory_reserved(card) for card in (0, 1)]
    result = dict(text=str(miss), context=miss.plan.context, remedies=len(miss.remedies), held=held, starts=len(starts))
"""
    result = run_program(program, program_environment([24576, 24576]))
    assert (result["held"], result["context"], result["starts"]) == ([0, 0], 2048, starts)
    assert "(Virtual GPU) is short by" in result["text"] and result["remedies"]


def test_a_context_that_autosplit_chose_may_be_lowered(folder):
    program = f"""{INTRUDER}
path = {str(folder("llama-3.1-8b exl2 --bits 5"))!r}
first = autosplit.plan(path)
loaded = autosplit.load(path, progress=at_each_start((0, 1500)))
model, cache = loaded.model, loaded.cache
{FILL}
result["first"] = first.context
"""
    result = run_program(program, program_environment([8192]))
    assert 2048 <= result["context"] < result["first"]


@pytest.mark.parametrize("pid_is_known", [True, False], ids=["Linux", "as on Windows"])
def test_an_open_context_is_not_charged_twice(pid_is_known, folder):
    program = f"""
import os, torch, autosplit
path = {str(folder("tiny gptq"))!r}
before = autosplit.plan(path).gpus[0].headroom_bytes
torch.cuda.mem_get_info(0)
if not {pid_is_known}:
    os.getpid = lambda: 1
result = (before - autosplit.load(path).plan.gpus[0].headroom_bytes) >> 20
"""
    assert run_program(program, program_environment([8192])) == (0 if pid_is_known else 300 - 152)
