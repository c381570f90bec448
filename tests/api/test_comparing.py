"""`compare`, and the options with which `plan` gets one of its choices."""

import shlex
import shutil

import pytest

import autosplit
from support.checkpoints import write_snapshot_of
from support.checkpoints.gguf_files import TINY, snapshot_of, write_gguf
from tests.manual import ROOT

QWEN = ROOT / "configs/models/qwen3.5-27b"
CARDS = {"gpus": "3060,3090", "platform": "linux"}
FLAGS = ["--gpus", "3060,3090", "--platform", "linux"]


def assert_plan_gives_each(place, choices, **options):
    for choice in choices:
        plan = autosplit.plan(place, **options | choice.options)
        used = [gpu.index for gpu in plan.gpus if gpu.layers or "head" in gpu.contents]
        assert (plan.split, plan.cache, plan.host_bytes) == (choice.split, choice.cache, choice.host_bytes)
        assert (plan.max_context, plan.tokens_per_second) == (choice.max_context, choice.tokens_per_second)
        assert sorted(used) == choice.cards_used


def test_each_choice_is_what_plan_gives_with_its_flags():
    result = autosplit.compare(QWEN, quant="q6_k", **CARDS)
    assert [(each.cache, each.only_gpu) for each in result] == [
        (cache, card) for cache in ("fp16", "q8_0", "q4_0") for card in (1, None)
    ]
    assert_plan_gives_each(QWEN, result, **CARDS)
    alone, both = result.choices[:2]
    assert alone.cards_used == [1] and alone.max_context < both.max_context
    assert alone.tokens_per_second > both.tokens_per_second


def test_what_does_not_fit_on_the_cards_goes_to_ram(tmp_path):
    model = snapshot_of("qwen3-30b-a3b", tmp_path / "m.json")
    options = {"gpus": "2x3070", "context": 16384, "cache": "q8_0"}
    (choice,) = autosplit.compare(model, **options)
    assert choice.offloads and choice.host_bytes > 2**32
    assert_plan_gives_each(model, [choice], **options)
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.plan(model, cpu_moe=choice.options["cpu_moe"] - 1, **options)
    assert not autosplit.compare(model, ram="2GB", **options).choices


@pytest.mark.parametrize("form", ["exl2", "exl3"])
def test_a_folder_of_bitrates(form, tmp_path):
    for bits in ("8.0", "4.25"):
        write_snapshot_of(f"llama-3.1-8b@8 {form} --bits {bits}", tmp_path / f"Llama-3.1-{bits}bpw.json")
    options = {"gpus": "3GB,4GB", "cache": "q8", "flash_attn": True}
    result = autosplit.compare(tmp_path, **options)
    assert [each.quant for each in result] == ["4.25bpw", "4.25bpw", "8.0bpw", "8.0bpw"]
    assert_plan_gives_each(tmp_path, [each for each in result if each.fits][::2], **options)


@pytest.mark.slow
def test_the_table_and_its_example(cli):
    result = cli("compare", QWEN, *FLAGS, "--context", "200k")
    table, _, example = result.out.partition("To get the settings")
    assert result.status == 0 and max(map(len, table.splitlines())) <= 80
    assert "RTX 3090 alone" in table and "Both cards" in table
    command = example.replace("\\\n", "").partition("autosplit ")[2].splitlines()[0]
    plan = cli(*shlex.split(command), "--json").json
    assert plan["fits"] and plan["context"] == 204800


def test_a_context_keeps_the_choices_that_reach_it(cli):
    words = ["compare", QWEN, *FLAGS, "--quant", "Q4_K_M", "--json"]
    every, some = cli(*words).json["choices"], cli(*words, "--context", "200k").json["choices"]
    reaching = [(each["cache"], each["only_gpu"]) for each in every if each["max_context"] >= 204800]
    assert [(each["cache"], each["only_gpu"]) for each in some] == reaching and len(some) < len(every)


def test_when_no_choice_reaches_it(cli, snapshot):
    result = cli("compare", snapshot("llama-3.1-8b exl2"), "--gpus", "8GB", "--context", "128k", "--cache", "fp16")
    assert result.status == 1 and "No choice reaches 131,072 tokens. The longest on the cards is" in result.words


def test_the_widest_table(cli, tmp_path):
    for name in ("a" * 70, "b" * 70):
        snapshot_of("qwen3-30b-a3b", tmp_path / f"{name}.json", context=2**20)
    result = cli("compare", tmp_path, "--gpus", "RTX PRO 6000 Blackwell,3060", "--cpu-moe", "2", "--cache", "q4_0")
    assert "1,048,576" in result.out
    assert max(map(len, result.out.partition("To get the settings")[0].splitlines())) <= 80


def test_a_damaged_quant_is_named_and_the_others_are_compared(cli, tmp_path):
    write_gguf(TINY, tmp_path / "m-Q4_K_M.gguf")
    (tmp_path / "m-Q8_0.gguf").write_bytes(b"GGUF")
    result = cli("compare", tmp_path, "--gpus", "3060")
    assert result.status == 0 and "Q4_K_M" in result.out and "warning: Q8_0: " in result.err


