"""Plans for vLLM. The figures that are named as vLLM's own come from real runs on virtual cards."""

import json
import shlex
from dataclasses import replace

import pytest

import autosplit
from autosplit.api.request import read_request
from autosplit.hardware import find_machine, nvml
from autosplit.hardware.measurements import Measurements
from autosplit.profiler.model import describe_model
from support.checkpoints import description, headers_of, write_folder, write_snapshot_of

MIB = 2**20
RIG = {"loader": "vllm", "overhead": "300MB", "platform": "linux"}
QWEN = "qwen3-32b awq"


def fp32_states(recipe):
    return {"text_config": description(recipe.split()[0])["config"]["text_config"] | {"mamba_ssm_dtype": "float32"}}


@pytest.mark.parametrize(
    ("recipe", "cards", "split", "options", "found"),
    [
        (QWEN, "24576MB,12288MB", "46,18", {"enforce_eager": True}, 51_200),
        (QWEN, "24576MB,12288MB", "43,21", {"enforce_eager": True, "context": 8192}, 35_840),
        (QWEN, "24576MB,12288MB", "46,18", {}, 48_128),
        ("qwen3.5-27b ct-int", "24576MB,12288MB", "46,18", {"context": 150_000}, 166_364),
    ],
)
def test_the_estimate_is_just_below_what_vllm_found(recipe, cards, split, options, found, tmp_path):
    model = write_snapshot_of(recipe, tmp_path / "model.json", **(fp32_states(recipe) if "3.5" in recipe else {}))
    assert 0.9 * found < autosplit.check(model, split, gpus=cards, **RIG, **options).cache_tokens <= found


@pytest.mark.parametrize(
    ("recipe", "options", "context", "blocks", "tokens"),
    [
        ("qwen3.5-27b@8 ct-int", {}, 262_144, 2507, 1_104_529),
        ("gemma-4-31b@12 awq", {}, 262_144, 4612, 462_689),
        ("gemma-4-31b@12 awq", {"vision": True}, 262_144, 4520, 435_942),
        ("gemma-4-12b@12 ct-fp8", {}, 262_144, 11_148, 1_839_132),
    ],
)
def test_blocks_become_tokens_as_in_vllms_log(recipe, options, context, blocks, tokens, snapshot):
    request = read_request(snapshot(recipe), {"gpus": "3090,3060", **RIG, **options})
    settings = request.loader.settings(request.settings_at(context), {"cache_tokens": tokens})
    assert request.loader.cost_models(settings)[0].blocks_in_pipeline == blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "cards"),
    [("qwen3-32b@24 awq", "12GB,8GB"), ("qwen3.5-27b@16 ct-int", "8GB,12GB"), ("gemma-4-31b@18 awq", "16GB,12GB")],
)
def test_no_partition_or_order_has_a_larger_cache(recipe, cards, snapshot):
    options, largest = {**RIG, "context": 4096}, 0
    plan = autosplit.plan(snapshot(recipe), gpus=cards, **options)
    layers = sum(gpu.layers for gpu in plan.gpus)
    for order in (cards.split(","), cards.split(",")[::-1]):
        for first in range(2, layers - 1):
            checked = autosplit.check(snapshot(recipe), [first, layers - first], gpus=order, **options)
            largest = max(largest, checked.cache_tokens if checked.fits else 0)
    assert 0.97 * largest <= plan.cache_tokens <= largest


def test_the_plan_has_all_that_vllm_needs(snapshot, cli):
    plan = autosplit.plan(snapshot(QWEN), gpus="3090,3060", loader="vllm")
    assert plan.env == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "VLLM_PP_LAYER_PARTITION": plan.split}
    assert plan.load_kwargs == {
        "pipeline_parallel_size": 2,
        "max_model_len": -1,
        "max_num_batched_tokens": 2048,
        "max_num_seqs": 256,
    }
    assert " ".join(plan.flags).startswith("--pipeline-parallel-size 2 --max-model-len auto ")
    compile(plan.to_python(), "program", "exec")
    report = cli("plan", snapshot(QWEN), "--gpus", "3090,3060", "--loader", "vllm", "--platform", "linux").out
    command = report.split("\n\n")[1].replace("\\\n", "")
    assert shlex.split(command) == [*map("=".join, plan.env.items()), "vllm", "serve", "MODEL", *plan.flags]
    assert autosplit.plan(snapshot(QWEN), gpus="3090,3060", loader="vllm", context="8k").flags[3] == "8192"


