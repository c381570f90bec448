"""`plan --for`, `--print command` and `--print config`. docs/settings.md says which real parsers read these words."""

import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from ruamel.yaml import YAML

from autosplit.profiler.sources import hub
from autosplit.profiler.sources.folder import read_folder
from support.checkpoints import write_folder
from support.checkpoints.gguf_files import TINY, snapshot_of, write_gguf

SHORT = ["--context", "4096"]
ODD_NAME = '-it\'s $HOME: #é "no"'


@pytest.fixture
def plan(cli, models, snapshot):
    """A model is a path, a hub id, one of the hosts' snapshots, or a recipe."""

    def run(model, options=""):
        if isinstance(model, str) and "/" not in model:
            model = snapshot(model) if " " in model else models / f"{model}.json"
        words = shlex.split(options) if isinstance(options, str) else options
        cards = [] if "--gpus" in words else ["--gpus", "2x3090"]
        return cli("plan", model, "--platform", "linux", *cards, *words)

    return run


@pytest.fixture
def on_the_hub(monkeypatch):
    def publish(folder):
        def read(hub_id, *_, **__):
            return replace(read_folder(folder), path=None, source=hub_id.repo, revision=hub_id.revision or "main")

        monkeypatch.setattr(hub, "read_hub", read)
        return "owner/name"

    return publish


def yaml_in(text):
    return YAML(typ="safe").load(text)


def after(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("given", "name"),
    [("Text-Generation-WebUI", "webui"), ("llama.cpp", "llama-server"), ("Kobold.cpp", "koboldcpp")],
)
def test_json_gains_one_key(given, name, plan):
    plain = plan("llama-3.2-1b", [*SHORT, "--json"]).json
    spelled = plan("llama-3.2-1b", [*SHORT, "--json", "--for", given]).json
    assert spelled.keys() - plain.keys() == {"for"} and spelled["flags"] == plain["flags"]
    assert spelled["for"]["name"] == name and spelled["for"]["config"] is None
    assert spelled["for"]["command"].endswith(shlex.join(spelled["for"]["flags"]))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("tiny exl3", "--for koboltcpp", "Did you mean koboldcpp?"),
        ("tiny exl3", "--for 'LM Studio'", "LM Studio takes no split"),
        ("tiny exl3", "--for webui --print config", "use --print command"),
        ("tiny exl3", "--for tabbyapi --print python", "no program for TabbyAPI"),
        ("tiny exl3", "--for koboldcpp", "Use --for tabbyapi or webui"),
        ("tiny exl2", "--print config", "dropped ExLlamaV2"),
        ("llama-3.2-1b", "--print config", "TabbyAPI cannot load"),
        ("tiny exl3", "--for tabbyapi --assume exllamav3=0.0.30", "1.4.1 or later"),
        ("tiny exl3", "--for tabbyapi --gpus 2080ti", "before Ampere"),
        ("tiny exl3", "--for tabbyapi --loader ExLlamav3_HF", "_HF loaders"),
        ("tiny fp16", "--print command", "Use --print python"),
        ("tiny fp16", "--for webui --loader transformers", "autosplit run"),
        ("tiny exl3", "--for webui --chunk 512", "no setting like --chunk"),
        ("tiny exl3", "--for webui --draft other", "a draft's split"),
        ("gemma4-v3", "--for webui", "comes with ExLlamaV3 0.0.x"),
        ("gemma3 exl3", "--for webui --gpus 3060,4090 --strategy speed", "tower on GPU 0"),
        ("llama-3.2-1b", "--for webui --cache fp8", "no FP8 cache"),
        ("llama-3.2-1b", "--for koboldcpp --chunk 384", "power of two"),
        ("llama-3.2-1b", "--for koboldcpp --cache q8_0/q4_0", "no q8_0/q4_0 cache"),
        ("llama-3.2-1b", "--for koboldcpp --context 300k", "262,144"),
        ("llama-3.2-1b", "--for koboldcpp --batch 2", "does not plan --batch"),
        ("llama-3.2-1b", "--for koboldcpp --gpus 7900xtx", "NVIDIA cards"),
        ("qwen3-30b-a3b", "--for llama-cpp-python --cpu-moe 3", "Use --gpu-layers auto"),
    ],
)
def test_what_a_host_cannot_do_is_refused(model, options, words, plan):
    result = plan(model, f"--context 2048 {options}")
    assert (result.status, result.out) == (2, "") and words in result.err and result.err.count("\n") == 1


