"""Streams that cannot be written, and lines that are meant to be pasted into a shell."""

import errno
import io
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from autosplit.cli import main
from autosplit.cli.output import continued
from autosplit.common import shell
from autosplit.common.shell import ANY_SHELL, CMD, POWERSHELL, command_line, command_lines, variable_lines
from support.checkpoints.gguf_files import snapshot_of

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")
PRINTS_ARGUMENTS = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
AWKWARD_WORDS = [
    *("15.7,24", "@file", "a&b", "<a>", "a^b", "(a)", "{a}", "a;b", "#a", "it's", "-a.b", "-a:b", "a -b, c", "!a!"),
    *(r"blk\.(1|2)\.ffn$=CPU", "$HOME", "$(a)", "a`b", "%PATH%", "50%", r"C:\%OS%\a b", 'a "b" & c', r"a\"b"),
    *("C:\\my models\\", "C:\\models\\", "\u201ca\u201d \u2018b\u2019 $c", "modèle", ""),
]


def redirected(redirection, *words):
    command = shlex.join([sys.executable, "-m", "autosplit", *map(str, words)])
    return subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2</dev/null"])
def test_standard_error_never_changes_the_status(redirection, snapshot):
    plan = ["plan", snapshot("llama-3.1-8b exl3"), "--print", "split"]
    fits = redirected(redirection, *plan, "--gpus", "3090")
    assert fits.returncode == 0 and float(fits.stdout) > 0
    assert redirected(redirection, *plan, "--gpus", "2GB").returncode == 1
    assert redirected(redirection, "plan", "--no-such-option").returncode == 2
    assert redirected(redirection, "gpus", "--gpus", "no-such-card").returncode == 2


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("words", [["gpus", "--gpus", "3090"], ["--help"]])
@pytest.mark.parametrize(
    ("redirection", "status", "lines"),
    [(">&-", 0, 0), (">&- 2>&-", 0, 0), (">/dev/full", 2, 1), (">/dev/full 2>&1", 2, 0), ("1</dev/null", 2, 1)],
)
def test_standard_output_that_is_closed_or_full(words, redirection, status, lines):
    done = redirected(redirection, *words)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, lines)


@pytest.mark.parametrize(
    ("platform", "number", "status"),
    [("linux", errno.EPIPE, 141), ("win32", errno.EINVAL, 141), ("linux", errno.EINVAL, 2)],
)
def test_a_pipe_whose_reader_has_gone(platform, number, status, monkeypatch, capsys):
    class Pipe(io.StringIO):
        def write(self, text):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(
        "autosplit.cli.streams.sys", type("sys", (), vars(sys) | {"platform": platform, "stdout": Pipe()})
    )
    with pytest.raises(SystemExit) as stop:
        main(["gpus", "--gpus", "3090"])
    assert stop.value.code == status and ("error" in capsys.readouterr().err) == (status == 2)


@pytest.mark.parametrize(
    ("word", "for_cmd", "for_powershell"),
    [
        (r"C:\models\a.gguf", r"C:\models\a.gguf", None),
        ("15.7,24", '"15.7,24"', None),
        ("@a", '"@a"', None),
        ("-a.b", '"-a.b"', None),
        (r"blk\.(1|2)\.up$=CPU", r'"blk\.(1|2)\.up$=CPU"', None),
        ("a$b", '"a$b"', "'a$b'"),
        ("it's %OS%", '"it\'s %%cd:~,%OS%%cd:~,%"', "'it''s %OS%'"),
        ('a"&b', '"a""&b"', "'a\"&b'"),
        ("a b\\", '"a b\\\\"', "'a b\\'"),
    ],
)
def test_quoting_for_windows(word, for_cmd, for_powershell):
    each = {CMD: f"-m {for_cmd}", POWERSHELL: f"-m {for_powershell}"}
    assert command_lines(["-m", word], "windows") == (each if for_powershell else {ANY_SHELL: each[CMD]})


def test_powershell_calls_a_quoted_program_with_an_ampersand():
    line = r'"C:\Program Files\llama-server.exe" -c 512'
    words = [r"C:\Program Files\llama-server.exe", "-c", "512"]
    assert command_line(words, "windows") == f"{line} (in PowerShell: & {line})"


