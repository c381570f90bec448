import json
import re
import signal
from dataclasses import dataclass

import pytest
from hypothesis import settings

from autosplit.cli import main
from support.checkpoints import add_tokenizer, write_folder, write_snapshot_of

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

OUTSIDE_INFLUENCES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "EXLLAMA_NO_FLASH_ATTN",
    "EXLLAMA_NO_XFORMERS",
    "EXLLAMA_NO_SDPA",
    "EXL3_EXPANDABLE_SEGMENTS",
    "TABBY_MEMORY_CUDA_MALLOC_ASYNC",
)


def pytest_addoption(parser):
    parser.addoption("--rerecord", action="store_true", help="write the files in tests/recorded/ again")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOSPLIT_HOME", str(tmp_path / "home"))
    for name in OUTSIDE_INFLUENCES:
        monkeypatch.delenv(name, raising=False)


def _made_once(tmp_path_factory, write, suffix):
    made = {}

    def get(recipe):
        if recipe not in made:
            name = re.sub(r"[ -]+", "-", recipe) + suffix
            made[recipe] = write(recipe, tmp_path_factory.mktemp("model") / name)
        return made[recipe]

    return get


@pytest.fixture(scope="session")
def snapshot(tmp_path_factory):
    return _made_once(tmp_path_factory, write_snapshot_of, ".json")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return _made_once(tmp_path_factory, write_folder, "")


@pytest.fixture(scope="session")
def folder_with_tokenizer(tmp_path_factory):
    return _made_once(tmp_path_factory, lambda recipe, out: add_tokenizer(write_folder(recipe, out)), "")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """Standard output without its line breaks."""
        return " ".join(self.out.split())


@pytest.fixture
def cli(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Result(stop.value.code, *capsys.readouterr())

    return run
