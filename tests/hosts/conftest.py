import pytest

from autosplit.hosts import launch
from support.checkpoints import GUANACO, write_folder, write_snapshot_of
from support.checkpoints.gguf_files import snapshot_of
from support.checkpoints.gguf_projectors import write_projector
from tests.hosts.driver import CARDS

RECIPES = {
    "70b": "llama-3.3-70b exl2 --bits 4.5",
    "72b": "qwen2.5-72b exl2 --bits 4.25",
    "32b-v3": "qwen3-32b@16 exl3",
    "qwen35-v3": "qwen35@24 exl3",
    "qwen35-experts-v3": "qwen35_experts@12 exl3",
    "8b-v3": "llama-3.1-8b exl3",
    "plain": "llama-3.1-8b@4 fp16",
    "ring": "ring exl3",
    "gemma4-v3": "gemma4 exl3",
    "eager": "gemma-2-27b@4 gptq",
    "guanaco": GUANACO,
    "70b-gptq": "llama-2-70b@40 gptq",
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Snapshots stand in for the folders."""
    folder = tmp_path_factory.mktemp("models")
    for name, recipe in RECIPES.items():
        write_snapshot_of(recipe, folder / f"{name}.json")
    for name in ("llama-3-70b", "qwen3-30b-a3b", "gemma-3-12b", "llama-3.2-1b", "qwen3.5-27b-mtp"):
        snapshot_of(name, folder / f"{name}.json")
    write_folder("tiny exl3", folder / "draft")
    write_projector("gemma-3", folder / "vision/mmproj-F16.gguf", 3840)
    return folder


@pytest.fixture(autouse=True)
def llama_cpp_folders(monkeypatch, tmp_path):
    """llama.cpp's config.ini and its cache are the test's own."""
    for variable in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(variable, str(tmp_path / "config"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def llama(cli, monkeypatch):
    """The result of `autosplit run`, and the command that it would start."""
    started = []
    monkeypatch.setattr(launch, "_find", str)
    monkeypatch.setattr(launch, "_start", lambda program, command, environment: started.append(command) or 0)

    def run(*command, run=CARDS):
        return cli("run", *run, "--", *command), started.pop() if started else None

    return run


@pytest.fixture
def server(llama, models):
    """For one of `models`: the result, and the flags that follow the model's name."""

    def run(name, flags, run=CARDS):
        result, command = llama("bin/llama-server", "-m", models / f"{name}.json", *flags.split(), run=run)
        return result, command and " ".join(command[3:])

    return run
