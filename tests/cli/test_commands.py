import functools
import importlib.metadata
import os
import subprocess
import sys

import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st

from autosplit.cli import plan_command
from autosplit.cli.commands import app
from autosplit.cli.notes import Detail
from autosplit.options import OPTIONS, Options
from support.checkpoints import GUANACO, write_folder

LLAMA_70B = "llama-3.3-70b exl2 --bits 4.0"
KEYS = """schema_version fits loader context cache host_bytes split flags env draft_split max_context
    model_max_context memory_max_context gpus remedies assumptions warnings"""
PARTS = ("weights_bytes", "cache_bytes", "working_bytes", "overhead_bytes")


def test_the_library_and_the_command_have_the_same_options():
    assert set(OPTIONS) == set(Options.__annotations__) - {"progress"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "fits"),
    [(["plan"], True), (["plan", "--context", "128k"], False), (["check", "--gpu-split", "24,24"], False)],
)
def test_json(args, fits, cli, snapshot):
    result = cli(*args, snapshot(LLAMA_70B), "--gpus", "2x3090", "--json")
    plan = result.json
    assert set(KEYS.split()) <= set(plan) and result.err == ""
    assert (plan["fits"], result.status, plan["split"] is None) == (fits, 1 - fits, "128k" in args)
    assert sum(gpu["layers"] for gpu in plan["gpus"]) == 80
    for gpu in plan["gpus"]:
        assert gpu["peak_bytes"] == sum(gpu[part] for part in PARTS)
        assert gpu["headroom_bytes"] == gpu["available_bytes"] - gpu["peak_bytes"] - gpu["reserve_bytes"]
    assert (min(gpu["headroom_bytes"] for gpu in plan["gpus"]) >= 0) == fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "offered"),
    [
        ("plan --gpus 2x3090 --context 64k", {"--context", "--cache"}),
        ("plan --gpus 2x3090 --context 128k --no-flash-attn", {"--context", "--cache"}),
        ("plan --gpus 2x3090 --context 16k --batch 4 --flash-attn", {"--batch"}),
        ("plan --gpus 2x3090 --context 8k --cache-tokens 256k --flash-attn", {"--cache-tokens"}),
        ("plan --gpus 2x3090 --context 8k --reserve 6GB", {"--reserve"}),
        ("plan --gpus 3090,13GB --flash-attn", {"--context"}),
        ("plan --gpus 3090,15GB --context 5376 --flash-attn", {"--chunk"}),
        ("check --gpus 2x3090 --gpu-split 24,24", {"--gpu-split", "--context"}),
        ("check --gpus 2x3090 --gpu-split 5,5 --context 4k", {"--gpu-split"}),
    ],
)
def test_every_remedy_makes_the_same_command_fit(command, offered, cli, snapshot):
    args = [*command.split(), snapshot(LLAMA_70B), "--platform", "linux", "--json"]
    remedies = [remedy["flags"] for remedy in cli(*args).json["remedies"] if remedy["flags"]]
    assert offered <= {word for flags in remedies for word in flags}
    for flags in remedies:
        assert cli(*args, *flags).status == 0, flags


def test_print_split_assumes_the_loaders_own_context(cli, snapshot):
    args = ["plan", snapshot(LLAMA_70B), "--gpus", "2x3090", "--flash-attn"]
    miss = cli(*args, "--print", "split")
    assert (miss.status, miss.out) == (1, "") and "--context" in miss.err
    args += ["--context", "8k", "--cache", "Q4", "--chunk", "512"]
    split = cli(*args, "--json").json["split"]
    assert cli(*args, "--print", "split").out == f"{split}\n"
    assert cli(*args, "--print", "flags").out == f"--gpu_split {split} --length 8192 --chunk_size 512 --cache_q4\n"


WORDS = [
    "m",
    "",
    "--json",
    "--save",
    "--print=split",
    "--gpus",
    "--cache=",
    "--no-flash-attn",
    "--flash-attn",
    "--vision",
]
WORDS += ["--rpc", "--rpc=box:1"]
WORDS += ["--enable_tp", "--cache_tokens", "--cache-tokens", "--json=1", "--", "-", "--no-peer-fix", "--no-vision"]


