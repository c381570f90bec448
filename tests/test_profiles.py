import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import autosplit
from autosplit import AutosplitError
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.profiles import profile_names, remove_profile
from support.checkpoints import write_snapshot_of

MODEL = "qwen3-32b exl2 --bits 4.65"
OPTIONS = {"context": "8k", "cache": "q8", "flash_attn": True, "reserve": "1GB,0", "assume": "exllamav2=0.3.2"}


@pytest.fixture
def machine(tmp_path):
    """Two cards that have UUIDs, as a machine file."""

    def write(*, order=(0, 1), used="0GB", names=("3060", "4080")):
        gpus = [
            {"name": name, "uuid": f"GPU-{i:08}", "used_bytes": "0GB" if i else used} for i, name in enumerate(names)
        ]
        path = tmp_path / "box.json"
        path.write_text(json.dumps({"schema_version": 1, "platform": "linux", "gpus": [gpus[i] for i in order]}))
        return path

    return write


@pytest.fixture
def saved(machine, snapshot):
    plan = autosplit.plan(snapshot(MODEL), gpus=machine(), **OPTIONS)
    return plan, autosplit.save_profile("daily", plan)


def test_an_unchanged_profile_gives_its_own_split_and_settings(saved, machine):
    plan, path = saved
    assert autosplit.plan(profile="daily", gpus=machine()).gpus == plan.gpus
    first, last = plan.split.split(",")
    edited = json.loads(path.read_text()) | {"split": f"{float(first) + 0.3:g},{last}", "verified": True}
    path.write_text(json.dumps(edited), encoding="utf-8-sig")
    for profile in ("daily", "DAILY", path, str(path)):
        again = autosplit.plan(profile=profile, gpus=machine(), context=8192)
        assert (again.split, again.cache, again.verified, again.warnings) == (edited["split"], "q8", True, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cards", "options", "words"),
    [
        ({"order": (1, 0)}, {}, "the order of the cards has changed (from RTX 3060, RTX 4080 to RTX 4080, RTX 3060)"),
        ({"names": ("3060", "4080", "3070"), "order": (0, 1, 2)}, {}, "the cards have changed"),
        ({"used": "3GB"}, {}, "has ceased to fit the free memory"),
        ({}, {"context": "4k"}, "you set --context differently"),
        ({}, {"assume": "exllamav2=0.3.1"}, "exllamav2 has changed from 0.3.2 to 0.3.1"),
    ],
)
def test_a_change_is_named_and_planned_for(cards, options, words, saved, machine):
    before = saved[1].read_bytes()
    plan = autosplit.plan(profile="daily", gpus=machine(**cards), **options)
    assert words in plan.warnings[0] and plan.cache == "q8" and not plan.verified
    assert {gpu.name: gpu.reserve_bytes for gpu in plan.gpus}["RTX 3060"] == 2**30
    assert saved[1].read_bytes() == before


def test_the_fingerprint_follows_the_tensors_and_not_the_place(saved, machine, snapshot, tmp_path):
    moved = shutil.copy(snapshot(MODEL), tmp_path / "elsewhere.json")
    assert autosplit.plan(moved, profile="daily", gpus=machine()).warnings == []
    other = autosplit.plan(snapshot("qwen3-32b exl2 --bits 4.0"), profile="daily", gpus=machine())
    assert "the model has changed" in other.warnings[0] and other.context == 8192


@pytest.mark.slow
def test_the_verified_mark_stays_with_what_was_tried(saved, machine):
    autosplit.save_profile("daily", replace(saved[0], verified=True))
    assert autosplit.plan(profile="daily", gpus=machine()).verified
    for options in ({"peer_fix": False}, {"assume": "torch=2.2"}, {"gpus": "3060,4080", "platform": "linux"}):
        assert not autosplit.plan(profile="daily", **{"gpus": machine()} | options).verified


def test_a_verification_does_not_mark_a_plan_that_was_saved_meanwhile(saved, machine):
    in_use = ProfileInUse.open("daily")
    autosplit.save_profile("daily", replace(saved[0], context=4096))
    in_use.mark_verified(True)
    assert not autosplit.load_profile("daily").verified


