"""llama.cpp's plans, as users get them. tests/real_loaders/test_llama_cpp.py judges their sizes."""

import json

import pytest

import autosplit
from support.checkpoints.gguf_files import model_named, snapshot_of, write_gguf
from support.checkpoints.gguf_projectors import write_projector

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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "option"), [("llama-3-70b", "--gpu-layers"), ("qwen3-30b-a3b", "--cpu-moe")])
def test_the_host_is_offered_and_never_chosen(name, option, model, cli):
    command = ["plan", model(name), "--gpus", "8GB,6GB", "--context", "8k", "--json"]
    miss = cli(*command)
    assert (miss.status, miss.json["split"]) == (1, None)
    flags = next(remedy["flags"] for remedy in miss.json["remedies"] if option in remedy["flags"])
    offloaded = cli(*command, *flags).json
    assert offloaded["fits"] and offloaded["host_bytes"] > 2**32 and "System RAM keeps" in offloaded["warnings"][-1]
    assert cli(*command, option, int(flags[1]) + (1 if option == "--gpu-layers" else -1)).status == 1


def test_an_offload_beyond_the_ram_has_no_flags(model, cli, tmp_path):
    machine = cli("gpus", "--gpus", "3060", "--json").json | {"available_ram_bytes": 2**33}
    (file := tmp_path / "machine.json").write_text(json.dumps(machine))
    remedies = cli("plan", model("llama-3-70b"), "--gpus", file, "--context", "4k", "--json").json["remedies"]
    assert "GiB is available; 8.0 GiB is" in remedies[0]["description"] and not remedies[0]["flags"]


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


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("llama-3-8b", ["--mtp"], "has no prediction layers"),
        ("llama-3-8b", ["--vision"], "Name it with --mmproj"),
        ("llama-3-8b", ["--override-tensor", "exps"], "has to end in =CPU"),
        ("llama-3-8b", ["--override-tensor", "exps=CUDA2"], "a card that is not there"),
        ("llama-3-8b", ["--override-tensor", "(=CPU"], "no regular expression"),
        ("glm-4.7-flash", ["--cache", "q8_0/q4_0"], "only one type for keys and values"),
        ("kimi-linear-48b", ["--batch", "3"], "Use --chunk 513"),
        ("kimi-linear-48b", ["--cache", "q8_0"], "states values of 72 elements"),
        ("qwen3.5-27b", ["--assume", "llama-cpp=7880"], "qwen35 for build 7880"),
    ],
)
def test_settings_that_a_model_cannot_have(name, options, words, model, cli):
    result = cli("plan", model(name), *CARDS, *options)
    assert result.status == 2 and words in result.err


@pytest.mark.parametrize(
    ("typed", "keys", "values"),
    [("f16", "f16", "f16"), ("Q8_0/q4_0", "q8_0", "q4_0"), ("q8,q4", "q8_0", "q4_0"), ("bf16", "bf16", "bf16")],
)
def test_cache_types_as_people_type_them(typed, keys, values, model):
    flags = " ".join(autosplit.plan(model("llama-3-8b"), gpus="3090", cache=typed).flags)
    assert f"-ctk {keys} -ctv {values} " in flags


def test_pipelining_is_kept_until_the_context_needs_its_memory(model):
    options = {"gpus": "2x3090", "platform": "linux"}
    short = autosplit.plan(model("llama-3-70b"), context=4096, **options)
    longest = autosplit.plan(model("llama-3-70b"), context=short.memory_max_context, **options)
    assert "-ot" not in short.flags and not short.warnings
    assert longest.flags[-2:] == ["-ot", "no-pipelining=CPU"] and "prompts may be slower" in longest.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "option"), [("qwen3.5-122b-a10b", "cpu_moe"), ("llama-3-70b", "gpu_layers")])
def test_auto_offloads_no_more_than_any_whole_number(name, option, model):
    options = {"gpus": "3090,3060", "platform": "linux", "context": 16384, "ram": "64GB"}
    plan = autosplit.plan(model(name), **options, **{option: "auto"})
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(model(name), **options)
    flag = "--" + option.replace("_", "-")
    count = next(int(remedy.flags[1]) for remedy in miss.value.plan.remedies if flag in remedy.flags)
    assert 2**32 < plan.host_bytes <= autosplit.plan(model(name), **options, **{option: count}).host_bytes


def test_auto_offloads_nothing_that_fits(model):
    plan = autosplit.plan(model("qwen3-30b-a3b"), gpus="2x3090", context=8192, cpu_moe="auto", ram="64GB")
    assert plan.cpu_moe == 0 and not {"-ot", "-ncmoe"} & set(plan.flags)


@pytest.mark.slow
def test_auto_is_held_to_the_ram(model, cli):
    command = ["plan", model("qwen3.5-122b-a10b"), "--gpus", "3090,3060", "--context", "8k", "--cpu-moe", "auto"]
    miss, tight, roomy = (cli(*command, "--ram", ram, "--json").json for ram in ("32GB", "48GB", "64GB"))
    assert not miss["fits"] and "System RAM is short" in miss["problem"]
    assert tight["flags"][-2] == "--cache-ram" and "--ctx-checkpoints" not in tight["flags"]
    assert roomy["flags"] == tight["flags"][:-2]


