"""The manual's examples that load a model."""

import pytest

from support.rig.harness import PYTHON, program_environment, run_command, run_program
from tests.manual import PAGES, blocks, commands, furnish

pytestmark = pytest.mark.rig
CARDS = [8192, 8192]


def test_the_snippets(tmp_path):
    snippets = [code for page in PAGES for code in blocks(page, "python") if "models/llama" in code]
    source = "\n".join(["from transformers import AutoModelForCausalLM", *snippets, "result = loaded.plan.context"])
    assert len(snippets) == 3 and run_program(source, program_environment(CARDS), cwd=furnish(tmp_path)) == 32768


def test_the_readmes_verify(tmp_path, monkeypatch):
    monkeypatch.chdir(furnish(tmp_path))
    (words,) = (words for words in commands(PAGES[0]) if words[0] == "verify")
    assert "passed" in run_command(program_environment(CARDS), *words, "--python", PYTHON).stdout
