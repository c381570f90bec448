"""`profile apply --tabby`: a saved plan in the model's tabby_config.yml."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.result import Plan
from autosplit.common.errors import AutosplitError
from autosplit.common.text import one_line
from autosplit.hosts.recognition import TABBY, source_of
from autosplit.hosts.settings import Change, common_warnings, find_model, host_folder, saved_plan
from autosplit.hosts.tabby_values import draft_values, model_values, with_lists_in_brackets
from autosplit.hosts.yaml_dialects import TabbyYaml
from autosplit.hosts.yaml_file import YamlFile
from autosplit.loaders import loader_named
from autosplit.options import PathLike

_TABBY_RESETS = {"tensor_parallel": False, "cpu_moe_offload_layers": 0, "cpu_moe_split_experts": 0}
_TABBY_RESETS |= {"vision": False, "vision_offload": False}
_TABBY_ASYNC_VARIABLE = "TABBY_MEMORY_CUDA_MALLOC_ASYNC"
_TABBY_ASYNC_DEFAULT = re.compile(r"\bcuda_malloc_async:[^=\n]*=\s*(?:Field\(\s*(?:default\s*=\s*)?)?(True|False)\b")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")  # as pydantic reads them


def for_tabby(profile: PathLike, given: Path, models: Path | None) -> Change:
    root = host_folder(TABBY, given, "--tabby")
    config = YamlFile.read(root / "config.yml", TabbyYaml())
    models = models or root / str(_configured(config, "model", "model_dir") or "models")
    saved = ProfileInUse.open(profile)
    if (folder := find_model(saved, models)) is None:
        raise AutosplitError(
            f"{one_line(saved.profile.model.name)} is not in {one_line(models)}. Put it there, or give --model-dir."
        )
    _, plan = saved_plan(saved, folder, loader_named(saved.profile.loader.name).name)  # it has no _HF variants
    if not (root / "backends" / plan.loader).is_dir() and plan.loader != "exllamav3":
        raise AutosplitError(f"This release of TabbyAPI has no backend {plan.loader}. Save a profile for exllamav3.")

    file = YamlFile.read(folder / "tabby_config.yml", TabbyYaml())
    warnings = list(common_warnings(saved, plan))
    if not plan._origin.recipe.draft_split and _loads_a_draft(config, file):
        warnings.append(
            "TabbyAPI is set to load a draft model, and the profile has no room for one. Plan with --draft or --mtp."
        )
    if plan.loader == "exllamav3" and (fix := _how_to_turn_off_async_allocator(root, config)):
        warnings.append(
            "This TabbyAPI uses cudaMallocAsync, which may need more than the profile allows for. "
            f"{fix}, or start it with `autosplit run`."
        )
    return Change(file, partial(_with_settings, plan, config), warnings)


def _with_settings(plan: Plan, config: YamlFile, file: YamlFile) -> YamlFile:
    values = model_values(plan)
    for key, off in _TABBY_RESETS.items():
        # TabbyAPI does not validate tabby_config.yml, so even the words `no` and `off` turn a switch on there.
        if file.section("model").get(key) or _configured(config, "model", key):
            values.setdefault(key, off)
    file = file.with_values("model", with_lists_in_brackets(values))
    draft = plan._origin.recipe.draft_recipe
    if drafting := draft_values(plan, draft.path if draft else None, plan.cache):
        return file.with_values("draft_model", with_lists_in_brackets(drafting))
    return file


def _configured(config: YamlFile, section: str, key: str) -> Any:
    """As in TabbyAPI, a variable outranks config.yml."""
    return os.environ.get(f"TABBY_{section}_{key}".upper(), config.section(section).get(key))


def _loads_a_draft(config: YamlFile, file: YamlFile) -> bool:
    mode, name = (
        file.section("draft_model").get(key, _configured(config, "draft_model", key))
        for key in ("draft_mode", "draft_model_name")
    )
    return mode == "mtp" or (bool(name) and mode in (None, "model"))


def _how_to_turn_off_async_allocator(root: Path, config: YamlFile) -> str | None:
    """None if it is off. As in TabbyAPI, a variable outranks config.yml, and that the default of this very release."""
    if (variable := os.environ.get(_TABBY_ASYNC_VARIABLE)) is not None:
        return None if variable.lower() in _FALSE_WORDS else f"Set {_TABBY_ASYNC_VARIABLE}=false"
    setting = config.section("memory").get("cuda_malloc_async")
    if setting is None:
        default = _TABBY_ASYNC_DEFAULT.search(source_of(root / "common/config_models.py"))
        setting = default[1] if default else "cudaMallocAsync" in source_of(root / "main.py")
    return None if str(setting).lower() in _FALSE_WORDS else "Set cuda_malloc_async: false under memory in config.yml"
