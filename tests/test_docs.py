"""The manual's examples run, and print what it says. tests/real_loaders/test_manual.py runs those that load."""

import re
import shlex
import shutil
import sys
from xml.etree import ElementTree

import pytest

from autosplit.hardware import find_machine, nvml
from autosplit.hosts import launch
from autosplit.profiler.sources import hub
from autosplit.profiler.sources.folder import read_folder
from tests.hosts.driver import SMALL
from tests.manual import PAGES, ROOT, blocks, commands, furnish

ON_THE_HUB = {"owner/model-GGUF": "models", "owner/model-exl2": "models/llama-70b-exl2"}


def test_the_picture_is_what_the_readmes_first_command_prints(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = shlex.split(blocks(PAGES[0], "sh")[0].splitlines()[0], comments=True)
    result = cli(*command[2:], "--platform", "linux", "--assume", "torch=none")
    _, *lines = ElementTree.parse(ROOT / "docs/images/report.svg").iterfind(".//{*}text")
    assert " ".join(line.text for line in lines).split() == result.out.split()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands(page, cli, tmp_path, monkeypatch):
    """On two 3090s, in a web UI's folder, with a hub that has the local models. No host is started."""
    folder = furnish(shutil.copytree(SMALL / "webui", tmp_path / "webui"))
    (folder / "modules/shared.py").write_text("--ctx-size --cache-type")
    (folder / "modules/models.py").write_text("load_model ExLlamav2_loader")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(nvml, "read_machine", lambda: find_machine("2x3090", "linux"))
    monkeypatch.setattr(hub, "read_hub", lambda hub_id, *_, **__: read_folder(folder / ON_THE_HUB[hub_id.repo]))
    monkeypatch.setattr(launch, "_find", str)
    monkeypatch.setattr(launch, "_start", lambda *_: 0)
    for words in commands(page):
        words = [{"verify": "plan", "installer_files/env": sys.executable}.get(word, word) for word in words]
        gpus = ["--gpus", "2x3090"] if words[0] == "run" else []
        result = cli(words[0], *gpus, *words[1:])
        assert result.status == (words[0] == "doctor"), (words, result.err)


@pytest.mark.parametrize("code", [code for page in PAGES for code in blocks(page, "python") if "configs/" in code])
def test_examples_that_need_no_weights(code, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(code, {})
    assert capsys.readouterr().out


def test_the_machine_file(tmp_path):
    (file := tmp_path / "box.json").write_text(blocks(ROOT / "docs/hardware.md", "json")[0])
    assert [card.total_bytes >> 30 for card in find_machine(file).cards] == [23, 16]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8", errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
