"""The manual's examples, and a folder in which the models that they name exist."""

import re
import shlex
import shutil
from pathlib import Path

from support.checkpoints import add_tokenizer, write_folder
from support.checkpoints.gguf_files import TINY, write_gguf

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("support/*/README.md"))]
SMALL_STAND_INS = {
    "llama-70b-exl2": "tiny exl2",
    "llama-70b-gptq": "tiny gptq",
    "llama-70b": "tiny gptq",
    "guanaco-65B-GPTQ": "tiny gptq",
    "qwen3-32b-exl3": "tiny exl3",
    "qwen3-32b-quants/4.0bpw": "tiny exl3",
    "qwen3-0.6b-exl3": "tiny exl3",
    "qwen3.5-35b-exl3": "qwen35_experts@4 exl3",
    "qwen3-32b-awq": "qwen3-32b awq",
    "llama-8b": "tiny fp16",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each."""
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("autosplit ")]


def furnish(folder):
    for name, recipe in SMALL_STAND_INS.items():
        add_tokenizer(write_folder(recipe, folder / "models" / name))
    write_gguf(TINY, folder / "models/model-Q4_K_M.gguf")
    shutil.copytree(ROOT / "configs", folder / "configs")
    for name in ("error.log", "log.txt"):
        shutil.copy(ROOT / "tests/doctor/logs/split-first-card-full.log", folder / name)
    return folder