@given(st.lists(st.sampled_from(WORDS), max_size=5))
def test_the_quick_reading_of_plan_agrees_with_typers(words):
    if (quick := plan_command.plain_arguments(words)) is not None:
        read = typer_plan().make_context("plan", list(words)).params
        read["detail"] = Detail.of(quiet=read.pop("quiet"), verbose=read.pop("verbose"))
        assert {k: v for k, v in read.items() if v not in (None, ())} == {
            k: v for k, v in (quick.pop("options") | quick).items() if v is not None
        }


@functools.cache
def typer_plan():
    return typer.main.get_command(app).commands["plan"]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
def test_completion_offers_the_options(shell, cli, monkeypatch):
    variables = {"COMP_WORDS": "autosplit plan --gp", "COMP_CWORD": "2", "_TYPER_COMPLETE_ARGS": "autosplit plan --gp"}
    variables |= {"_TYPER_COMPLETE_FISH_ACTION": "get-args", "_TYPER_COMPLETE_WORD_TO_COMPLETE": "--gp"}
    for name, value in (variables | {"_AUTOSPLIT_COMPLETE": f"complete_{shell}"}).items():
        monkeypatch.setenv(name, value)
    assert "--gpus" in cli().out


@pytest.mark.parametrize("command", ["plan", "compare", "check", "offload", "run", "profile apply"])
def test_help_is_whole_and_plain(command, cli):
    text = cli(*command.split(), "--help").out
    assert text.isascii() and "Options:" in text and max(map(len, text.splitlines())) <= 80


def test_not_knowing_of_flash_attn_is_the_first_thing_to_mend(cli, snapshot):
    command = ["plan", snapshot(LLAMA_70B), "--gpus", "2x3090", "--platform", "linux", "--json"]
    command += ["--context", cli(*command).json["max_context"] + 1024]
    assert cli(*command).json["remedies"][0]["flags"] == ["--flash-attn"] and cli(*command, "--flash-attn").status == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_that_cannot_be_written():
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full", "w") as full, open(writing, "w") as closed:  # noqa: PTH123
        command = [sys.executable, "-m", "autosplit", "gpus", "--gpus", "3090"]
        done = [subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True) for out in (full, closed)]
    assert [(each.returncode, each.stderr.count("\n")) for each in done] == [(2, 1), (141, 0)]


@pytest.mark.parametrize("command", ["gpus", "plan"])
def test_a_second_gpus_is_not_taken_silently(command, cli, snapshot):
    model = [snapshot("tiny gptq")] if command == "plan" else []
    words = [command, *model, "--gpus", "3090"]
    assert "Only the last --gpus" in cli(*words, "--gpus=4090").err
    assert "Only the last --gpus" not in cli(*words).err


def test_a_second_gpus_is_named_beside_the_error_that_it_causes(cli, snapshot):
    result = cli("check", snapshot("tiny gptq"), "--gpus", "3090", "--gpus", "3090", "--gpu-split", "17,24")
    assert result.status == 2 and "Only the last --gpus" in result.err


@pytest.mark.slow
def test_plan_and_doctor_accept_what_check_accepts_with_no_room_to_spare(cli, snapshot, tmp_path):
    model, log = snapshot("mistral-7b@16 fp16"), tmp_path / "error.log"
    options = ["--loader", "exllamav2", "--no-flash-attn", "--chunk", "512", "--context", "5000", "--json"]
    options += ["--platform", "linux", "--overhead", "300MB"]

    def judged(size):
        return cli("check", model, "--gpu-split", "24", "--gpus", f"{size}MB", *options).json

    size = 7500 - judged(7500)["gpus"][0]["headroom_bytes"] // 2**20
    assert judged(size)["fits"] and not judged(size - 1)["fits"]
    assert cli("plan", model, "--gpus", f"{size}MB", *options).json["fits"]
    log.write_text("python server.py --gpu-split 24,1\nTraceback (most recent call last):\nRuntimeError: odd\n")
    report = cli("doctor", log, "--model", model, "--gpus", f"{size}MB,8GB", *options).json
    assert report["findings"][0]["cause"] == "unknown"