def test_the_oldest_card_comes_first_where_kernels_differ(snapshot):
    model, options = snapshot("qwen3-32b nvfp4"), {"gpus": "5090,3060", "context": 4096}
    plan = autosplit.plan(model, **options)
    assert [gpu.index for gpu in plan.gpus] == [1, 0] and plan.env["CUDA_VISIBLE_DEVICES"] == "1,0"
    assert plan.split == ",".join(str(gpu.layers) for gpu in plan.gpus)
    assert "GPU 1 and 0, in that order" in " ".join(plan.warnings)
    assert autosplit.check(model, plan.split, **options).cache_tokens == plan.cache_tokens


def test_a_card_that_is_left_out_is_no_stage(snapshot):
    plan = autosplit.plan(snapshot("llama-3.1-8b gptq"), gpus="3060,4090", strategy="speed", context="8k", **RIG)
    assert (plan.split, plan.env["CUDA_VISIBLE_DEVICES"], plan.flags[1]) == ("32", "1", "1")
    assert plan.cache_tokens > 100_000


def test_a_profile_keeps_the_order(snapshot, cli):
    options = {"gpus": "16384MB,8192MB", "context": 8192, "enforce_eager": True, **RIG}
    plan = autosplit.plan(snapshot("llama-3.1-8b fp16"), **options)
    assert plan.env["CUDA_VISIBLE_DEVICES"] == "1,0"
    autosplit.save_profile("served", plan)
    assert "numbers are for GPU 1 and 0" in cli("profile", "show", "served").words
    for again in (autosplit.plan, autosplit.check):
        saved = again(profile="served", gpus="16384MB,8192MB", platform="linux")
        assert (saved.split, saved.env, saved.cache_tokens) == (plan.split, plan.env, plan.cache_tokens)
        assert not any("planned again" in warning for warning in saved.warnings)


def test_check_reads_a_split_in_the_cards_own_order(snapshot):
    checked = autosplit.check(snapshot(QWEN), "18,46", gpus="3090,3060", context="8k", **RIG)
    assert not checked.fits and "in the order 1,0" in checked.remedies[0].description
    assert autosplit.check(snapshot(QWEN), checked.remedies[1].flags[1], gpus="3090,3060", context="8k", **RIG).fits


def test_every_stage_gets_a_recurrent_layer(snapshot):
    """A stage with attention alone stops vLLM at an assertion."""
    model = snapshot("qwen3.5-27b@8 ct-int")
    plan = autosplit.plan(model, gpus="6144MB,3072MB,7168MB", context=4096, enforce_eager=True, **RIG)
    assert not {gpu.contents for gpu in plan.gpus} & {"3", "7"}
    with pytest.raises(autosplit.AutosplitError, match="needs a recurrent layer in every stage"):
        autosplit.check(model, "7,1", gpus="2x3090", **RIG)


def test_a_reserve_fixes_the_number_of_blocks(snapshot):
    options = {"gpus": "3090,3060", "context": "8k", **RIG}
    free, held = (autosplit.plan(snapshot(QWEN), reserve=reserve, **options) for reserve in (None, "0,2GB"))
    assert not {"num_gpu_blocks_override", "gpu_memory_utilization", "kv_cache_memory_bytes"} & free.load_kwargs.keys()
    assert held.load_kwargs["num_gpu_blocks_override"] * 64 == held.cache_tokens < free.cache_tokens
    assert "gpu_memory_utilization" not in held.load_kwargs
    busy = autosplit.plan(snapshot(QWEN), reserve="0,1GB", **options | {"overhead": "1.5GB"})
    assert busy.load_kwargs["gpu_memory_utilization"] < 1 - 1.5 / 12  # or vLLM would not start