def test_unfinished_downloads_are_named(tmp_path):
    shutil.copy(QWEN / "Qwen3.5-27B-Q3_K_M.json", tmp_path / "m-Q3_K_M.json")
    (tmp_path / "m-Q6_K.json").write_bytes((QWEN / "Qwen3.5-27B-Q6_K.json").read_bytes()[:5000])
    (tmp_path / "m-4.0bpw").mkdir()
    (tmp_path / "m-4.0bpw/config.json").write_text("{}")
    (tmp_path / "notes.json").write_text("{")
    result = autosplit.compare(tmp_path, gpus="3090", platform="linux", cache="fp16")
    assert [choice.quant for choice in result] == ["Q3_K_M"]
    assert [warning.partition(":")[0] for warning in result.warnings] == ["4.0bpw", "Q6_K"]


def test_quants_whose_names_end_alike_can_each_be_picked(tmp_path):
    for name in ("m-Q4_K_M", "m-i1-Q4_K_M", "m-UD-Q6_K", "m-i1-Q6_K"):
        write_gguf(TINY, tmp_path / f"{name}.gguf")
    choices = autosplit.compare(tmp_path, gpus="3060", cache="fp16")
    assert [autosplit.plan(tmp_path, gpus="3060", **each.options).model for each in choices] == [
        f"m-{each.quant}" for each in choices
    ]
    with pytest.raises(autosplit.AutosplitError, match="--quant Q6_K could mean"):
        autosplit.plan(tmp_path, gpus="3060", quant="Q6_K")
    with pytest.raises(autosplit.AutosplitError, match=r"has no quant Q2_K\. It has .*UD-Q6_K"):
        autosplit.plan(tmp_path, gpus="3060", quant="Q2_K")


def test_folders_of_safetensors(tmp_path, folder):
    for bits in ("3.0", "6.0"):
        shutil.copytree(folder(f"tiny exl3 --bits {bits}"), tmp_path / "place" / f"{bits}bpw")
    choices = autosplit.compare(tmp_path / "place", gpus="3060", cache="fp16")
    assert [autosplit.plan(tmp_path / "place", gpus="3060", **each.options).model for each in choices] == [
        "3.0bpw",
        "6.0bpw",
    ]


def test_only_one_card(cli):
    words = ["plan", QWEN, "--quant", "Q4_K_M", *FLAGS, "--only-gpu"]
    miss = cli(*words, "1", "--context", "200k", "--json").json
    assert "GPU 1 (RTX 3090) is short by" in miss["problem"] and "GPU 0" not in miss["problem"]
    assert any("Leave --only-gpu out" in each["description"] for each in miss["remedies"])
    assert "there is no GPU 2" in cli(*words, "2").err
    assert "one card's number" in cli(*words, "0,1").err
    assert "Leave --only-gpu out" in cli("check", *words[1:], "1", "--gpu-split", "1,1").err


def test_one_card_that_is_not_the_first_can_offload():
    plan = autosplit.plan(QWEN, quant="Q8_0", only_gpu=1, gpu_layers="auto", context=8192, **CARDS)
    assert plan.gpus[0].contents == "work for RAM" and 0 < plan.gpu_layers < 65
    (choice,) = autosplit.compare(QWEN, quant="Q8_0", only_gpu=1, cache="fp16", **CARDS)
    assert choice.offloads and choice.cards_used == [1]


def test_a_profile_keeps_the_one_card():
    autosplit.save_profile("p", autosplit.plan(QWEN, quant="Q4_K_M", gpus="2x3090", only_gpu=1, context="32k"))
    assert autosplit.plan(profile="p", gpus="2x3090", context="16k").split == "0,65"


def test_plan_says_how_to_pick_one_of_several(cli):
    assert "--quant picks one" in cli("plan", QWEN, *FLAGS).err


@pytest.fixture
def large(tmp_path):
    """With a part in system RAM, some points of its prompt need more than the last."""
    return snapshot_of("llama-3-70b", tmp_path / "m.json")


def test_all_choices_learn_of_a_closer_look_at_one(large):
    options = {"gpus": "3080,4060", "platform": "linux", "gpu_layers": 11, "cache": "fp16", "context": 69376}
    (choice,) = autosplit.compare(large, **options)
    assert autosplit.check(large, choice.split, **options).fits


def test_the_longest_context_gets_a_closer_look_too(large):
    options = {"gpus": "3090,3060", "platform": "linux", "gpu_layers": 43}
    plan = autosplit.plan(large, context=4096, **options)
    assert autosplit.check(large, plan.max_context_split, context=plan.max_context, **options).fits


def test_an_offload_that_was_given_stays(large):
    assert not autosplit.compare(large, gpus="3090", gpu_layers=70, cache="fp16").fits
    assert not autosplit.compare(large, gpus="3090", gpu_layers=20, cache="fp16", ram="8GB").fits


@pytest.mark.parametrize("name", ["q4_k_m", " Q4_K_M ", "Qwen3.5-27B-Q4_K_M", "Qwen3.5-27B-Q4_K_M.json"])
def test_names_of_a_quant(name):
    assert autosplit.plan(QWEN, quant=name, context=2048, **CARDS).model == "Qwen3.5-27B-Q4_K_M"
