"""Draws report.svg from what the README's first command prints. Run it in the repository's root."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console

COMMAND = "plan configs/models/qwen3.5-27b/Qwen3.5-27B-Q4_K_M.json --gpus 3090,3060 --context 128k"

if __name__ == "__main__":
    command = [sys.executable, "-m", "autosplit", *shlex.split(COMMAND), "--platform", "linux"]
    console = Console(record=True, width=80, file=io.StringIO())
    console.out(subprocess.check_output(command, encoding="utf-8").rstrip(), highlight=False)
    Path(__file__).with_name("report.svg").write_text(console.export_svg(title="autosplit plan"), encoding="utf-8")