def test_the_margins_are_named_and_a_measurement_replaces_them(snapshot, monkeypatch):
    machine = find_machine("2x3090", "linux")
    cards = tuple(replace(card, uuid=f"GPU-{n}", smi_index=n) for n, card in enumerate(machine.cards))
    machine = replace(machine, cards=cards, driver="580", live=True)
    monkeypatch.setattr(nvml, "read_machine", lambda: machine)

    def planned(**options):
        return autosplit.plan(snapshot(QWEN), loader="vllm", **options)

    assert "384 MiB for NCCL and 320 MiB for CUDA graphs" in " ".join(planned().assumptions)
    assert planned().gpus[0].overhead_bytes == (512 + 384 + 320) * MIB
    Measurements(machine).remember_program_overhead(cards[0], "vllm, NCCL", 600 * MIB)
    assert {gpu.index: gpu.overhead_bytes // MIB for gpu in planned(enforce_eager=True).gpus} == {0: 664, 1: 896}
    assert planned().gpus[0].overhead_bytes == (512 + 384 + 320) * MIB
    assert planned().env["CUDA_VISIBLE_DEVICES"] == "0,1"


@pytest.mark.slow
def test_each_remedy_fits(snapshot, cli):
    command = ["plan", snapshot("gemma-4-31b awq"), "--loader=vllm", "--gpus=4090,4070", "--json"]
    command += ["--context", cli(*command).json["max_context"] + 256]
    remedies = cli(*command).json["remedies"]
    assert {"--chunk", "--max-num-seqs", "--cache", "--context"} <= {each["flags"][0] for each in remedies}
    assert all(cli(*command, *each["flags"]).json["fits"] for each in remedies)


@pytest.mark.parametrize(
    ("recipe", "label", "bits"),
    [
        ("tiny fp8", "FP8", 8),
        ("tiny fp8 --group-size -1", "FP8", 8),
        ("tiny nvfp4", "modelopt NVFP4", 4.5),
        ("tiny ct-nvfp4", "compressed-tensors NVFP4", 4.5),
        ("tiny ct-int", "compressed-tensors INT4", 4.125),
        ("tiny ct-int --bits 8", "compressed-tensors INT8", 8.125),
        ("tiny ct-int8", "compressed-tensors INT8", 8),
    ],
)
def test_the_formats_that_only_vllm_reads(recipe, label, bits, snapshot):
    model, plain = (describe_model(headers_of(each)) for each in (recipe, "tiny fp16"))
    assert [(m.inputs, m.outputs) for m in model.matrices()] == [(m.inputs, m.outputs) for m in plain.matrices()]
    assert model.format_label == label and model.bits_per_weight == pytest.approx(bits, abs=0.1)
    assert autosplit.plan(snapshot(recipe), gpus="3090").loader == "vllm"


@pytest.mark.parametrize(
    ("recipe", "usual"), [("tiny gptq", "exllamav2"), ("tiny awq", "gptqmodel"), ("tiny fp16", "transformers")]
)
def test_other_formats_keep_their_loader_where_only_vllm_is_installed(recipe, usual, snapshot):
    assert autosplit.plan(snapshot(recipe), gpus="3090", assume="vllm=0.36.0").loader == usual


def test_older_modelopt_files_and_their_cache_scales(tmp_path):
    """The scales would switch vLLM to an FP8 cache, unless it is told the model's own type."""
    model = write_folder("qwen3-32b@2 nvfp4", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["quantization_config"]
    (model / "config.json").write_text(json.dumps(config))
    settings = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (model / "hf_quant_config.json").write_text(json.dumps(settings))
    assert autosplit.plan(model, gpus="5090").load_kwargs["kv_cache_dtype"] == "bfloat16"
    assert autosplit.plan(model, gpus="2080 Ti").load_kwargs["kv_cache_dtype"] == "float16"


def test_yarn_needs_an_override(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    model = write_snapshot_of("qwen3-32b@4 fp8", tmp_path / "model.json", rope_scaling=yarn)
    assert autosplit.plan(model, gpus="3090").load_kwargs["hf_overrides"] == {"max_position_embeddings": 131072}
    assert "hf_overrides" not in autosplit.plan(model, gpus="3090", context="32k").load_kwargs


def test_graphs_need_a_block_for_each_recurrent_sequence(snapshot):
    options = {"gpus": "3090", "reserve": "0.5GB", "max_num_seqs": 128, "context": "8k"}
    with pytest.raises(autosplit.DoesNotFit, match="--max-num-seqs 32"):
        autosplit.plan(snapshot("qwen3.5-27b ct-int"), **options)
    eager = autosplit.plan(snapshot("qwen3.5-27b ct-int"), enforce_eager=True, **options)
    assert eager.load_kwargs["num_gpu_blocks_override"] < 128


def test_mtp_and_vision(snapshot):
    model, options = snapshot("qwen3.5-27b+mtp@16 fp8"), {"gpus": "2x5090", "context": "8k"}
    plain, both = autosplit.plan(model, **options), autosplit.plan(model, mtp=True, vision=True, **options)
    assert "--language-model-only" in plain.flags and "--language-model-only" not in both.flags
    assert json.loads(both.flags[-3]) == {"method": "mtp", "num_speculative_tokens": 2}
    assert both.flags[-2:] == ["--gdn-prefill-backend", "triton"]
    assert both.gpus[0].contents.endswith("vision") and both.gpus[1].contents.endswith("mtp")
    assert both.cache_tokens < plain.cache_tokens and both.env["VLLM_USE_DEEP_GEMM"] == "0"


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("tiny gptq --act-order", {}, "no longer reads GPTQ with both groups and act-order"),
        ("tiny gptq --unlabelled", {}, "needs a quantization_config"),
        ("tiny gptq --bits 3", {}, "no kernel for GPTQ at 3 bits"),
        ("tiny ct-int --bits 8 --asymmetric", {}, "only the integers that Marlin runs"),
        ("tiny exl2", {}, "Use --loader exllamav2"),
        ("latent fp16", {}, "latent attention"),
        ("opt-6.7b fp16", {}, "no figures for OPTForCausalLM"),
        ("tiny fp8", {"gpus": "3090,P40"}, "does not run on GPU 1 .* 7.5 or later"),
        ("gemma-4-31b@6 ct-int", {"gpus": "2080 Ti"}, "only in BF16"),
        ("tiny ct-int8", {"gpus": "5090"}, "no kernel for INT8 activations on Blackwell"),
        ("tiny fp8", {"gpus": "4090,3090", "cache": "fp8"}, "FP8 cache on GPU 1: before Ada"),
        ("tiny fp8", {"cache": "q4"}, "It plans fp16 or fp8"),
        ("tiny fp8", {"mtp": True}, "only with Qwen3.5's prediction layer"),
        ("tiny fp8", {"vision": True}, "has no vision tower"),
        ("gemma3 awq", {"vision": True}, "cannot size the vision tower"),
        ("tiny fp8", {"cache_tokens": 9000}, "by the memory that is left"),
        ("tiny fp8", {"max_num_seqs": 4, "batch": 8}, "at least as many --max-num-seqs"),
        ("qwen3-32b@4 fp8", {"context": "64k"}, "40,960 tokens of this model, whatever the memory. Lower --context.$"),
        ("tiny gptq", {"loader": "exllamav2", "enforce_eager": True}, "does not plan --enforce-eager"),
    ],
)
def test_refusals_name_their_cause(recipe, options, words, snapshot):
    with pytest.raises(autosplit.AutosplitError, match=words):
        autosplit.plan(snapshot(recipe), **{"gpus": "3090", "loader": "vllm"} | options)


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ("24,24", "add up to 48, and the model has 64"),
        ("46.5,17.5", "number of layers"),
        ("20GB,12GB", "number of layers"),
    ],
)
def test_a_split_that_is_no_partition(split, words, snapshot):
    with pytest.raises(autosplit.AutosplitError, match=words):
        autosplit.check(snapshot(QWEN), split, gpus="3090,3060", loader="vllm")


