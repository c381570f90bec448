"""The web UI's portable builds: the code lies in app/, and user_data beside it or higher."""

import os
import shutil
import subprocess
import sys

import pytest

import autosplit
from autosplit.hosts import environment
from support.checkpoints.gguf_files import TINY, write_gguf
from tests.hosts.driver import SMALL, start
from tests.hosts.test_launch import guanaco, posix_only
from tests.hosts.test_settings import as_the_webui_reads

needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node")


@pytest.fixture
def unpacked(tmp_path):
    root = tmp_path / "my apps/textgen-4.9"
    shutil.copytree(SMALL / "webui", root / "app")
    (root / "user_data/models").mkdir(parents=True)
    (root / "textgen").write_text('#!/bin/bash\nexec node "$(dirname "$(readlink -f "$0")")/app/main.js" "$@"\n')
    (root / "textgen").chmod(0o755)
    return root


@pytest.mark.slow
@posix_only
@needs_node
@pytest.mark.parametrize("is_linked", [False, True])
def test_the_hook_gets_through_the_desktop_apps_shell(is_linked, unpacked, models, tmp_path):
    (tmp_path / "link").symlink_to(unpacked / "textgen")
    program, folder = ("./link", tmp_path) if is_linked else ("./textgen", unpacked)
    steps = [["child"], ["eval", "os.environ['NODE_OPTIONS']"]]
    variables = {"HOST_PYTHON": sys.executable, "NODE_OPTIONS": "--no-warnings"}
    flags = [*guanaco(models), "--gpu-split", "auto"]
    session = start("webui", flags, steps, python=[program], cwd=folder, era=2023, **variables)
    assert session.splits == ["15.7,24"] and "Neither" not in session.log
    assert [event["result"] for event in session.events[1:]] == ["[] None", "--no-warnings"]


@needs_node
def test_node_finds_the_hook_in_any_folder(tmp_path, monkeypatch):
    folder = shutil.copytree(environment.STARTUP, tmp_path / "Zoë's (new) files")
    monkeypatch.setattr(environment, "STARTUP", folder)
    variables = environment.with_hook(os.environ, {})
    listed = subprocess.check_output(["node", "-p", "Object.keys(require.cache)[0]"], env=variables, encoding="utf-8")
    assert listed.strip() == str(folder / "keep_path.cjs")


def applied(cli, given, models):
    """Whether the web UI finds a profile's settings in `models`."""
    file = write_gguf(TINY, models / "tiny.gguf")
    autosplit.save_profile("p", plan := autosplit.plan(file, gpus="2x3090"))
    result = cli("profile", "apply", "p", "--webui", given)
    assert result.status == 0, result.err
    return as_the_webui_reads(models / "config-user.yaml", "tiny.gguf")["tensor_split"] == plan.split


@pytest.mark.parametrize("given", [".", "app", "textgen", "user_data"])
def test_a_profile_is_applied_from_any_folder_of_the_app(given, unpacked, cli, monkeypatch):
    monkeypatch.chdir(unpacked)
    assert applied(cli, given, unpacked / "user_data/models")


def test_a_shared_user_data_outranks_the_apps_own(unpacked, cli):
    assert applied(cli, unpacked, unpacked.parent / "user_data/models")


def test_only_a_portable_build_looks_above_its_code(unpacked, cli):
    code = (unpacked / "app").rename(unpacked / "webui")
    (code / "modules/paths.py").touch()
    assert applied(cli, code, code / "user_data/models")
    (code / "portable_env").mkdir()
    assert applied(cli, code, unpacked / "user_data/models")


def test_the_models_may_be_moved_by_a_flag_or_by_the_apps_setting(unpacked, cli):
    flags = '# --model-dir no\n--model-dir "../by flag" \\\n--ctx-size=512\n'
    (unpacked / "user_data/CMD_FLAGS.txt").write_text(flags)
    assert applied(cli, unpacked, unpacked / "by flag")
    (unpacked / "user_data/settings.yaml").write_text(f"model_dir: {unpacked / 'by setting'}\n")
    assert applied(cli, unpacked, unpacked / "by setting")
    assert "--ctx-size in " in cli("profile", "apply", "p", "--webui", unpacked).err


def test_the_older_name_of_gpu_layers_does_not_undo_the_plan(unpacked, cli):
    (file := unpacked / "user_data/models/config-user.yaml").write_text("tiny.gguf$: {gpu_layers: 1, n_gpu_layers: 1}")
    assert applied(cli, unpacked, file.parent)
    assert as_the_webui_reads(file, "tiny.gguf")["n_gpu_layers"] == 5
