"""llama.cpp's plans, as users get them. tests/real_loaders/test_llama_cpp.py judges their sizes."""

import json

import pytest

import autosplit
from support.checkpoints.gguf_files import snapshot_of

CARDS = ["--gpus", "2x3090", "--platform", "linux"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return lambda name, **changes: snapshot_of(name, tmp_path_factory.mktemp("gguf") / "m.json", **changes)


def test_layers_split_and_context_come_together(model, cli):
    path, options = model("llama-3-70b"), [*CARDS, "--context", "8k", "--cache", "Q8"]
    plan = cli("plan", path, *options, "--json").json
    assert sum(map(int, plan["split"].split(","))) == plan["gpu_layers"] == 81
    flags = f"-ngl 81 -ts {plan['split']} -c 8192 -ctk q8_0 -ctv q8_0 -ub 512 -fa on -np 1"
    assert cli("plan", path, *options, "--print", "flags").out.strip() == flags
    assert cli("check", path, *options, "-ts", plan["split"]).status == 0
    assert cli("check", path, *options, "-ts", "2/1").status == 1


@pytest.mark.parametrize(("split", "layers"), [("1,1", [17, 15]), ("3,1", [25, 7]), ("0,1", [0, 32]), ("1", [32, 0])])
def test_shares_round_up(split, layers, model):
    assert [
        gpu.layers for gpu in autosplit.check(model("llama-3-8b"), split, gpus="2x3090", context=512).gpus
    ] == layers


@pytest.mark.parametrize(("name", "option"), [("llama-3-70b", "--gpu-layers"), ("qwen3-30b-a3b", "--cpu-moe")])
def test_the_host_is_offered_and_never_chosen(name, option, model, cli):
    command = ["plan", model(name), "--gpus", "8GB,6GB", "--context", "8k", "--json"]
    miss = cli(*command)
    assert (miss.status, miss.json["split"]) == (1, None)
    flags = next(remedy["flags"] for remedy in miss.json["remedies"] if option in remedy["flags"])
    offloaded = cli(*command, *flags).json
    assert offloaded["fits"] and offloaded["host_bytes"] > 2**32 and "The host keeps" in offloaded["warnings"][-1]
    assert cli(*command, option, int(flags[1]) + (1 if option == "--gpu-layers" else -1)).status == 1


def test_an_offload_beyond_the_ram_has_no_flags(model, cli, tmp_path):
    machine = cli("gpus", "--gpus", "3060", "--json").json | {"available_ram_bytes": 2**33}
    (file := tmp_path / "machine.json").write_text(json.dumps(machine))
    remedies = cli("plan", model("llama-3-70b"), "--gpus", file, "--context", "4k", "--json").json["remedies"]
    assert "of RAM is available; 8.0 GiB is" in remedies[0]["description"] and not remedies[0]["flags"]


def test_a_profile_keeps_the_offload(model, cli):
    saved = cli("plan", model("mixtral-8x7b"), "--gpus", "3060,3070", "--cpu-moe", 20, "--save", "p", "--json").json
    assert cli("plan", "--profile", "p", "--gpus", "3060,3070", "--json").json["flags"] == saved["flags"]
    assert saved["flags"][-2:] == ["-ncmoe", "20"]


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"architecture": "falcon"}, [], "does not calculate the architecture falcon"),
        ({}, ["--cache", "q8_0", "--no-flash-attn"], "needs flash attention"),
        ({}, ["--cache", "q6"], "or two of them for keys and values"),
        ({}, ["--cpu-moe", "all"], "has no experts"),
        ({}, ["--gpu-layers", "half"], "a number of layers"),
        ({}, ["--loader", "exllamav2"], "Use --loader llama.cpp"),
    ],
)
def test_refusals(changes, options, words, model, cli):
    result = cli("plan", model("llama-3-8b", **changes), *CARDS, *options)
    assert result.status == 2 and words in result.err