def test_a_miss_prints_nothing_and_offers_only_what_the_host_takes(plan):
    options = "--gpus 6GB --context 6k --assume exllamav3=1.7.4"
    remedies = [plan("8b-v3", f"{options} --json --for {host}").json["remedies"] for host in ("tabbyapi", "webui")]
    assert ["--chunk" in str(each) for each in remedies] == [True, False] and remedies[1]
    result = plan("8b-v3", f"{options} --print config")
    assert (result.status, result.out) == (1, "") and "does not fit" in result.err


def test_tabbys_config_and_command_keep_a_name_as_text(plan, tmp_path):
    folder = write_folder("tiny exl3", tmp_path / ODD_NAME)
    result = plan(folder, "--context 2000 --chunk 512 --cache q8_q4 --print config")
    assert result.out.isascii() and "chunk_size" not in result.err and "cache_size" not in result.err
    assert yaml_in(result.out) == {
        "model": {"model_dir": str(tmp_path), "model_name": ODD_NAME, "gpu_split": [24, 0], "gpu_split_auto": False}
        | {"max_seq_len": 2000, "cache_size": 2048, "cache_mode": "8,4", "chunk_size": 512},
        "memory": {"cuda_malloc_async": False},
    }
    (folder / "tabby_config.yml").touch()
    result = plan(folder, "--context 2048 --print command")
    assert "this is for TabbyAPI" in result.err and "tabby_config.yml outranks" in result.err
    assert after("--model-name", shlex.split(result.out)) == f"./{ODD_NAME}" and " --gpu-split 24 0 " in result.out


@pytest.mark.slow
def test_tabbys_draft_gets_a_cache_that_it_has_and_room_for_it(plan, snapshot):
    draft = [
        "--draft",
        snapshot("qwen3_draft exl3"),
        "--gpus",
        "7GB,3GB",
        "--context",
        "2048",
        "--cache",
        "q5",
        "--json",
    ]
    own, spelled = plan("8b-v3", draft).json, plan("8b-v3", [*draft, "--for", "tabbyapi"]).json
    config = yaml_in(spelled["for"]["config"])["draft_model"]
    assert (config["draft_model_name"], config["draft_cache_mode"]) == ("draft", "Q6")
    assert config["draft_gpu_split"] == [float(number) for number in spelled["draft_split"].split(",")]
    assert spelled["cache_bytes_per_token"] > own["cache_bytes_per_token"]


def test_a_bare_split_has_the_hosts_separator(plan):
    splits = [plan("tiny exl3", f"--context 2048 --print split --for {host}").out for host in ("tabbyapi", "webui")]
    assert splits == ["24 0\n", "24,0\n"]


def test_tabby_keeps_state_for_the_planned_sequences_only(plan):
    config = yaml_in(plan("qwen35@4 exl3", "--context 2048 --mtp --batch 2 --print config").out)
    assert config["model"]["max_batch_size"] == 2 and config["draft_model"]["draft_mode"] == "mtp"


def test_the_web_ui_is_planned_with_its_release_its_tower_and_its_slots(plan):
    result = plan("gemma3 exl3", "--context 2048 --for webui")
    assert "--loader ExLlamav3 --gpu-split 24,0 --ctx-size 2048" in result.words and "head, vision" in result.words
    assert "ExLlamaV3 0.0.30" in result.err
    options = "--gpus 8GB --context 2048 --assume exllamav3=1.7.4 --json --for"
    tabby, webui = (plan("ring", f"{options} {host}").json["gpus"][0]["cache_bytes"] for host in ("tabby", "webui"))
    assert webui > 2 * tabby