@pytest.fixture
def with_projector(tmp_path):
    write_projector("qwen3.5", tmp_path / "mmproj-F16.gguf", 5120)
    return write_gguf(model_named("qwen3.5-27b-mtp"), tmp_path / "Qwen3.5-27B-Q4_K_M.gguf")


def test_a_projector_that_is_not_planned_is_named(with_projector):
    without = autosplit.plan(with_projector, gpus="3090,3060", context=8192)
    assert "(mmproj-F16.gguf), and is not planned" in without.warnings[0] and "--mmproj" not in without.flags
    plan = autosplit.plan(with_projector, gpus="3090,3060", context=8192, vision=True)
    assert not plan.warnings
    assert plan.flags[-4:] == ["--mmproj", str(with_projector.with_name("mmproj-F16.gguf")), "-mmdev", "CUDA1"]


def test_a_profile_keeps_the_companions(with_projector, cli):
    options = ["--gpus", "3090,3060", "--json"]
    saved = cli("plan", with_projector, "--mtp", "--vision", "--save", "p", *options).json
    assert saved["mtp"] and saved["vision"]
    assert cli("plan", "--profile", "p", *options).json["flags"] == saved["flags"]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "status"), [(5120, 0), (2048, 2)])
def test_a_projector_has_to_be_the_models_own(width, status, model, cli, tmp_path):
    projector = write_projector("qwen3-vl", tmp_path / "mmproj.gguf", width)
    assert cli("plan", model("qwen3-vl-32b"), *CARDS, "--mmproj", projector).status == status


@pytest.mark.slow
def test_auto_keeps_the_first_experts_of_a_hybrid_on_the_card(model):
    """With -ncmoe alone, the mask lands where the experts are copied to, and GPU 0 needs 582 MiB more."""
    options = {"gpus": "3090,3060", "platform": "linux", "context": 32768, "ram": "64GB"}
    plan = autosplit.plan(model("qwen3.5-122b-a10b"), cpu_moe="auto", **options)
    assert plan.override_tensor.startswith("blk.[0-3].ffn_.*_exps=CUDA0")
    plain = autosplit.plan(model("qwen3.5-122b-a10b"), cpu_moe=plan.cpu_moe, **options)
    assert plain.gpus[0].working_bytes - plan.gpus[0].working_bytes > 500 * 2**20


@pytest.mark.slow
def test_a_profile_keeps_auto_and_what_it_chose(model, cli):
    small = ["--gpus", "3060,8GB", "--json"]
    saved = cli("plan", model("qwen3.5-35b-a3b"), "--cpu-moe", "auto", "--context", "32k", "--save", "p", *small).json
    assert saved["cpu_moe"] and saved["override_tensor"]
    for command in ("plan", "check"):
        again = cli(command, "--profile", "p", *small).json
        assert again["flags"] == saved["flags"] and not any("Since the profile" in each for each in again["warnings"])
    assert cli("plan", "--profile", "p", "--context", "128k", *small).json["host_bytes"] > saved["host_bytes"]
    roomy = cli("plan", "--profile", "p", "--gpus", "2x3090", "--json").json
    assert (roomy["cpu_moe"], roomy["override_tensor"]) == (0, None)
    assert not cli("plan", "--profile", "p", "--cpu-moe", "0", *small).json["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "ram"), [("3060", "16GB"), ("3090,3060", "8GB"), ("3090,3060", "40GB")])
def test_remedies_and_the_longest_context_hold_in_the_ram_too(cards, ram, model, cli):
    command = ["plan", model("glm-4.5-air"), "--gpus", cards, "--cpu-moe", "auto", "--ram", ram, "--json"]
    miss = cli(*command, "--context", "128k").json
    assert not miss["fits"] and miss["remedies"]
    assert bool(miss["max_context"]) == (ram == "40GB")
    changes = [remedy["flags"] for remedy in miss["remedies"] if remedy["flags"]]
    for flags in [*changes, *([["--context", miss["max_context"]]] if miss["max_context"] else [])]:
        assert cli(*command, "--context", "128k", *flags).json["fits"], flags


def test_auto_needs_more_than_a_split(model, cli):
    command = [model("llama-3-70b"), "--gpus", "3090,3060", "--gpu-layers", "auto", "--context", "8k"]
    assert "Take the plan's flags" in cli("plan", *command, "--print", "split").err
    assert "-ngl " in cli("check", *command, "--tensor-split", "2,1").out


def test_a_draft_without_image_positions(with_projector, model):
    draft = model("llama-3.2-1b", vocabulary=248320)
    plan = autosplit.plan(with_projector, gpus="2x3090", context=8192, vision=True, draft=draft)
    assert any("will fail every request with an image" in warning for warning in plan.warnings)
