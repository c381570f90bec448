"""llama-server as a router, with `auto` in its presets or on its command line."""

from pathlib import Path

import pytest

from autosplit.hosts.hook.llama_ini import read_ini
from support.checkpoints.gguf_files import TINY, write_gguf
from tests.hosts.driver import CARDS

pytestmark = pytest.mark.slow  # each test starts the host, and a planner for each load


@pytest.fixture
def router(llama, models, tmp_path):
    """The log, the router's command, and the presets that it would read."""

    def run(text, *flags, run=CARDS):
        file = tmp_path / "models.ini"
        file.write_text(text := text.format(models=models), encoding="utf-8")
        result, command = llama("llama-server", "--models-preset", file, *flags, run=run)
        assert file.read_text(encoding="utf-8") == text
        presets = command and read_ini(Path(command[command.index("--models-preset") + 1]))
        return result.err, " ".join(command or []), presets

    return run


TWO = """version = 1
[*]
c = 4096
[big]
model = {models}/llama-3-70b.json
ts = auto ; planned
temp = 0.5
[small]
m = {models}/gemma-3-12b.json
ngl = 10
"""


def test_the_router_gets_a_planned_copy_and_one_model_at_a_time(router):
    log, command, presets = router(TWO, "-c", "8192", "--jinja")
    assert "--jinja" in command and " -c " not in command and command.endswith("--models-max 1")
    assert {"ctx-size": "8192", "n-gpu-layers": "81", "temp": "0.5"}.items() <= presets["big"].items()
    assert "ts" not in presets["big"] and "assumed: The cards are as free" in log
    assert presets["*"] == {"ctx-size": "8192"} and presets["small"].keys() == {"m", "ngl", "ctx-size"}


def test_models_that_share_the_cards_are_left_to_fit(router):
    log, _, presets = router(TWO, "--models-max", "2", run=[*CARDS, "--reserve", "2GiB"])
    assert presets["big"].keys() == {"model", "temp", "fit-target"} and "--models-max 1" in log


def test_every_model_without_a_plan_keeps_the_reserve(router):
    _, _, presets = router(TWO.replace("ts = auto", "fitt = 4000,0"), run=[*CARDS, "--reserve", "2GiB"])
    targets = {name: entries["fit-target"] for name, entries in presets.items()}
    assert targets == {"*": "2176,2176", "big": "4000,2176", "small": "2176,2176"}


def test_one_model_that_does_not_fit_does_not_stop_the_others(router):
    log, _, presets = router(TWO, "-ts", "auto", run=["--gpus", "2x3060"])
    assert "does not fit" in log and "tensor-split" not in presets["big"] and "tensor-split" in presets["small"]


def test_a_folder_of_models(router, tmp_path):
    for name in ("one.gguf", "two/model.gguf", "odd#name.gguf"):
        write_gguf(TINY, tmp_path / "folder" / name)
    log, _, presets = router("", "--models-dir", tmp_path / "folder", "-ts", "auto")
    assert [name for name, entries in presets.items() if "tensor-split" in entries] == ["one", "two"]
    assert "cannot hold model" in log


def test_presets_without_a_keyword_are_left_alone(router, tmp_path):
    log, command, _ = router(TWO.replace("auto", "1,1"))
    assert command == f"llama-server --models-preset {tmp_path / 'models.ini'}" and "Nothing was planned" in log


def test_a_line_that_llama_cpp_cannot_read(router):
    log, command, _ = router("[a]\n  c = 1\n")
    assert not command and "line 2 of" in log
