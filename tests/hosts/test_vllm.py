"""`autosplit run -- vllm serve`: what people type, and the command that comes of it."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

import autosplit
from autosplit.hosts import launch
from support.checkpoints import headers_of, write_snapshot_of

QWEN, HYBRID = "qwen3-32b awq", "qwen3.5-27b+mtp ct-int"


@pytest.fixture
def serve(cli, monkeypatch, snapshot):
    started = []
    monkeypatch.setattr(launch, "_find", str)
    monkeypatch.setattr(launch, "_start", lambda program, *rest: started.append(rest) or 0)

    def run(recipe, *words, ours=(), program=("vllm", "serve"), gpus="4090,4080"):
        model = [snapshot(recipe)] if recipe else []
        result = cli("run", "--gpus", gpus, "--platform", "linux", *ours, "--", *program, *model, *words)
        command, env = started.pop() if started else ([], {})
        flags = " ".join(command[len(program) + len(model) :])
        return SimpleNamespace(**vars(result), flags=flags, partition=env.get("VLLM_PP_LAYER_PARTITION"))

    return run


def cache_in(result):
    return int(re.search(r"at least ([\d,]+)", result.err)[1].replace(",", ""))


def test_auto_becomes_the_plan(serve, snapshot):
    plan = autosplit.plan(snapshot(QWEN), loader="vllm", gpus="4090,4080", platform="linux")
    result = serve(QWEN, "--port", "9000", "--gpu-split", "auto", "--served-model-name", "a", "b")
    assert result.flags == " ".join(["--port 9000 --served-model-name a b", *plan.flags])
    assert result.partition == plan.split and cache_in(result) == plan.cache_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--max-model-len 32k", "--max-model-len 32000 "),
        ("--max_model_len=32K", "--max-model-len 32768 "),
        ("--max-model-le 4096 --max-model-len -1", "^--pipe.* --max-model-len auto "),
        ("-pp 3", "^--pipeline-parallel-size 2 "),
        ("--enforce-eager --max-num-seqs 4", "^--enforce-eager --max-num-seqs 4 --pipe.* 2048$"),
        ("--kv-cache-dtype fp8_e5m2", "^--kv-cache-dtype fp8_e5m2 --pipe.* 256$"),
        ("-tp 1 --cpu-offload-gb 0 -q awq_marlin", "^-tp 1 --cpu-offload-gb 0 -q awq_marlin --pipe"),
    ],
)
def test_the_commands_own_settings(typed, expected, serve):
    assert re.search(expected, serve(QWEN, "--gpu_split=auto", *typed.split()).flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "has_more_cache"),
    [
        ("--language-model-only", True),
        ('--limit-mm-per-prompt {"image":0,"video":0}', True),
        ("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video=0", True),
        ('--mm-processor-kwargs {"max_pixels":500000}', True),
        ("--kv-cache-dtype fp8", True),
        ("--no-enable-prefix-caching", True),
        ("--gpu-memory-utilization 0.85", False),
        ("--max-num-seqs 128", False),
        ("--spec-method mtp --spec-tokens 3", False),
        ("--max-num-batched-tokens 8K", False),
        ('-sc {"method":"qwen3_next_mtp","num_speculative_tokens":1}', False),
        ("--speculative-config.method mtp --speculative-config.num_speculative_tokens 3", False),
    ],
)
def test_settings_that_change_the_cache(typed, has_more_cache, serve):
    usual, changed = (serve(HYBRID, "--gpu-split", "auto", *words) for words in ([], typed.split()))
    assert "--language-model-only" not in usual.flags
    assert cache_in(changed) > cache_in(usual) if has_more_cache else cache_in(changed) < cache_in(usual)


def test_a_config_file_lies_beneath_the_command(serve, snapshot, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(f"model: '{snapshot(QWEN)}'\nmax_model_len: 8192\nmax-num-seqs: 8\n")
    result = serve(None, "--config", file, "--gpu-split", "auto")
    assert "--max-model-len 8192" in result.flags and "--max-num-seqs" not in result.flags
    assert "--max-model-len 4096" in serve(None, "--max-model-len=4096", "--config", file, "--gpu-split=auto").flags


def test_the_older_entry_point(serve, snapshot):
    program = (sys.executable, "-m", "vllm.entrypoints.openai.api_server")
    assert serve(None, "--model", snapshot(QWEN), "--gpu-split", "auto", program=program).partition


def test_a_miss_is_refused_in_vllms_words(serve):
    words = ["--gpu-split", "auto", "--max-model-len", "40K"]
    result = serve(QWEN, *words, gpus="4090,4060")
    assert result.status == 1 and not result.flags
    assert "--kv-cache-dtype fp8" in result.err and re.search(r"--max-model-len \d+", result.err)
    assert "--max-model-len auto" in serve(QWEN, *words, gpus="4090,4060", ours=["--fit-context"]).flags


def test_numbers_are_used_and_judged(serve):
    good, bad = serve(QWEN, "--gpu-split", "38,26"), serve(QWEN, "--gpu-split", "10,54", "--max-model-len", "8K")
    assert (good.partition, bad.partition) == ("38,26", "10,54")
    assert "will not fit" in bad.err and "will not fit" not in good.err


@pytest.mark.slow
def test_a_profile_brings_its_model_and_settings(serve, snapshot):
    plan = autosplit.plan(snapshot(HYBRID), gpus="4090,4080", platform="linux", context=9000, cache="fp8")
    autosplit.save_profile("daily", plan)
    result = serve(None, "--gpu-split", "profile:daily")
    assert result.flags == " ".join([str(snapshot(HYBRID)), *plan.flags]) and result.partition == plan.split


def test_a_reserve_fixes_the_cache_and_lowers_the_check_at_the_start(serve):
    result = serve(QWEN, "--gpu-split", "auto", "--gpu-memory-utilization=0.97", ours=["--reserve", "1GB"])
    assert re.search(r"--num-gpu-blocks-override \d+ --gpu-memory-utilization 0.8\d$", result.flags)
    assert "0.97" not in result.flags


def test_the_model_need_not_come_first(serve, snapshot):
    assert serve(None, "--host", "127.0.0.1", snapshot(QWEN), "--gpu-split", "auto").partition


def test_overrides_of_the_config_count(serve):
    yarn = '{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
    result = serve(QWEN, "--gpu-split", "auto", "--max-model-len", "48K", "--hf-overrides", yarn)
    overrides = json.loads(result.flags.partition("--hf-overrides")[2])
    assert overrides == json.loads(yarn) | {"max_position_embeddings": 131072}


def test_a_checkpoint_with_cache_scales(serve, tmp_path):
    scales = headers_of("tiny nvfp4").config["quantization_config"] | {"kv_cache_scheme": {"num_bits": 8}}
    model = write_snapshot_of("qwen3-32b nvfp4", tmp_path / "model.json", quantization_config=scales)
    assert "--kv-cache-dtype fp8" in serve(None, model, "--gpu-split", "auto").flags
    on_ampere = serve(None, model, "--gpu-split", "auto", "--dtype", "half", gpus="2x3090")
    assert "--kv-cache-dtype float16" in on_ampere.flags and "It gets 16 bits" in on_ampere.err
    autosplit.save_profile("plain", autosplit.plan(model, gpus="4090,4080", platform="linux"))
    assert "--kv-cache-dtype bfloat16" in serve(None, "--gpu-split", "profile:plain").flags
    assert serve(None, "--gpu-split", "profile:plain", "-dp", "2").status == 2


@pytest.mark.parametrize(
    "typed",
    [
        "-dp 2",
        "--cpu-offload-gb 4",
        '--speculative-config {"method":"ngram"}',
        "--kv-cache-dtype nvfp4",
        "--device-ids 1,0",
        "--no-enable-chunked-prefill",
        "--spec-model other",
    ],
)
def test_what_is_not_planned_is_left_to_vllm(typed, serve):
    result = serve(QWEN, "--gpu-split", "auto", *typed.split())
    assert result.flags == typed and result.partition is None and "left to the host" in result.err


def test_what_is_not_sized_is_named(serve):
    result = serve(QWEN, "--gpu-split", "auto", "--enable-lora", "-cc.mode=0")
    assert result.partition and "--enable-lora and --compilation-config would change" in result.err


def test_without_a_split_nothing_changes(serve):
    result = serve(QWEN, "--port", "1")
    assert result.flags == "--port 1" and "Add --gpu-split auto" in result.err


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("--gpu-split", "needs a value"),
        ("--gpu-split atuo", "number of layers in each stage"),
        ("--gpu-split auto --max-model-len lots", "takes a whole number"),
        ("--gpu-split auto --gpu-memory-utilization 90%", "takes a number"),
        ("--gpu-split auto --gpu-memory-utilization 90", "between 0 and 1"),
        ("--gpu-split auto --max-model-len 64K", "Lower --max-model-len."),
        ("--gpu-split auto -sc {method:mtp}", "takes a JSON object"),
        ("--gpu-split auto --config missing.yaml", "missing.yaml"),
    ],
)
def test_mistakes(typed, words, serve):
    result = serve(QWEN, *typed.split())
    assert result.status == 2 and words in result.err and not result.flags


@pytest.mark.slow
def test_tensor_parallelism_takes_the_first_cards(serve):
    result = serve(QWEN, "-tp", "2", "--gpu-split", "auto", gpus="4090,4080,4060")
    assert result.flags.startswith("-tp 2 --max-model-len auto") and result.partition is None
    assert "50% of each layer on GPU 1" in result.err
    miss = serve(QWEN, "-tp", "2", "--gpu-split", "auto", "--max-model-len", "16K", gpus="4090,4070")
    assert miss.status == 1 and "generates more slowly: -tp 1" in miss.err
    assert "left to the host" in serve(QWEN, "-tp", "2", "-pp", "2", "--gpu-split", "auto", gpus="4x4090").err
