"""The launcher and the way of its hook."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from autosplit.hosts.launch import keeping_path
from tests.hosts.driver import CARDS, SMALL, command_of, start, variables

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs bash and signals")


def guanaco(models):
    return ["--model-dir", models, "--model", "guanaco.json", "--loader", "ExLlama"]


@pytest.mark.slow
def test_the_host_keeps_its_sitecustomize_and_its_children_get_no_hook(models, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    (tmp_path / "pydantic.py").write_text("raise ImportError('the host pins an old one')")
    wrapper = tmp_path / "wrapper.py"  # gives the host these libraries, which the launcher could not start with
    wrapper.write_text(
        "import os, subprocess, sys\n"
        f"os.environ['PYTHONPATH'] += os.pathsep + {str(tmp_path)!r}\n"
        "sys.exit(subprocess.call([sys.executable, 'server.py', *sys.argv[1:]]))"
    )
    ours = "[name for name in sys.modules if name.startswith(('autosplit', 'torch', 'typer'))]"
    steps = [["eval", f"sys.modules['sitecustomize'].MINE, {ours}"], ["child"], ["exit", 7]]
    base = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    flags = [*guanaco(models), "--gpu-split", "auto"]
    session = start("webui", flags, steps, python=[sys.executable, wrapper], era=2023, base=base)
    assert (session.status, session.splits) == (7, ["15.7,24"])
    assert [event["result"] for event in session.events[1:]] == [[True, []], f"[] {tmp_path}"]


@pytest.mark.slow
@posix_only
def test_through_the_start_script_with_the_word_in_cmd_flags(models, tmp_path):
    root = shutil.copytree(SMALL / "webui", tmp_path / "web ui")
    (root / "user_data").mkdir()
    (root / "user_data/CMD_FLAGS.txt").write_text("--gpu-split auto")
    (tmp_path / "rc").write_text("export FROM_MY_BASH_ENV=1")
    steps = [["child"], ["eval", "os.environ['BASH_ENV'], os.environ['FROM_MY_BASH_ENV']"]]
    more = {"HOST_PYTHON": sys.executable, "BASH_ENV": str(tmp_path / "rc")}
    session = start(
        "webui", guanaco(models), steps, python=["bash", root / "start_linux.sh"], cwd=tmp_path, era=2023, **more
    )
    assert session.splits == ["15.7,24"] and "Neither" not in session.log
    assert [event["result"] for event in session.events[1:]] == ["[] None", [more["BASH_ENV"], "1"]]


@posix_only
def test_signals_reach_the_host():
    environment = os.environ | variables([["eval", "1"], ["sleep", 60]])
    command = command_of("webui", [], CARDS, None)
    with subprocess.Popen(command, cwd=SMALL / "webui", env=environment, stdout=subprocess.PIPE) as host:
        next(line for line in host.stdout if line.startswith(b"event"))
        host.terminate()
    assert host.returncode == -signal.SIGTERM


def test_another_program_is_told_of_once_and_left_alone(tmp_path):
    code = "import os, sys; sys.exit(len(sys.argv) + 10 * ('AUTOSPLIT_RUN' in os.environ))"
    session = start("webui", ["--gpu-split", "auto"], python=[sys.executable, "-c", code], cwd=tmp_path)
    assert session.status == 3 and len(session.log.splitlines()) == 1 and "Neither" in session.log


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-program"], "There is no program"),
        (["--reserve", "lots", "--", sys.executable], "is not a size"),
        (["--gpus", "0,1", "--", sys.executable], "CUDA_VISIBLE_DEVICES"),
        (["--strategy", "best", "--", sys.executable], "--strategy takes"),
    ],
)
def test_mistakes_show_before_the_host_starts(words, message, cli):
    result = cli("run", *words)
    assert result.status == 2 and message in result.err


def test_a_batch_files_copy_keeps_the_hook():
    script = b'@echo off\r\nset PYTHONPATH=\r\nset PYTHONHOME=\r\ncd /D "%~dp0"\r\n'
    assert keeping_path(script) == (
        b'@echo off\r\nset "PYTHONPATH=%AUTOSPLIT_RUN_HOOK%"\r\nset PYTHONHOME=\r\ncd /D "%AUTOSPLIT_RUN_FOLDER%"\r\n'
    )
    assert keeping_path(b"set PYTHONPATH=libs;%PYTHONPATH%\r\n") is None