@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell 7")
def test_powershell_reads_the_lines_back(tmp_path):
    words = [*PRINTS_ARGUMENTS, *AWKWARD_WORDS]
    lines = [
        command_lines(words, "windows")[POWERSHELL],
        variable_lines("A", "it's $a", "windows")[POWERSHELL],
        "$env:A",
    ]
    (script := tmp_path / "lines.ps1").write_text("\n".join(lines), encoding="utf-8-sig")
    arguments, variable = subprocess.check_output(["pwsh", "-NoProfile", script], text=True).splitlines()
    assert (json.loads(arguments), variable) == (AWKWARD_WORDS, "it's $a")


def test_this_systems_shell_reads_the_lines_back():
    lines = command_lines([*PRINTS_ARGUMENTS, *AWKWARD_WORDS])
    text = "\n".join(continued(lines.get(CMD) or lines[ANY_SHELL]))
    assert json.loads(subprocess.check_output(text, shell=True)) == AWKWARD_WORDS


@linux_only
@pytest.mark.parametrize(
    "word", ["a\nb", "it's\r\\n -c, $x \"", "\x1b[0m\x017\t", "mod\xe8le\u2028", "\udce8" + "a -b" * 30]
)
def test_control_characters_stay_on_one_line_and_bash_reads_them_back(word):
    line, variable = command_line(["-m", word]), variable_lines("A", word)[ANY_SHELL]
    assert (line + variable + command_line([word], "windows")).isprintable()
    command = "\n".join(continued(command_line([*PRINTS_ARGUMENTS, "-m", word, "-c", "1"])))
    assert json.loads(subprocess.check_output(["bash", "-c", command])) == ["-m", word, "-c", "1"]
    assert subprocess.check_output(["bash", "-c", f'{variable}; printf %s "$A"']) == os.fsencode(word)


@linux_only
def test_a_line_is_never_broken_inside_quotes():
    words = ["-m", "models/" + "a" * 60 + " - b, c -d" * 4, "-c", "512"]
    assert list(continued(shlex.join(words))) == [f"  -m '{words[1]}' \\", "      -c 512"]


@pytest.mark.parametrize(
    ("value", "for_cmd", "for_powershell"),
    [("0,1", 'set "A=0,1"', "$env:A = '0,1'"), ("a\"&'", "set A=a^\"^&'", "$env:A = 'a\"&'''")],
)
def test_variables_for_windows(value, for_cmd, for_powershell):
    assert variable_lines("A", value, "windows") == {CMD: for_cmd, POWERSHELL: for_powershell}


@pytest.mark.parametrize("platform", ["windows", "linux"], ids=["planned for Windows", "run on Windows"])
def test_reports_for_windows(platform, cli, tmp_path, monkeypatch):
    if platform == "linux":
        monkeypatch.setattr(shell, "sys", type("sys", (), {"platform": "win32"}))
    snapshot_of("qwen3-30b-a3b", model := tmp_path / "model.json")
    machine = cli("gpus", "--gpus", "4090,3060", "--platform", platform, "--json").json
    machine["gpus"][0]["uuid"], machine["gpus"][1]["uuid"] = "GPU-a", "GPU-b"
    (cards := tmp_path / "machine.json").write_text(json.dumps(machine))
    plan = ["plan", model, "--gpus", cards, "--override-tensor", "up_exps$x|0=CPU"]
    flags, report = cli(*plan, "--print", "flags"), cli(*plan).out
    for_powershell = flags.out.replace('"up_exps$x|0=CPU"', "'up_exps$x|0=CPU'")
    assert for_powershell != flags.out and f"flags in PowerShell: {for_powershell}" in flags.err
    assert f"  In cmd:\n  {flags.out}  In PowerShell:\n  {for_powershell}" in report
    in_cmd, in_powershell = 'set "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b"', "$env:CUDA_VISIBLE_DEVICES = 'GPU-a,GPU-b'"
    assert f"  In cmd:\n  {in_cmd}\n  In PowerShell:\n  {in_powershell}\n" in report
    assert f"set in cmd: {in_cmd}\nset in PowerShell: {in_powershell}\n" in flags.err
    offload = cli("offload", "flexgen", "opt-30b", "--gpus", "3090", "--platform", platform).out
    assert "python -m flexgen" in offload and "\\\n" not in offload + report