def test_the_web_ui_is_held_to_exllamav2s_kernels(plan):
    result = plan("tiny exl2", "--context 2048 --cache q4 --no-flash-attn --for webui --print flags")
    flags = "--loader ExLlamav2 --gpu-split 24,0 --max_seq_len 2048 --cache_type q4 --no_flash_attn --no_xformers\n"
    assert result.out == flags and "v4.0" in result.err


def test_the_web_ui_gets_the_rest_as_extra_flags(plan):
    options = [*SHORT, "--cpu-moe", "2", "--cache", "q8_0/q4_0", "--override-tensor", r"blk\.9\..*'=CPU"]
    words = shlex.split(plan("qwen3-30b-a3b", [*options, "--for", "webui", "--print", "flags"]).out)
    assert after("--ubatch-size", words) == "512" and "--cache-type" not in words
    assert shlex.split(after("--extra-flags", words)) == [
        *("--cache-type-k", "q8_0", "--cache-type-v", "q4_0"),
        *("--override-tensor", r"blk\.9\..*'=CPU", "--n-cpu-moe", "2"),
    ]


def test_the_web_ui_loads_prediction_layers_and_is_kept_from_using_them(plan):
    own, webui = (plan("qwen3.5-27b-mtp", f"--context 4k --json --for {each}").json for each in ("llama.cpp", "webui"))
    assert after("--spec-type", webui["for"]["flags"]) == "none"
    assert webui["gpus"][0]["weights_bytes"] > own["gpus"][0]["weights_bytes"]


def test_the_web_uis_projector_gets_its_card_from_a_variable(plan, models):
    projector = models / "vision/mmproj-F16.gguf"
    out = plan("gemma-3-12b", [*SHORT, "--mmproj", projector, "--for", "webui", "--print", "command"]).out
    assert out.startswith("MTMD_BACKEND_DEVICE=CUDA") and out.endswith(f" --mmproj {projector}\n")


def test_koboldcpp_is_planned_with_more_cells_and_all_logits(plan):
    own, kobold = (plan("llama-3.2-1b", f"--context 4k --json --for {each}").json for each in ("llama.cpp", "kobold"))
    before, now = own["gpus"][0], kobold["gpus"][0]
    assert now["cache_bytes"] - before["cache_bytes"] == 256 * own["cache_bytes_per_token"]
    assert now["working_bytes"] > 4 * 512 * 128256 > before["working_bytes"]
    flags = "--usecuda all --gpulayers 17 --tensor_split 17 0 --contextsize 4096 --batchsize 512"
    assert kobold["for"]["flags"] == flags.split()


def test_only_some_hosts_can_turn_pipelining_off(plan):
    options = "--gpus 2x2GB --overhead 300MB --json --for"
    kobold, python = (plan("llama-3.2-1b", f"{options} {host}").json for host in ("koboldcpp", "llama-cpp-python"))
    assert "--nopipelineparallel" in kobold["for"]["flags"] and "--nopipelineparallel" in kobold["warnings"][0]
    assert "-ot" not in python["flags"] and python["context"] < kobold["context"]


def test_llama_cpp_python_offloads_whole_layers_and_keeps_whole_windows(plan):
    offloaded = plan("qwen3-30b-a3b", "--gpus 12GB --context 4k --gpu-layers auto --json --for llama-cpp-python").json
    assert offloaded["gpu_layers"] < 49 and not offloaded["cpu_moe"] and not offloaded["override_tensor"]
    assert "--swa-full" in plan("gemma-3-12b", "--context 4k --json --for llama-cpp-python").json["flags"]


def test_a_profiles_offload_is_spelled_or_refused(plan, cli):
    plan("qwen3-30b-a3b", "--gpus 12GB --context 4k --gpu-layers auto --for koboldcpp --save moe")
    again = ["plan", "--profile", "moe", "--gpus", "12GB", "--platform", "linux", "--print", "flags", "--for"]
    assert " --moecpu " in cli(*again, "koboldcpp").out
    result = cli(*again, "llama-cpp-python")
    assert (result.status, result.out) == (2, "") and "The profile keeps parts of layers" in result.err


