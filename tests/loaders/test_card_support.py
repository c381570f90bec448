"""Cards that a loader refuses, cards that it has to leave empty, and attention on older generations."""

import json

import pytest

import autosplit
from autosplit.loaders.contract.cards import OldestCard
from autosplit.loaders.exllamav2.loader import LOADER as EXLLAMAV2
from support.checkpoints import write_snapshot_of

LINUX = {"platform": "linux", "context": 2048}


@pytest.fixture
def machine(tmp_path):
    """A machine file with cards of these sizes and capabilities."""

    def write(*cards):
        gpus = [{"name": "Some card", "total_bytes": size, "compute_capability": which} for size, which in cards]
        file = tmp_path / "machine.json"
        file.write_text(json.dumps({"schema_version": 1, "platform": "linux", "gpus": gpus}))
        return file

    return write


@pytest.mark.parametrize("loader", ["exllama", "exllamav2", "autogptq", "gptqmodel", "transformers", None])
def test_quantized_weights_are_refused_beside_a_maxwell_card(loader, snapshot, machine):
    gpus = machine(("24GB", [8, 6]), ("24GB", [5, 2]))
    with pytest.raises(autosplit.Unsupported, match=r"not run on GPU 1 \(Some card\).*Leave GPU 1 out of CUDA_VISIBLE"):
        autosplit.plan(snapshot("llama-7b@8 gptq"), loader=loader, gpus=gpus, **LINUX)


def test_with_only_such_cards_the_fix_is_another_format(snapshot, machine):
    with pytest.raises(autosplit.Unsupported, match="Use a GGUF file"):
        autosplit.plan(snapshot("llama-7b@8 exl2"), gpus=machine(("24GB", [5, 2])), **LINUX)


def test_a_card_of_unknown_capability_is_allowed(snapshot):
    assert autosplit.plan(snapshot("llama-7b@8 exl2"), gpus="24GB", **LINUX).fits


def test_the_choice_of_loader_passes_over_one_that_lacks_the_cards(snapshot, monkeypatch):
    monkeypatch.setattr(EXLLAMAV2, "oldest_card", OldestCard((8, 0), "it was built so"))
    model = snapshot("llama-7b@8 gptq")
    assert autosplit.plan(model, gpus="3090", **LINUX).loader == "exllamav2"
    assert autosplit.plan(model, gpus="T4", **LINUX).loader == "exllama"
    with pytest.raises(autosplit.Unsupported, match=r"T4.*8\.0 or later\. Use --loader exllama, gptqmodel"):
        autosplit.plan(model, gpus="T4", loader="exllamav2", **LINUX)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["balanced", "spread"])
@pytest.mark.parametrize("gpus", ["1200MB,8GB", "8GB,1200MB"])
def test_transformers_gets_no_card_under_its_warm_up_constant(gpus, strategy, snapshot):
    small = gpus.split(",").index("1200MB")
    plan = autosplit.plan(snapshot("tiny fp16"), gpus=gpus, overhead="300MB", strategy=strategy, **LINUX)
    assert set(plan.device_map.values()) == {1 - small} and float(plan.split.split(",")[small]) == 0
    assert any(f"cannot use GPU {small}" in warning and "1.2 GiB" in warning for warning in plan.warnings)


def test_a_max_memory_that_uses_such_a_card_does_not_fit(snapshot):
    options = LINUX | {"gpus": "1200MB,8GB", "overhead": "300MB"}
    verdict = autosplit.check(snapshot("tiny fp16"), "0.5,7", **options)
    assert not verdict.fits and "on GPU 0" in verdict.problem and "cannot use" in verdict.problem
    assert not any("Free" in remedy.description for remedy in verdict.remedies)
    assert autosplit.check(snapshot("tiny fp16"), "0,7", **options).fits


def test_such_a_card_alone_is_refused_but_not_by_the_loaders_without_a_warm_up(snapshot):
    options = LINUX | {"gpus": "1200MB", "overhead": "300MB"}
    with pytest.raises(autosplit.Unsupported, match="negative dimension"):
        autosplit.plan(snapshot("tiny fp16"), **options)
    assert autosplit.plan(snapshot("tiny fp16"), assume="transformers=4.49", **options).fits
    assert autosplit.plan(snapshot("tiny gptq"), loader="gptqmodel", **options).fits


