"""`profile apply` reads what the host reads, and writes safely beside other writers."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import yaml
from ruamel.yaml import YAML

import autosplit
from autosplit.hosts import yaml_file
from autosplit.hosts.yaml_dialects import TabbyYaml, WebUIYaml
from autosplit.hosts.yaml_file import YamlFile, update
from tests.hosts.test_settings import NAME, OPTIONS, as_the_webui_reads, make_host

WEBUI = WebUIYaml("utf-8")


def set_x(file):
    return file.with_values("m$", {"x": 2})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a: {}\rm$:\r  x: 1  # mine\r", "a: {}\rm$:\r  x: 2  # mine\r"),
        ("a: {}\r\nb: {}\n# end", "a: {}\r\nb: {}\n# end\r\nm$:\r\n  x: 2\r\n"),
        ("m$:\n  x: 1\nm$:\n  x: 0\n  x: 1\n", "m$:\n  x: 1\nm$:\n  x: 0\n  x: 2\n"),
        ("\ufeffm$:\n", "\ufeffm$:\n  x: 2\n"),
        ("\n\tm$:\n    y: no\n\t\n", "\n\tm$:\n    y: no\n    x: 2\n\t\n"),
        ("---\na: {}\n...\n", "---\na: {}\nm$:\n  x: 2\n...\n"),
        (
            "m$:\n  t: |\n    a\n    ### b\n\n# next\nn: {}\n",
            "m$:\n  t: |\n    a\n    ### b\n  x: 2\n\n# next\nn: {}\n",
        ),
        ("m$: {y: 'no', x: 1}  # mine\n", "m$:  # mine\n  y: 'no'\n  x: 2\n"),
        ("a: &a\n  x: 1\nm$: *a\n", "a: &a\n  x: 1\nm$:\n  x: 2\n"),
        ("a: &a\n  x: 1\nm$:\n  <<: *a\n", "a: &a\n  x: 1\nm$:\n  <<: *a\n  x: 2\n"),
        ("# top\n---\n{}\n# end", "# top\nm$:\n  x: 2\n# end\n"),
    ],
)
def test_only_the_changed_lines_change(before, after, tmp_path):
    (path := tmp_path / "config.yaml").write_bytes(before.encode())
    _, backup = update(YamlFile.read(path, WEBUI), set_x)
    assert (path.read_bytes().decode(), backup.read_bytes().decode()) == (after, before)


def test_each_host_has_its_own_yaml(tmp_path):
    (path := tmp_path / "config.yaml").write_text("m$: {a: off, b: 010, c: 1e3}")
    assert YamlFile.read(path, WEBUI).section("m$") == {"a": False, "b": 8, "c": "1e3"}
    assert YamlFile.read(path, TabbyYaml()).section("m$") == {"a": "off", "b": 10, "c": 1000}
    path.write_text("model: {}\nmodel: {}\n")
    with pytest.raises(autosplit.AutosplitError, match=r"line 2: found duplicate key"):
        YamlFile.read(path, TabbyYaml())


def test_the_file_keeps_the_systems_encoding_and_a_new_name_holds_in_any(tmp_path):
    (path := tmp_path / "config.yaml").write_bytes(before := "# modèles\n".encode("cp1252"))
    update(YamlFile.read(path, WebUIYaml("cp1252")), lambda file: file.with_values("模型$", {"x": "20"}))
    added = path.read_bytes().removeprefix(before)
    assert yaml.safe_load(added.decode("ascii")) == {"模型$": {"x": "20"}}
    path.write_text("a: {}", encoding="utf-8-sig")
    with pytest.raises(autosplit.AutosplitError, match="with no BOM"):
        YamlFile.read(path, WebUIYaml("cp1252"))


@pytest.mark.slow
def test_a_section_that_other_models_share_stays_theirs(tmp_path, cli):
    root, models, plan = make_host(tmp_path, "webui", "exl2")
    key = r"Tiny\+v1\.5 \(8B\) \[x\]$"
    (file := models / "config-user.yaml").write_text(f"{key}: &id001\n  ctx_size: 64\nother$: *id001\n'(': {{}}\n")
    result = cli("profile", "apply", "p", "--webui", root)
    assert "fails at (." in result.err
    file.write_text(file.read_text().replace("'(': {}\n", ""))
    assert as_the_webui_reads(file, "other") == {"ctx_size": 64}
    assert as_the_webui_reads(file, NAME)["ctx_size"] == plan.context
    assert "unchanged" in cli("profile", "apply", "p", "--webui", root).err


def test_tabby_takes_no_for_a_word_and_its_variables_outrank_its_config(tmp_path, cli, monkeypatch):
    root, models, _ = make_host(tmp_path, "tabby", "exl3")
    (root / "config.yml").write_bytes(b"model:\r  model_dir: nowhere\r")
    (file := models / NAME / "tabby_config.yml").write_bytes(b"model:\r  tensor_parallel: no\r")
    monkeypatch.setenv("TABBY_MODEL_MODEL_DIR", "models")
    monkeypatch.setenv("TABBY_MODEL_VISION", "true")
    assert cli("profile", "apply", "p", "--tabby", root).status == 0
    settings = YAML(typ="safe").load(file)["model"]
    assert settings["tensor_parallel"] is False and settings["vision"] is False and b"\n" not in file.read_bytes()


@pytest.mark.slow
def test_several_at_once_keep_every_models_settings(tmp_path):
    root, models, _ = make_host(tmp_path, "webui", "exl2")
    contexts = {"a": 512, "b": 1024, "c": 2048}
    for name, context in contexts.items():
        folder = shutil.copytree(models / NAME, models / name)
        autosplit.save_profile(name, autosplit.plan(folder, **OPTIONS | {"context": context}))
    (file := models / "config-user.yaml").write_text("".join(f"m{n}$:\n  ctx_size: 1\n" for n in range(200)))
    apply = [sys.executable, "-m", "autosplit", "profile", "apply", "--webui", root]
    runs = [subprocess.Popen([*apply, name], stdout=subprocess.DEVNULL) for name in contexts]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert {name: as_the_webui_reads(file, name)["ctx_size"] for name in contexts} == contexts
    assert sorted(len(yaml.safe_load(each.read_text())) for each in models.glob("*.bak*")) == [200, 201, 202]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_standard_output_does_not_hide_what_was_written(tmp_path):
    root, models, plan = make_host(tmp_path, "webui", "exl2")
    apply = [sys.executable, "-m", "autosplit", "profile", "apply", "p", "--webui", root]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(apply, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "written: " in done.stderr and "Cannot write the output" in done.stderr
    assert as_the_webui_reads(models / "config-user.yaml", NAME)["gpu_split"] == plan.split


def test_a_held_lock_is_waited_for_and_then_named(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_file, "_LOCK_SECONDS", 0.1)
    path = tmp_path / "config.yaml"
    with filelock.FileLock(f"{path}.lock"), pytest.raises(autosplit.AutosplitError, match="Another autosplit"):
        update(YamlFile.read(path, WEBUI), set_x)
    assert not path.exists()


@pytest.mark.parametrize(("before", "flushes"), [(None, 1), ("a: {}\n", 1), ("a: {}\n", 2)])
def test_what_the_host_saves_meanwhile_is_kept(before, flushes, tmp_path, monkeypatch):
    """It saves while the backup, or the new file, is being flushed to the disk."""
    path, calls = tmp_path / "config.yaml", []
    if before:
        path.write_text(before)

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == flushes:
            path.write_text("saved: {}\n")

    monkeypatch.setattr(os, "fsync", fsync)
    update(YamlFile.read(path, WEBUI), set_x)
    assert yaml.safe_load(path.read_text()) == {"saved": {}, "m$": {"x": 2}}
    assert [each.read_text() for each in tmp_path.glob("*.bak*")] == ["saved: {}\n"]


@pytest.mark.parametrize("flushes", [1, 2], ids=["the backup", "the file"])
def test_a_full_disk_leaves_everything_as_it_was(flushes, tmp_path, monkeypatch):
    path, calls = tmp_path / "config.yaml", []
    path.write_text("a: {}\n")

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == flushes:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(autosplit.AutosplitError, match="No space left"):
        update(YamlFile.read(path, WEBUI), set_x)
    assert {each.name: each.read_text() for each in tmp_path.iterdir() if each.suffix != ".lock"} == {
        "config.yaml": "a: {}\n"
    }


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_a_link_and_the_permissions_stay(tmp_path):
    (real := tmp_path / "real.yaml").write_text("a: {}\n")
    real.chmod(0o600)
    (link := tmp_path / "config.yaml").symlink_to(real)
    _, backup = update(YamlFile.read(link, WEBUI), set_x)
    assert link.is_symlink() and "m$" in real.read_text()
    assert real.stat().st_mode & 0o777 == backup.stat().st_mode & 0o777 == 0o600