def test_koboldcpp_gets_no_longer_context_than_it_takes(plan, tmp_path):
    model = snapshot_of("llama-3.2-1b", tmp_path / "long.json", context=2**19)
    assert after("--contextsize", plan(model, "--for koboldcpp --print flags").out.split()) == "262144"


def test_llama_cpp_pythons_program_and_flags_agree(plan, monkeypatch):
    options = "--context 4k --cache q8_0/q4_0 --for llama_cpp_python --print"
    monkeypatch.setitem(sys.modules, "llama_cpp", type("Module", (), {"Llama": dict}))
    exec(plan("llama-3.2-1b", f"{options} python").out, program := {})
    sizes = {"n_gpu_layers": 17, "tensor_split": [17, 0], "n_ctx": 4096, "n_batch": 512, "n_ubatch": 512}
    others = {"flash_attn": True, "logits_all": False, "type_k": 8, "type_v": 2}
    assert program["llm"] == {"model_path": "path/to/model.gguf"} | sizes | others
    assert plan("llama-3.2-1b", f"{options} flags").out == (
        "--n_gpu_layers 17 --tensor_split 17 0 --n_ctx 4096 --n_batch 512 --n_ubatch 512 "
        "--flash_attn true --logits_all false --type_k 8 --type_v 2\n"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_a_shell_passes_on_the_commands_words_and_variables(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True, x:1")
    folder = write_folder("tiny exl3", tmp_path / ODD_NAME / "model")
    command = plan(folder, "--context 2048 --print command").out
    (program := tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$PYTORCH_CUDA_ALLOC_CONF" "$@"\n')
    program.chmod(0o755)
    words = subprocess.check_output(["/bin/sh", "-c", command], env={"PATH": str(tmp_path)}).decode().splitlines()
    assert words[:4] == ["expandable_segments:True, x:1", "main.py", "--model-dir", str(folder.parent)]


def test_on_windows_each_shell_gets_its_own_lines(plan):
    result = plan("tiny exl3", "--context 2048 --peer-fix --platform windows --print command")
    variable, command = result.out.splitlines()
    assert variable == 'set "EXLLAMA_NO_P2P_COPY=1"' and command.startswith("python main.py --model-dir path/to ")
    assert f"command in PowerShell: $env:EXLLAMA_NO_P2P_COPY = '1'\n{command}\n" in result.err
    assert "where path/to/model stands" in result.err


def test_vllms_command_has_its_variables(plan):
    out = plan("qwen3-32b@4 awq", "--loader vllm --context 2048 --print command").out
    assert " VLLM_PP_LAYER_PARTITION=" in out and " vllm serve path/to/model --pipeline-parallel-size " in out


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ("", "llama-server -hf owner/name -hff m.gguf --no-mmproj -ngl"),
        ("--revision v2", "llama-server -mu https://huggingface.co/owner/name/resolve/v2/m.gguf -ngl"),
        ("--for koboldcpp", "koboldcpp --model https://huggingface.co/owner/name/resolve/main/m.gguf --"),
        ("--for llama-cpp-python", "python -m llama_cpp.server --hf_model_repo_id owner/name --model m.gguf --"),
        ("--for webui", "python download-model.py owner/name --specific-file=m.gguf\npython server.py --model m.gguf"),
    ],
)
def test_a_gguf_file_on_the_hub(options, start, plan, on_the_hub, tmp_path):
    write_gguf(TINY, tmp_path / "repository/m.gguf")
    assert plan(on_the_hub(tmp_path / "repository"), f"--print command {options}").out.startswith(start)


def test_a_folder_on_the_hub_is_downloaded_first(plan, on_the_hub, folder):
    model, options = on_the_hub(folder("tiny exl3")), "--revision 4.0bpw --context 2048 --gpus 2GB"
    download = "python main.py download owner/name --revision 4.0bpw --folder-name name-4.0bpw\n"
    start = "python main.py --model-dir models --model-name name-4.0bpw "
    assert plan(model, f"{options} --print command").out.startswith(download + start)
    assert f"download: {download}" in plan(model, f"{options} --print config").err
    assert "server.py --model owner_name_4.0bpw " in plan(model, f"{options} --for webui --print command").out
