"""The manual's examples run, and print what it says."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("tests/*/README.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_readmes_first_command_prints_its_report(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = shlex.split(blocks(PAGES[0], "sh")[0].splitlines()[0], comments=True)
    result = cli(*command[2:], "--platform", "linux", "--assume", "torch=none")
    assert result.out.strip() == blocks(PAGES[0], "text")[0].strip()


@pytest.mark.parametrize("code", [code for page in PAGES for code in blocks(page, "python") if "configs/" in code])
def test_examples_that_need_no_weights(code, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
