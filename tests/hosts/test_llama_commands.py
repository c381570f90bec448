"""What people type for llama-server, and where else it takes its settings from."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

import autosplit
from autosplit.hosts.hook.session import Session
from autosplit.hosts.hook.webui_llama import arguments_for_fit
from autosplit.hosts.llama_server import server_environment
from support.checkpoints.gguf_files import TINY, write_gguf
from support.checkpoints.gguf_projectors import write_projector
from tests.hosts.driver import CARDS
from tests.profiler import conftest as hub_fixtures

pytestmark = pytest.mark.slow  # each test starts the host, and a planner for each load

SMALL_CARDS = ["--gpus", "8GB,6GB", "--platform", "linux"]
hub, pauses = hub_fixtures.server, hub_fixtures.pauses


def context_in(words):
    return int(re.search(r"-c (\d+)", words)[1])


@pytest.mark.parametrize("program", ["llama serve", "nice bin/llama.exe server"])
def test_llama_serve(program, llama, models):
    _, command = llama(*program.split(), "-m", models / "gemma-3-12b.json", "-ts", "auto")
    assert " ".join(command).startswith(program) and "-ngl" in command and "auto" not in command


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-kvu -no-kvu -np 2 -c 8192", "-c 8192 -ctk f16 -ctv f16 -ub 512 -fa on -np 2 -no-kvu$"),
        ("--kv-unified-per-slot 4096", "^--kv-unified-per-slot 4096 .* -c 16384 "),
        ("-ctk q8_0 -ctv q5_1", "-ctk q8_0 -ctv q5_1"),
        ("--alias -c -c 4096", "^--alias -c -ngl"),
        ("-ncmoe 2 -ot output=CPU -c 4096", "-ot output=CPU -ncmoe 2$"),
        ("-ncmoe 2 -ot exps=CUDA1 -c 4096", r"-ot blk\S+\(0\|1\)\S+exps=CPU,exps=CUDA1$"),
        ("-ot blk.0.ffn=CUDA1 -cmoe -c 4096", "-ot blk.0.ffn=CUDA1 -ncmoe 48$"),
        ("--spec-type ngram-mod -c 4096", "^--spec-type ngram-mod -ngl .*-kvu$"),
        ("-kvo --moe-cache-mib 0 -sm layer --no-mmap", "--no-mmap -ngl 49"),
    ],
)
def test_flags(flags, expected, server):
    result, words = server("qwen3-30b-a3b", f"-ts auto {flags}")
    assert re.search(expected, words) and "does not know" not in result.err


def test_dense_mlps_in_ram(server):
    assert "-ngl 81" in server("llama-3-70b", "-ts auto -c 4096 -ncffn 80", ["--gpus", "3090,3060"])[1]


@pytest.mark.parametrize(
    ("name", "flags", "is_offloaded"),
    [
        ("qwen3-30b-a3b", "", True),
        ("qwen3-30b-a3b", "-ngl 99 -ncmoe auto -c 16384", True),
        ("qwen3-30b-a3b", "-ngl 99", False),
        ("qwen3-30b-a3b", "-ncmoe 1", False),
        ("llama-3-70b", "", False),
        ("llama-3-70b", "-ngl auto", True),
    ],
)
def test_offloading(name, flags, is_offloaded, server):
    result, words = server(name, f"-ts auto {flags}", SMALL_CARDS)
    assert ("system RAM holds" in result.err, words is not None) == (is_offloaded, is_offloaded)
    assert not words or ("auto" not in words and context_in(words) == (16384 if "-c" in flags.split() else 8192))


def test_a_context_is_shortened_before_experts_are_offloaded(server):
    cards = ["--gpus", "12GB,10GB", "--platform", "linux"]
    words = server("qwen3-30b-a3b", "-ts auto", cards)[1]
    assert "exps" not in words and "-ncmoe" not in words and context_in(words) < 40000
    result, words = server("qwen3-30b-a3b", "-ts auto --fit-ctx 40000", cards)
    assert context_in(words) == 40000 and "system RAM holds" in result.err
    result, words = server("qwen3-30b-a3b", "-ts auto", ["--gpus", "12GB,8GB", "--platform", "linux"])
    assert context_in(words) == 8192 and "system RAM holds" in result.err


def test_experts_beyond_system_ram_are_read_from_disk(server, cli, tmp_path):
    machine = tmp_path / "machine.json"
    machine.write_text(json.dumps(cli("gpus", *SMALL_CARDS, "--json").json | {"available_ram_bytes": 2**30}))
    result, words = server("qwen3-30b-a3b", "-ts auto -c 4096", ["--gpus", machine])
    assert "-ncmoe" in words and "will read from disk" in result.err
    assert server("qwen3-30b-a3b", "-ts auto -c 4096 -ngl auto", ["--gpus", machine])[1] is None


def test_a_draft_keeps_its_name_and_is_not_moved_silently(server, models):
    flags = f"-ts auto -md {models / 'llama-3.2-1b.json'} -ctkd q8_0 --spec-type ngram-mod --spec-draft-n-max 8"
    result, words = server("llama-3-70b", f"{flags} -devd CUDA7")
    assert words.count("-md ") == words.count("--spec-draft-n-max") == words.count("-devd") == 1
    assert "ngram-mod --spec-draft-n-max 8" in words and "draft-simple" in words and "-ctkd q8_0 -ctvd f16" in words
    assert "your -devd CUDA7 is replaced" in result.err


def test_mtp_costs_context(server, monkeypatch):
    cards = ["--gpus", "2x3060", "--platform", "linux"]
    plain = server("qwen3.5-27b-mtp", "-ts auto", cards)[1]
    words = server("qwen3.5-27b-mtp", "-ts auto --spec-type draft-mtp", cards)[1]
    assert words.count("draft-mtp") == 1 and context_in(words) < context_in(plain)
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "draft-mtp")
    assert context_in(server("qwen3.5-27b-mtp", "-ts auto", cards)[1]) == context_in(words)


def test_a_projector_on_a_card_or_not(server, models):
    flags = f"-ts auto --mmproj {models / 'vision/mmproj-F16.gguf'}"
    on_card, in_ram = (server("gemma-3-12b", flags + more, SMALL_CARDS)[1] for more in ("", " --no-mmproj-offload"))
    assert on_card.count("--mmproj ") == 1 and "-mmdev" in on_card and "-mmdev" not in in_ram
    assert context_in(on_card) < context_in(in_ram)


@pytest.mark.skipif(sys.platform == "win32", reason="The stand-in is a shell script")
def test_an_older_build_gets_no_flag_that_it_lacks(llama, models, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text("#!/bin/sh\necho --ctx-size --mmproj\n")
    program.chmod(0o755)
    flags = ["-m", models / "gemma-3-12b.json", "--mmproj", models / "vision/mmproj-F16.gguf"]
    result, command = llama(program, *flags, "-ts", "auto")
    assert command[1:] == list(map(str, flags)) and "too old" in result.err


@pytest.mark.skipif(sys.platform == "win32", reason="The stand-in is a shell script")
def test_the_planner_asks_the_program_that_is_started_unless_another_is_named(llama, models, tmp_path):
    for folder, build in (("old", 7880), ("new", 12000)):
        (program := tmp_path / folder / "llama-server").parent.mkdir()
        program.write_text(f"#!/bin/sh\necho 'version: {build} (abc)'\n")
        program.chmod(0o755)
    command = [tmp_path / "old/llama-server", "-m", models / "gemma-3-12b.json", "-ts", "auto"]
    assert "build 7880" in llama(*command)[0].err
    assert "build 7880" not in llama(*command, run=[*CARDS, "--llama-cpp", tmp_path / "new"])[0].err
    result, started = llama(*command, run=[*CARDS, "--llama-cpp", tmp_path / "none"])
    assert started is None and "There is no llama.cpp" in result.err


def test_an_unknown_flag_is_named(server):
    result, words = server("gemma-3-12b", "-ts auto --new-cache 4000 -c 4096")
    assert words.startswith("--new-cache 4000 -ngl") and "does not know --new-cache," in result.err


@pytest.mark.parametrize(
    ("flags", "reserves", "target"),
    [
        ("--moe-cache-mib 6000", "--reserve 2GiB,0", " --fit-target 2176,1024"),
        ("--spec-type draft-eagle3", "--reserve-last 3GiB", " --fit-target 1024,3200"),
        ("-nkvo -fitt 4000", "--reserve 2GiB", ""),
        ("-dev CUDA1,CUDA0", "--reserve 2GiB,0", " --fit-target 2176"),
        ("--no-op-offload", "", ""),
        ("-nkvo", "--reserve 1GiB,2GiB,0", " --fit-target 2176"),
    ],
)
def test_stepping_aside_keeps_the_reserve(flags, reserves, target, server):
    result, words = server("gemma-3-12b", f"-ts auto {flags}", [*CARDS, *reserves.split()])
    assert words == flags + target and flags.split()[0] in result.err


@pytest.mark.parametrize(
    ("obstacle", "more"), [("-ncmoe 3", ""), ("-ot exps=CPU", ""), ("-ts 1,1", ""), ("-ts 1,1", " -c 512 --lora x")]
)
def test_the_reserve_holds_with_no_plan_and_an_obstacle_is_named(obstacle, more, server):
    result, words = server("gemma-3-12b", obstacle + more, [*CARDS, "--reserve", "4GB,0"])
    assert words == f"{obstacle}{more} --fit-target 4224,1024"
    assert f"With {obstacle}, llama.cpp may not keep" in result.err


def test_a_plan_with_overrides_keeps_the_reserve_itself(server):
    flags = "-ts auto -ot output=CPU"
    plain, reserving = (server("llama-3-70b", flags, [*CARDS, *more])[1] for more in ([], ["--reserve", "2GB,0"]))
    assert context_in(reserving) < context_in(plain) and "--fit-target" not in reserving


def test_a_draft_and_a_projector_may_come_from_variables_or_config_ini(server, models, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_SPEC_DRAFT_MODEL", str(models / "llama-3.2-1b.json"))
    assert "-devd CUDA" in server("llama-3-70b", "-ts auto")[1]
    monkeypatch.delenv("LLAMA_ARG_SPEC_DRAFT_MODEL")
    (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
    config.write_text(f"mmproj = {models / 'vision/mmproj-F16.gguf'}\r", encoding="utf-8")
    assert "-mmdev CUDA" in server("gemma-3-12b", "-ts auto")[1]


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("LLAMA_ARG_RERANKING", "1", "with LLAMA_ARG_RERANKING"),
        ("LLAMA_ARG_MOE_CACHE_MIB", "100", "with LLAMA_ARG_MOE_CACHE_MIB"),
        ("LLAMA_ARG_MMPROJ_URL", "http://127.0.0.1/mmproj.gguf", "--mmproj-url only from the hub"),
    ],
)
def test_variables_that_leave_the_load_to_the_server(variable, value, reason, server, monkeypatch):
    monkeypatch.setenv(variable, value)
    result, words = server("gemma-3-12b", "-ts auto -c 512")
    assert words == "-c 512" and reason in result.err


def test_an_older_webui_gets_extra_flags_in_its_own_form():
    args = SimpleNamespace(extra_flags="jinja,ot=exps=CPU,n-cpu-moe=auto", fit_target="512", gpu_layers=-1)
    changed = arguments_for_fit(args, Session({"reserves": [2**30, 0]}))
    assert changed == {"extra_flags": "jinja,override-tensor=exps=CPU,fit-target=1152/512"}


def test_numbers_that_fit_only_without_pipelining(server, models):
    plan = autosplit.plan(models / "llama-3-70b.json", gpus="2x3090", platform="linux")
    flags = f"-ts {plan.split} -c {plan.context} -np 1"
    result, words = server("llama-3-70b", flags)
    assert words == flags and "Add -ot no-pipelining=CPU" in result.err
    assert not server("llama-3-70b", f"{flags} -ot no-pipelining=CPU")[0].err


def test_config_ini_ranks_below_variables_and_flags(server, tmp_path, monkeypatch):
    config = tmp_path / "config/llama.cpp/config.ini"
    config.parent.mkdir(parents=True)
    config.write_bytes(b"; mine\r\nctk = q8_0 # small\r\n[*]\r\nc = 8192\r\nLLAMA_ARG_UBATCH=256\r\n[other]\r\nnp = 3")
    assert "-c 8192 -ctk q8_0 -ctv f16 -ub 256 -fa on -np 4" in server("gemma-3-12b", "-ts auto")[1]
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "4096")
    monkeypatch.setenv("LLAMA_ARG_TENSOR_SPLIT", "auto")
    assert "-c 4096 -ctk q8_0 -ctv f16 -ub 128" in server("gemma-3-12b", "-ub 128")[1]
    assert "LLAMA_ARG_TENSOR_SPLIT" not in server_environment()
    monkeypatch.setenv("LLAMA_ARG_KV_OFFLOAD", "0")
    assert "LLAMA_ARG_KV_OFFLOAD" in server("gemma-3-12b", "")[0].err
    config.write_text("c = 8192", encoding="utf-8-sig")
    assert "without BOM" in server("gemma-3-12b", "")[0].err
    config.write_text("n-cpu-moe = auto")
    assert "cannot read `n-cpu-moe = auto`" in server("gemma-3-12b", "")[0].err


def fill(folder):
    for name in ("m-Q2_K.gguf", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf"):
        write_gguf(TINY, folder / name)
    write_projector("gemma-3", folder / "mmproj-F16.gguf", TINY.hidden, layers=1)


def test_hf_takes_llama_cpps_choice_of_files(llama, hub, tmp_path, monkeypatch):
    fill(hub.branches.setdefault("files", tmp_path / "files"))
    hub.branches["main"] = hub.branches["files"]
    monkeypatch.setenv("MODEL_ENDPOINT", endpoint := f"http://127.0.0.1:{hub.server_port}/")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")

    def run(flags):
        result, command = llama("llama-server", "-ts", "auto", "-hft", "hf_mine", *flags.split())
        return result.err, " ".join(command)

    log, words = run("-hf some/model")
    assert "m-Q8_0 gets" in log and "-mmdev" in words and "--mmproj" not in words
    assert hub.tokens["tree"] == {"Bearer hf_mine"}
    log, words = run("-hf some/model:q2_k --no-mmproj -hfd some/model --spec-type draft-simple")
    assert "m-Q2_K gets" in log and "-mmdev" not in words and "-devd" in words and "-hfd some/model " in words
    assert "-mmdev" in run(f"-hf some/model -mmu {endpoint}some/model/resolve/main/mmproj-F16.gguf")[1]
    assert "a file of their own" in run("-hf some/model --spec-type draft-mtp")[0]


@pytest.fixture
def cached(tmp_path):
    """The folder of some/model's files in llama.cpp's cache."""
    repository = tmp_path / "cache/models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    return repository / "snapshots" / ("a" * 40)


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("dflash-m-Q4_K_M m-Q4_K_M m-Q8_0", "", "m-Q4_K_M"),
        ("m-Q4_K_M-imat m-Q8_0", ":q4_k_m", "m-Q4_K_M-imat"),
        ("m-BF16 m-F16", ":F16", "m-F16"),
        ("eagle3-m-Q8_0 m-Q3_K_S", "", "m-Q3_K_S"),
    ],
)
def test_hf_finds_its_tag_anywhere_and_takes_no_draft(names, tag, chosen, cached, llama):
    for name in names.split():
        write_gguf(TINY, cached / f"{name}.gguf")
    assert f" {chosen} gets" in llama("llama-server", "-hf", f"some/model{tag}", "--offline", "-ts", "auto")[0].err


@pytest.mark.parametrize(
    ("variable", "value", "flag", "is_planned"),
    [
        ("LLAMA_ARG_NO_MMPROJ", "1", "-mmdev", True),
        ("LLAMA_ARG_MMPROJ_AUTO", "0", "-mmdev", False),
        ("LLAMA_ARG_SPEC_DRAFT_HF_REPO", "some/model:Q2_K", "-devd", True),
    ],
)
def test_variables_about_downloads(variable, value, flag, is_planned, cached, llama, monkeypatch):
    fill(cached)
    monkeypatch.setenv(variable, value)
    _, command = llama("llama-server", "-hf", "some/model", "--offline", "--spec-type", "draft-simple", "-ts", "auto")
    assert "-ngl" in command and (flag in command) == is_planned


def test_offline_reads_llama_cpps_cache(cached, llama):
    fill(cached)
    result, command = llama("llama-server", "-hf", "some/model", "--offline", "-ts", "auto")
    assert "m-Q8_0 gets" in result.err and "-mmdev" in command
    assert "not in llama.cpp's cache" in llama("llama-server", "-hf", "some/other", "--offline", "-ts", "auto")[0].err
    log = llama("llama-server", "--offline", "-ts", "auto")[0].err
    assert re.findall(r"router's model (\S+):", log) == ["some/model:Q2_K", "some/model:Q8_0"]
