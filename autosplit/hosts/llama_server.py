"""`llama-server ... --tensor-split auto`. It loads one model, so its command line is planned before it starts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autosplit.api.profile_in_use import ProfileInUse
from autosplit.common.errors import AutosplitError
from autosplit.common.split_words import AUTO, profile_in, word_in
from autosplit.common.text import close_match
from autosplit.hosts.hook.llama_arguments import SPELLINGS, llama_load, settings_in, with_plan, without_split
from autosplit.hosts.hook.session import HostLoad, Session, Unplanned

_SET_BY = {"cache": {"CACHE_TYPE_K"}, "chunk": {"UBATCH", "BATCH"}, "batch": {"N_PARALLEL", "CTX_SIZE"}}


def server_position(command: Sequence[str]) -> int | None:
    """Where llama-server is in the command. It may follow a wrapper such as `nice`, but not a host's script."""
    for position, word in enumerate(command):
        if Path(word).name.lower().removesuffix(".exe") == "llama-server":
            return position
        if word.endswith((".py", ".sh", ".bat")):
            break
    return None


def planned_command(command: Sequence[str], position: int, launch: dict[str, Any]) -> list[str]:
    """The command with the plan's flags. If nothing fits, it shows the remedies and raises Refused."""
    program, words, session = command[: position + 1], command[position + 1 :], Session(launch)
    given = settings_in(words, os.environ)
    value = given.get("TENSOR_SPLIT") or (AUTO if launch["fit_context"] else "")
    word = word_in(value)
    if word and (profile := profile_in(word)) is not None and not given.keys() & {"MODEL", "HF_REPO"}:
        source, revision = ProfileInUse.open(profile).model()
        is_on_the_hub = revision and str(source).endswith(".gguf")
        words = [*words, "-hf", *_hub_file(str(source))] if is_on_the_hub else [*words, "-m", str(source)]
        given = settings_in(words, os.environ)
    if not word and re.search("[a-zA-Z]", value):
        raise AutosplitError(f"--tensor-split takes numbers, auto or profile:NAME.{close_match(value, [AUTO])}")
    if not value:
        session.say("Nothing was planned. Add --tensor-split auto.")
    elif word or "CTX_SIZE" in given:  # numbers cannot be judged for a context that llama.cpp chooses
        try:
            load = llama_load(given, SPELLINGS)
            if word and profile_in(word) is not None:
                _leave_to_profile(load, given)
            if "HF_REPO" in given:
                _follow_download(load, given)
            if (answer := session.prepare(load, word or value)).planned:
                return [*program, *with_plan(words, answer.recipe.flags)]
        except Unplanned as reason:
            if word:
                session.step_aside(reason)
    return [*program, *(without_split(words) if word else words)]


def _hub_file(source: str) -> list[str]:
    owner, name, file = source.split("/", 2)
    return [f"{owner}/{name}", "-hff", file]


def _leave_to_profile(load: HostLoad, given: dict[str, str]) -> None:
    load.has_settings = load.may_shorten = False
    for option, names in _SET_BY.items():
        if not given.keys() & names:
            del load.options[option]
    if "N_PARALLEL" not in given:
        load.settings["sequences"] = 0


def _follow_download(load: HostLoad, given: dict[str, str]) -> None:
    """With -hf the server takes Q4_K_M if there is one, and a vision projector without being asked."""
    from autosplit.profiler.sources.hub import Repository

    try:
        names = Repository(given["HF_REPO"].partition(":")[0], None).sizes
    except AutosplitError as error:
        raise Unplanned(str(error)) from None
    if load.model == f"{given['HF_REPO']}:Q4_K_M" and not any("q4_k_m" in name.lower() for name in names):
        load.model = given["HF_REPO"]  # which is planned if it has only one
    if "NO_MMPROJ" not in given and any("mmproj" in name.lower() for name in names):
        raise Unplanned("autosplit does not plan the vision projector that comes with this model. Add --no-mmproj")