def test_tensor_parallelism_cuts_evenly(snapshot, cli):
    options = {"gpus": "3090,4080", "platform": "linux", "tensor_parallel": True}
    plan = autosplit.plan(snapshot(QWEN), **options)
    assert (plan.loader, plan.split, plan.flags[:2]) == ("vllm", "1,1", ["--tensor-parallel-size", "2"])
    assert "VLLM_PP_LAYER_PARTITION" not in plan.env and [gpu.share for gpu in plan.gpus] == [0.5, 0.5]
    assert plan.gpus[1].headroom_bytes < 200 * MIB < plan.gpus[0].headroom_bytes
    autosplit.save_profile("fast", plan)
    assert autosplit.plan(profile="fast", gpus="3090,4080", platform="linux").cache_tokens == plan.cache_tokens
    with pytest.raises(autosplit.AutosplitError, match=r"cuts evenly\. Give a 1 for each card"):
        autosplit.check(snapshot(QWEN), "3,2", **options)

    command = ["plan", snapshot(QWEN), "--gpus=3090,3060", "--tensor-parallel", "--context=16k", "--json"]
    remedies = cli(*command).json["remedies"]
    by_layers = ["--no-tensor-parallel", "--loader", "vllm"]  # or the model would go to its default loader
    assert by_layers in [each["flags"] for each in remedies]
    assert all(cli(*command, *each["flags"]).json["fits"] for each in remedies if each["flags"])


@pytest.mark.parametrize(
    ("recipe", "cards", "words"),
    [
        (QWEN, "3x3090", "64 attention heads do not divide among 3 cards. Leave --tensor-parallel out"),
        ("qwen3.5-27b@4 ct-int", "3x3090", "16 recurrent heads do not divide"),
        ("qwen3-30b-a3b@2 fp8", "4x3090", "6 groups of 128 in a matrix do not divide"),
        (QWEN, "3090", "needs two or more cards"),
    ],
)
def test_what_does_not_divide_is_refused(recipe, cards, words, snapshot):
    with pytest.raises(autosplit.Unsupported, match=words):
        autosplit.plan(snapshot(recipe), gpus=cards, loader="vllm", tensor_parallel=True)


@pytest.mark.slow
def test_padded_experts_leave_holes(snapshot):
    """Each card's half of an expert is 352 wide, and padded to 384. vLLM finds a cache of 586 tokens here."""
    model = snapshot("gemma-4-26b-a4b+apart ct-int --group-size 32")
    options = {"gpus": "2x12288MiB ampere", "overhead": "300MiB", "enforce_eager": True, "tensor_parallel": True}
    assert not autosplit.check(model, "1,1", loader="vllm", context=1024, **options).fits