def test_a_large_card_that_is_nearly_full_is_no_small_card(snapshot, tmp_path):
    file = tmp_path / "machine.json"
    file.write_text(json.dumps({"schema_version": 1, "gpus": [{"name": "RTX 3090", "free_bytes": "1GB"}]}))
    assert autosplit.plan(snapshot("tiny fp16"), gpus=file, overhead="300MB", **LINUX).fits


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["exllama", "exllamav3", "transformers", "gptqmodel", "autogptq"])
def test_an_older_card_stays_empty_unless_it_comes_first(loader, snapshot):
    model, options = snapshot("mistral-7b@8 gptq"), LINUX | {"loader": loader, "strategy": "spread"}
    if loader == "exllama":
        model = snapshot("llama-7b@8 gptq")
    elif loader == "exllamav3":
        model = snapshot("mistral-7b@8 exl3")
    plan = autosplit.plan(model, gpus="3090,T4", **options)
    assert not plan.gpus[1].contents and any("put the older card first" in each for each in plan.warnings)
    assert all(gpu.layers for gpu in autosplit.plan(model, gpus="T4,3090", **options).gpus)
    on_windows = autosplit.plan(model, gpus="3090,T4", **options | {"platform": "windows"})
    assert all(gpu.layers for gpu in on_windows.gpus)  # where PyTorch has no flash kernel to choose


@pytest.mark.parametrize(
    ("gpus", "platform", "is_off"),
    [("3090,T4", "linux", True), ("T4,3090", "wsl2", True), ("T4,P40", "linux", False), ("3090,T4", "windows", False)],
)
def test_exllamav2_is_kept_from_sdpa_on_cards_from_before_and_after_ampere(gpus, platform, is_off, snapshot):
    plan = autosplit.plan(snapshot("llama-7b@8 exl2"), gpus=gpus, platform=platform, context=2048, strategy="spread")
    assert all(gpu.layers for gpu in plan.gpus)
    assert ("EXLLAMA_NO_SDPA" in plan.env) == any("EXLLAMA_NO_SDPA=1" in each for each in plan.warnings) == is_off
    assert ("--no_sdpa" in plan.flags) == is_off


def test_flash_attn_in_transformers_leaves_out_an_older_card(snapshot):
    model = snapshot("mistral-7b@8 fp16")
    plan = autosplit.plan(model, gpus="T4,3090", flash_attn=True, strategy="spread", **LINUX)
    assert set(plan.device_map.values()) == {1}


def test_fp16_gets_a_long_context_on_turing_only_with_a_known_recent_torch(tmp_path):
    def planned(dtype, assume=None):
        model = write_snapshot_of("llama-3.1-8b@8 fp16", tmp_path / f"{dtype}.json", torch_dtype=dtype)
        return autosplit.plan(model, gpus="T4", platform="linux", assume=assume)

    fused, unknown, bf16 = planned("float16", "torch=2.14"), planned("float16"), planned("bfloat16", "torch=2.14")
    assert fused.context > 5 * max(unknown.context, bf16.context)
    assert not any("square" in warning for warning in fused.warnings)
    assert any("--assume torch=2.14" in warning for warning in unknown.warnings)
    assert any("no fused attention in BF16" in warning for warning in bf16.warnings)


def test_marlin_is_not_planned_in_bf16_on_turing(tmp_path):
    model = write_snapshot_of("llama-3.1-8b@8 gptq", tmp_path / "model.json", dtype="bfloat16")
    with pytest.raises(autosplit.AutosplitError, match=r"on the Tesla T4 takes only FP16.*gptqmodel"):
        autosplit.plan(model, gpus="T4", loader="transformers", **LINUX)
    backends = [autosplit.plan(model, gpus=gpus, loader="gptqmodel", **LINUX).load_kwargs for gpus in ("T4", "3090")]
    assert [each["backend"] for each in backends] == ["gptq_exllama_v2", "gptq_marlin"]