def test_errors_name_the_profile(saved, machine):
    with pytest.raises(AutosplitError, match="split is for more cards"):
        autosplit.check(profile="daily", gpus=machine(order=(1,)))
    saved[1].write_text(saved[1].read_text().replace(".json", "-moved.json"))
    with pytest.raises(AutosplitError, match=r"does not exist.*\n.*daily\.json"):
        autosplit.plan(profile="daily", gpus=machine())


def test_a_saved_context_is_never_lowered(saved, machine):
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(profile="daily", gpus=machine(used="8GB"))
    assert miss.value.plan.context == 8192
    assert not autosplit.check(profile="daily", gpus=machine(used="8GB")).fits


@pytest.mark.slow
def test_the_commands(cli, snapshot):
    options = ["--gpus", "2x3060,3070", "--platform", "linux"]
    split = cli("plan", snapshot(MODEL), *options, "--save", "my 32b", "--json").json["split"]
    assert cli("plan", "--profile", "my 32b", *options, "--print", "split").out == f"{split}\n"
    assert split in cli("profile", "list").out and split in cli("profile", "show", "my 32b").out
    assert "Did you mean my 32b?" in cli("profile", "show", "my32b").err
    assert cli("plan", snapshot(MODEL), "--gpus", "3070", "--save", "my 32b").status == 1
    assert autosplit.load_profile("my 32b").split == split
    assert cli("profile", "remove", "my 32b").status == 0 and profile_names() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["../out", "a/b", "..\\out", "/tmp/x", "C:x", "..", ".x", "", "nul", "a.json", "x" * 99]
)
def test_names_cannot_leave_the_folder(name, saved, tmp_path):
    before = set(tmp_path.rglob("*"))
    for action in (lambda: autosplit.save_profile(name, saved[0]), lambda: remove_profile(name)):
        with pytest.raises(AutosplitError, match="cannot name a profile"):
            action()
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "Upgrade autosplit"),
        (lambda text: text.replace('"batch"', '"batches"'), "settings.batches: this key is not known"),
        (lambda text: "{}", "not an autosplit profile"),
    ],
)
def test_a_damaged_or_newer_file_is_reported_and_left_alone(damage, words, saved, cli, snapshot):
    plan, path = saved
    path.write_text(text := damage(path.read_text()))
    autosplit.save_profile("other", plan)
    for command in (["profile", "show", "daily"], ["plan", snapshot(MODEL), "--gpus", "48GB", "--save", "daily"]):
        result = cli(*command)
        assert result.status == 2 and words in result.err
    listing = cli("profile", "list")
    assert "other" in listing.out and words in listing.err
    assert path.read_text() == text


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
@pytest.mark.parametrize(("mode", "words"), [(0o555, "Cannot write"), (0o000, "AUTOSPLIT_HOME|Cannot write")])
def test_a_config_folder_without_permission(mode, words, saved, monkeypatch):
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.setenv("AUTOSPLIT_HOME", home)
        Path(home).chmod(mode)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root would be allowed anyway
        try:
            with pytest.raises(AutosplitError, match=words):
                autosplit.save_profile("x", saved[0])
        finally:
            os.seteuid(user)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_an_unreadable_folder_is_not_taken_for_an_empty_one(cli, monkeypatch):
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.setenv("AUTOSPLIT_HOME", home)
        Path(home).chmod(0o755)
        assert cli("profile", "list").status == 0
        (Path(home) / "profiles").mkdir(mode=0o000)
        user = os.geteuid()
        os.seteuid(user or 65534)
        try:
            result = cli("profile", "list")
        finally:
            os.seteuid(user)
    assert result.status == 2 and "Permission denied" in result.err


def test_a_bare_split_says_which_context_it_saved(cli, snapshot):
    model = snapshot("llama-3.1-8b exl3")
    result = cli("plan", model, "--gpus", "3090", "--save", "p", "--print", "split")
    assert "context of 8,192 tokens" in result.err and "Up to 131,072 fit" in result.err