def test_the_version(cli):
    assert cli("--version").out == f"autosplit {importlib.metadata.version('autosplit')}\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["my model [4.0bpw] (v2)", "it's $HOME & {x}", "modèle 模型"])
def test_awkward_paths(name, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("AUTOSPLIT_HOME", str(tmp_path / name / "home"))
    model, snapshot = write_folder("tiny exl2", tmp_path / name / name), tmp_path / name / f"{name}.json"
    (machine := model / "cards.json").write_text(cli("gpus", "--gpus", "2x3060", "--json").out)
    assert cli("inspect", model, "--save", snapshot).status == 0
    plan = cli("plan", model, "--gpus", machine, "--save", "p", "--json").json
    assert plan["model"] == name and plan["fits"]
    for source in ([snapshot], ["--profile", "p"]):
        assert cli("plan", *source, "--gpus", machine, "--json").json["gpus"] == plan["gpus"]


def test_an_unquoted_split_with_a_space(cli, snapshot):
    result = cli("check", snapshot(GUANACO), "--gpu-split", "17.2", "24", "--gpus", "2x3090", "--loader", "exllama")
    assert result.status == 0 and "17.2,24 fits" in result.out and "would fail on the spelling" in result.err


@pytest.mark.parametrize("args", [["plan"], ["plan", "--context", "128k"], ["inspect"]])
def test_reports_fit_80_columns(args, cli, snapshot):
    gpus = ["--gpus", "rtx pro 6000,4070 ti super", "--reserve", "50,1"] if args[0] == "plan" else []
    lines = cli(*args, snapshot(LLAMA_70B), *gpus).out.splitlines()
    assert len(lines) > 8 and max(map(len, lines)) <= 80


def test_the_answer_comes_first_with_a_lowered_context_beside_it(cli, snapshot):
    args = ["plan", snapshot(LLAMA_70B), "--gpus", "2x3090"]
    plan = cli(*args, "--json").json
    assert cli(*args).out.splitlines()[2] == f"  --gpu-split {plan['split']} --max_seq_len {plan['context']}"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("--context lots", "--context"),
        ("--cache q5", "fp16, q8, fp8, q6 or q4"),
        ("--overhead 300", "Did you mean 300MB?"),
        ("--reserve 1,2,3", "3 sizes for 2 card"),
        ("--reserve 1,5GB --gpus 3090", "1.5GB"),
        ("--strategy fast", "balanced, speed or spread"),
        ("--platform mac", "linux, windows or wsl2"),
        ("--context 8k --cache-tokens 4k", "--cache-tokens"),
        ("--context 128k --chunk 256 --no-flash-attn", "raise --chunk"),
        ("--print split --json", "--print"),
        ("--revision main", "hub ids"),
    ],
)
def test_bad_input_gets_one_line(args, words, cli, snapshot):
    gpus = [] if "--gpus" in args else ["--gpus", "2x3090"]
    result = cli("plan", snapshot("tiny gptq"), *gpus, *args.split())
    assert (result.status, result.err.count("\n")) == (2, 1) and words in result.err
    assert words in result.json["error"]["message"] if "--json" in args else not result.out


def test_text_from_files_cannot_steer_the_terminal(tmp_path, cli):
    model = write_folder("tiny gptq", tmp_path / "m", architectures=["\x1b[2J[red]Evil"])
    assert "\\x1b[2J[red]Evil" in cli("inspect", model).out
    assert "\x1b" not in cli("plan", model, "--gpus", "3090").err


def test_a_legacy_console_and_no_heavy_imports(tmp_path):
    model = write_folder("tiny gptq", tmp_path / "模型")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autosplit", "plan", model, "--gpus", "3090"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert done.returncode == 0 and done.stdout.isascii() and b"--gpu-split 24" in done.stdout
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.decode().splitlines()}
    assert "autosplit" in imported and not imported & {"torch", "numpy", "huggingface_hub", "typer", "pydantic", "rich"}
