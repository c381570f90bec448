"""`profile apply`, and `resolve_split`."""

import re
import shutil
import sys

import pytest
import yaml
from ruamel.yaml import YAML

import autosplit
from support.checkpoints import write_folder, write_snapshot_of
from tests.hosts.driver import SMALL

NAME = "Tiny+v1.5 (8B) [x]"
OPTIONS = {"gpus": "2x3090", "platform": "linux", "context": 1024, "strategy": "spread"}


def make_host(tmp_path, host, form, flags="user_data --ctx-size --cache-type", **options):
    root = shutil.copytree(SMALL / host, tmp_path / host)
    models = root / ("user_data/models" if host == "webui" and "user_data" in flags else "models")
    if host == "webui":
        (root / "modules/shared.py").write_text(flags)
        (root / "start_windows.bat").write_text("set PYTHONUTF8=1")
        (root / "modules/models.py").write_text("load_model ExLlamav2_loader ExLlamav3_loader ExLlamav3_HF_loader")
    plan = autosplit.plan(write_folder(f"tiny {form}", models / NAME), **OPTIONS | options)
    autosplit.save_profile("p", plan)
    return root, models, plan


def as_the_webui_reads(file, name):
    entries = yaml.safe_load(file.read_text(encoding="utf-8").strip())
    return {k: v for key, each in entries.items() if re.match(key.lower(), name.lower()) for k, v in each.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "before",
    [
        "",
        "# only a comment",
        "\ufeff# mine\r\nother$:\r\n    ctx_size: 4096  # keep\r\n",
        "'.*':\n  autosplit: true  # keep\n",
        r"Tiny\+v1\.5 \(8B\) \[x\]$:" "\n    gpu_split: 1,1  # keep\n    threads: 3\n",
        r"Tiny\+v1\.5 \(8B\) \[x\]$:" "\n  threads: 3  # keep\ntiny.*:\n  gpu_split: '2,2'\n",
        "tiny:\n  cache_8bit: true\n",
        "{other$: {threads: 3}}\n",
    ],
)
def test_the_webui_gets_the_plan_and_keeps_the_rest(before, tmp_path, cli):
    root, models, plan = make_host(tmp_path, "webui", "exl2", cache="q4", flash_attn=False)
    file = models / "config-user.yaml"
    file.write_bytes(before.encode())
    dry = cli("profile", "apply", "p", "--webui", root, "--dry-run")
    assert (
        dry.status == 0
        and plan.split in dry.out
        and file.read_bytes() == before.encode()
        and len(list(models.iterdir())) == 2
    )
    assert cli("profile", "apply", "p", "--webui", root).out == dry.out
    found, after = as_the_webui_reads(file, NAME), file.read_bytes().decode()
    wanted = {
        "loader": "ExLlamav2",
        "gpu_split": plan.split,
        "ctx_size": 1024,
        "cache_type": "q4",
        "no_flash_attn": True,
    }
    assert found.items() >= wanted.items() and not found.get("autosplit") and not found.get("cache_8bit")
    assert "ctx_size" not in as_the_webui_reads(file, NAME.replace(".", "0"))
    assert all((mark in after) == (mark in before) for mark in ("# keep", "# only", "\ufeff", "\r\n", "threads: 3"))
    assert (models / "config-user.yaml.bak").read_bytes() == before.encode()
    assert "unchanged" in cli("profile", "apply", "p", "--webui", root).err and len(list(models.glob("*.bak*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "loader"), [("gptq", "ExLlama_HF"), ("exl2", "ExLlamav2_HF"), ("exl3", "ExLlamav3_HF")]
)
def test_the_webui_gets_the_hf_variant_of_a_profile(form, loader, tmp_path, cli):
    root, models, plan = make_host(tmp_path, "webui", form, loader=loader)
    (root / "modules/models.py").write_text(f"load_model {loader}_loader")
    assert cli("profile", "apply", "p", "--webui", root).status == 0
    found = as_the_webui_reads(models / "config-user.yaml", NAME)
    assert (found["loader"], found["gpu_split"]) == (loader, plan.split)


@pytest.mark.slow
@pytest.mark.parametrize(("loader", "is_warned"), [("ExLlamav3", True), ("ExLlamav3_HF", False)])
@pytest.mark.parametrize(("recipe", "warning"), [("gemma3 exl3", "vision tower"), ("ring exl3", "16 sequences")])
def test_the_hf_variant_needs_no_room_for_vision_or_more_sequences(recipe, warning, loader, is_warned, tmp_path, cli):
    root, _, _ = make_host(tmp_path, "webui", "exl3")
    model = write_snapshot_of(recipe, tmp_path / "model.json")
    autosplit.save_profile("p", autosplit.plan(model, loader=loader, **OPTIONS))
    result = cli("profile", "apply", "p", "--webui", root)
    assert (result.status, warning in result.err) == (0, is_warned)


def test_an_hf_variant_that_reads_a_prompt_in_one_pass_is_refused(tmp_path, cli):
    root, models, _ = make_host(tmp_path, "webui", "exl3", loader="ExLlamav3_HF")
    (root / "modules/exllamav3_hf.py").write_text("self.ex_model.forward(prompt)")
    assert "in one pass" in cli("profile", "apply", "p", "--webui", root).err
    assert not (models / "config-user.yaml").exists()


@pytest.mark.slow
def test_tabby_gets_the_plain_loaders_settings_from_an_hf_profile(tmp_path, cli):
    root, models, _ = make_host(tmp_path, "tabby", "exl3")
    plan = autosplit.plan(write_folder("ring exl3", models / "ring"), loader="ExLlamav3_HF", **OPTIONS)
    autosplit.save_profile("p", plan)
    assert cli("profile", "apply", "p", "--tabby", root).status == 0
    found = YAML(typ="safe").load(models / "ring/tabby_config.yml")["model"]
    assert (found["gpu_split"], found["max_batch_size"]) == ([float(size) for size in plan.split.split(",")], 1)


@pytest.mark.skipif(sys.platform == "win32", reason="no name has a line break there")
@pytest.mark.parametrize("host", ["webui", "tabby"])
def test_a_line_break_in_a_folders_name_forges_no_line(host, tmp_path, cli):
    root, _, _ = make_host(tmp_path / "a\nforged", host, "exl3")
    results = [cli("profile", "apply", "p", f"--{host}", folder) for folder in (root, root, root.parent)]
    assert [result.status for result in results] == [0, 0, 2]
    assert all("a\\nforged" in result.err and "\nforged" not in result.out + result.err for result in results)


def test_an_older_webui_gets_its_own_keys(tmp_path, cli):
    root, models, _ = make_host(tmp_path, "webui", "exl2", "--max_seq_len --cache_8bit --cache_4bit", cache="q4")
    assert cli("profile", "apply", "p", "--webui", root).status == 0
    found = as_the_webui_reads(models / "config-user.yaml", NAME)
    assert (found["max_seq_len"], found["cache_4bit"], found["cache_8bit"]) == (1024, True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("default", "in_config", "variable", "fix"),
    [
        (True, "", None, "cuda_malloc_async: false"),
        (False, "", None, None),
        (False, "True", None, "cuda_malloc_async: false"),
        (True, "off", None, None),
        (True, "true", "0", None),
        (False, "false", "true", "TABBY_MEMORY_CUDA_MALLOC_ASYNC=false"),
    ],
)
def test_tabbys_allocator_is_read_and_not_assumed(default, in_config, variable, fix, tmp_path, cli, monkeypatch):
    root, _, _ = make_host(tmp_path, "tabby", "exl3")
    (root / "common/config_models.py").write_text(f"    cuda_malloc_async: bool | None = Field(\n        {default},\n")
    (root / "config.yml").write_text(f"memory:\n  cuda_malloc_async: {in_config}\n")
    if variable:
        monkeypatch.setenv("TABBY_MEMORY_CUDA_MALLOC_ASYNC", variable)
    result = cli("profile", "apply", "p", "--tabby", root)
    warnings = " ".join(result.err.split())
    assert result.status == 0 and ("cudaMallocAsync" in warnings) == bool(fix) and (fix or "") in warnings


def test_tabby_gets_the_plan_and_keeps_the_rest(tmp_path, cli):
    root, models, plan = make_host(tmp_path, "tabby", "exl3", cache="q8_q4", cache_tokens=4096)
    file = models / NAME / "tabby_config.yml"
    before = "model:\n  gpu_split:\n  - 1  # left\n  - 2\n  # mine\n  rope_alpha: 2\n  tensor_parallel: true\n"
    file.write_text(before + "# next\ndraft_model:\n  draft_mode: mtp\n")
    result = cli("profile", "apply", "p", "--tabby", root)
    assert result.status == 0 and "cuda_malloc_async" in result.err and "draft model" in result.err
    assert all(kept in file.read_text() for kept in ("# left\n  # mine\n  rope_alpha", "# next\ndraft_model:"))
    assert YAML(typ="safe").load(file)["model"] == {
        **{"rope_alpha": 2, "tensor_parallel": False, "gpu_split_auto": False, "chunk_size": 2048},
        **{"max_seq_len": 1024, "cache_size": 4096, "cache_mode": "8,4"},
        "gpu_split": [float(number) for number in plan.split.split(",")],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options", "before", "message"),
    [
        ("exl2", {}, "a: [1", "not valid YAML (line 1"),
        ("exl2", {}, "a: !!bool maybe", "not valid YAML"),
        ("exl2", {}, "a: 1\rb:\r\tc: 2\rd: 3", "not valid YAML (line 3"),
        ("exl2", {}, "- a", "should hold keys"),
        ("exl2", {}, "a: 1".encode("utf-16"), "which its host needs"),
        ("exl2", {"chunk": 512}, "", "no --batch, --chunk"),
        ("fp16", {}, "", "profile:p"),
        ("gptq", {"loader": "exllama"}, "", "no loader ExLlama."),
        ("gptq", {"loader": "ExLlama_HF"}, "", "no loader ExLlama_HF."),
    ],
)
def test_what_cannot_be_applied_changes_nothing(form, options, before, message, tmp_path, cli):
    root, models, _ = make_host(tmp_path, "webui", form, **options)
    before = before if isinstance(before, bytes) else before.encode()
    (file := models / "config-user.yaml").write_bytes(before)
    result = cli("profile", "apply", "p", "--webui", root)
    assert result.status == 2 and message in result.err and file.read_bytes() == before
    assert "not TabbyAPI's folder" in cli("profile", "apply", "p", "--tabby", root).err


def test_resolve_split(models, caplog):
    model, options = models / "guanaco.json", {"gpus": "2x3090", "platform": "linux", "loader": "exllama"}
    saved = autosplit.plan(model, reserve="3GB,0", **options)
    autosplit.save_profile("p", saved)
    assert autosplit.resolve_split(" Auto", model, **options) == "15.7,24" != saved.split
    assert autosplit.resolve_split("profile:p", gpus="2x3090", platform="linux") == saved.split
    assert [autosplit.resolve_split(value) for value in ("17.2, 24", [17.2, 24], 20, "", None)] == [
        "17.2,24",
        "17.2,24",
        "20",
        None,
        None,
    ]
    assert autosplit.resolve_split("24,24", model, **options) == "24,24" and "does not fit" in caplog.text
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.resolve_split("auto", model, context="16k", **options)
    with pytest.raises(autosplit.AutosplitError, match="not a size"):
        autosplit.resolve_split("automatic")


def test_the_webui_is_told_to_turn_sdpa_off_on_a_mix_of_generations(tmp_path, cli):
    root, models, _ = make_host(tmp_path, "webui", "exl2", gpus="3090,T4", assume="exllamav2=0.3.2,torch=2.6")
    assert cli("profile", "apply", "p", "--webui", root).status == 0
    assert as_the_webui_reads(models / "config-user.yaml", NAME)["no_sdpa"] is True