def test_an_added_draft_is_the_only_change_that_is_named(cli, snapshot):
    model = snapshot("llama-3.1-8b exl3")
    cli("plan", model, "--gpus", "3090,3060", "--context", "4k", "--save", "p")
    err = cli("plan", "--profile", "p", "--gpus", "3090,3060", "--draft", model).err
    assert "was saved, a draft model was added (--draft)." in err and "differently" not in err


def test_the_hf_variant_and_sizes_in_thousands_are_saved(cli, snapshot):
    options = ["--gpus", "2x3090", "--json"]
    first = cli("plan", snapshot(MODEL), "--loader", "ExLlamav2_HF", "--overhead", "1,024MB", "--save", "p", *options)
    again = cli("plan", "--profile", "p", *options)
    assert again.json["gpus"] == first.json["gpus"] and "Since the profile" not in again.err


def test_a_home_that_cannot_be_written(saved, monkeypatch):
    monkeypatch.setenv("AUTOSPLIT_HOME", str(saved[1]))
    with pytest.raises(AutosplitError, match="AUTOSPLIT_HOME sets another folder"):
        autosplit.save_profile("x", saved[0])


SAVER = """
import autosplit, os, pathlib, sys, time
model, number, start = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
plan = autosplit.plan(model, gpus="3090", context=1000 + number, flash_attn=True)
autosplit.Profile
print("ready", flush=True)
while not start.exists():
    time.sleep(0.01)
"""


def start_saver(tmp_path, number, ending):
    command = [sys.executable, "-c", SAVER + ending, tmp_path / "tiny.json", str(number), tmp_path / "start"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent)


@pytest.mark.slow
def test_twenty_processes_saving_at_once(tmp_path):
    write_snapshot_of("tiny gptq", tmp_path / "tiny.json")
    ending = "for _ in range(5):\n autosplit.save_profile(f'own-{number}', plan), autosplit.save_profile('all', plan)"
    savers = [start_saver(tmp_path, number, ending) for number in range(20)]
    assert all(saver.stdout.readline() for saver in savers)
    (tmp_path / "start").touch()
    assert [(saver.communicate(), saver.returncode)[1] for saver in savers] == [0] * 20
    own = [autosplit.load_profile(f"own-{number}") for number in range(20)]
    assert [profile.settings.context for profile in own] == list(range(1000, 1020))
    assert autosplit.load_profile("all") in own and len(list((tmp_path / "home" / "profiles").iterdir())) == 21


def test_a_kill_in_mid_write(tmp_path):
    plan = autosplit.plan(write_snapshot_of("tiny gptq", tmp_path / "tiny.json"), gpus="3090")
    path = autosplit.save_profile("daily", plan)
    before = path.read_bytes()
    (tmp_path / "start").touch()
    stall = "os.fsync = lambda file: (os.ftruncate(file, 100), print('half', flush=True), time.sleep(60))\n"
    with start_saver(tmp_path, 0, stall + "autosplit.save_profile('daily', plan)") as saver:
        assert [saver.stdout.readline().strip() for _ in range(2)] == [b"ready", b"half"]
        saver.kill()
    assert path.read_bytes() == before and profile_names() == ["daily"]
    autosplit.save_profile("daily", replace(plan, verified=True))
    assert autosplit.load_profile("daily").verified


def test_a_saved_map_that_misses_is_shown_and_sent_back_to_plan(cli, snapshot):
    cards = ["--gpus", "4GB,4GB", "--platform", "linux"]
    saved = cli("plan", snapshot("llama-3.1-8b@8 fp16"), *cards, "--context", 512, "--save", "m", "--json").json
    command = ["check", "--profile", "m", *cards, "--context", "8k"]
    miss = cli(*command, "--json").json
    assert (miss["fits"], miss["device_map"], cli(*command).status) == (False, saved["device_map"], 1)
    assert all("plan --profile" in remedy["description"] and not remedy["flags"] for remedy in miss["remedies"])
