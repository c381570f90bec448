#!/usr/bin/env python3
"""Run autosplit from a checkout with nothing but Python. The first run sets up .venv.

python run.py plan MODEL ...   any autosplit command
python run.py test             the quick tests
python run.py test-slow        the other tests that need no rig, which take a few minutes
python run.py lint             ruff, mypy and the direction of imports
python run.py test-rig         the real loaders on virtual cards (needs Linux and g++; 10 GB in ~/.cache)
python run.py test-rig-all     the same with every case, which takes two hours and needs micromamba
python run.py test-network     installing from a wheel and from git, and the Hugging Face Hub
"""

import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
RIG = Path(os.environ.get("AUTOSPLIT_RIG", Path.home() / ".cache/autosplit/rig"))
TESTS = {
    "test": ["-n", "auto", "--maxprocesses", "4"],
    "test-slow": ["-m", "slow", "-n", "auto", "--dist", "worksteal"],
    "test-rig": ["-m", "rig and not thorough", "-n", "auto", "--dist", "worksteal"],
    "test-rig-all": ["-m", "rig", "-n", "auto", "--dist", "worksteal"],
    "test-network": ["-m", "network"],
}


def call(*command, **options):
    if status := subprocess.call([str(word) for word in command], **options):
        sys.exit(status)


def set_up_once(stamp, sources, what, action):
    """Again whenever one of `sources` changes."""
    wanted = b"".join(source.read_bytes() for source in sources)
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Setting up {what}...", file=sys.stderr, flush=True)
        action()
        stamp.write_bytes(wanted)


def install(extra=None):
    def action():
        if not any(PYTHON.parent.glob("pip*")):
            venv.create(VENV, with_pip=True)
        target = f".[{extra}]" if extra else "."
        call(PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", target, cwd=ROOT, stdout=2)

    set_up_once(VENV / f"installed-{extra or 'core'}", [ROOT / "pyproject.toml"], VENV, action)


def set_up_rig(*, thorough):
    """Its parts are built side by side, because one mostly downloads and another compiles."""
    rig, builds = ROOT / "support/rig", ROOT / "support/rig/llama_build"
    parts = [(rig / "setup.sh", RIG, []), (builds / "setup.sh", RIG / "vgpu/llama.cpp-f5e6915c2", [])]
    if thorough:
        parts[1] = (*parts[1][:2], ["test-llama-archs"])
        parts.append((builds / "setup_7880.sh", RIG / "vgpu/llama.cpp", []))
    build_files = [builds / name for name in ("hollow_cuda.py", "faster.cmake", "byte_vectors.cpp")]
    environment = os.environ | {"PYTHON": os.environ.get("PYTHON", sys.executable)}

    def set_up(script, folder, targets):
        sources = [
            script,
            rig / "vgpu.c",
            *(build_files if script.parent == builds else [rig / "vllm-requirements.txt"]),
        ]
        stamp = folder / "-".join(["installed", *targets])
        set_up_once(stamp, sources, folder, lambda: call("sh", script, folder, *targets, env=environment))

    with ThreadPoolExecutor() as pool:
        list(pool.map(set_up, *zip(*parts, strict=True)))
    if thorough:  # it adds to the build above
        script, folder = builds / "setup_vulkan.sh", RIG / "vgpu/llama.cpp-vulkan"
        sources = [script, builds / "setup.sh"]
        set_up_once(folder / "installed", sources, folder, lambda: call("sh", script, folder, parts[1][1]))


def main(command="--help", *args):
    if sys.version_info < (3, 10):  # noqa: UP036 - this script is what meets an older Python
        sys.exit("autosplit needs Python 3.10 or later.")
    if command == "lint":
        install("dev")
        for tool in (["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy", "--strict", "autosplit"]):
            call(PYTHON, "-m", *tool, cwd=ROOT)
        call(PYTHON.with_name("lint-imports"), "--no-cache", cwd=ROOT)
    elif command in TESTS:
        install("test")
        # Tests start Python hundreds of times, and compiling torch anew would take most of that time.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        if command.startswith("test-rig"):
            set_up_rig(thorough=command == "test-rig-all")
        call(PYTHON, "-m", "pytest", "-q", *TESTS[command], *args, cwd=ROOT)
    else:
        install()
        call(PYTHON, "-m", "autosplit", command, *args)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
