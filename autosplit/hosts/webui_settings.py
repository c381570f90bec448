"""`profile apply --webui`: a saved plan in the web UI's config-user.yaml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter

from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request
from autosplit.api.result import Plan
from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed, one_line
from autosplit.hosts.hook.webui_llama import planned_arguments
from autosplit.hosts.hook.webui_loads import STATE_SLOTS, reads_prompt_in_one_pass
from autosplit.hosts.recognition import WEBUI, source_of
from autosplit.hosts.settings import Change, common_warnings, find_model, host_folder, saved_plan
from autosplit.hosts.webui_folders import WebUIFolders
from autosplit.hosts.webui_values import EXLLAMA_CHUNK, EXLLAMAS, kernel_switches
from autosplit.hosts.yaml_dialects import WebUIYaml
from autosplit.hosts.yaml_file import CannotEdit, YamlFile
from autosplit.loaders import is_hf_variant
from autosplit.loaders.llama_cpp.cache_types import USUAL as _WEBUI_LLAMA_CACHES
from autosplit.loaders.llama_cpp.overrides import NO_PIPELINING
from autosplit.options import PathLike

_WEBUI_LOADERS = EXLLAMAS | {"autogptq": "AutoGPTQ", "llama.cpp": "llama_cpp_server"}
_BY_LAYERS = "Update it, or save the profile without --tensor-parallel."
_OLD_CACHE_SWITCHES = {"fp8": "cache_8bit", "q4": "cache_4bit"}
# Settings that would undo the plan, with their harmless values. They are written only where the file has set them.
_WEBUI_RESETS = {"autosplit": False, "enable_tp": False, "cfg_cache": False, "model_draft": "None"}
_WEBUI_RESETS |= dict.fromkeys(_OLD_CACHE_SWITCHES.values(), False)
_WEBUI_RESETS |= {"streaming_llm": False, "split_mode": "layer", "row_split": False, "mmproj": "None"}
_WEBUI_RESETS["spec_type"] = "none"
_WEBUI_OVERRIDES = re.compile(
    r"--((?:gpu|tensor).split|autosplit|enable.tp|tp.backend|split.mode|ctx.size|max_seq_len|cache.\w+|cfg.cache|model.draft|loader"
    r"|(?:n.)?gpu.layers|ubatch.size|parallel|cpu.moe|spec.type)\b"
)


def for_webui(profile: PathLike, given: Path, models: Path | None) -> Change:
    root = host_folder(WEBUI, given, "--webui")
    folders = WebUIFolders(root)
    flags = source_of(root / "modules/shared.py")
    models = models or folders.models
    if not models.is_dir():
        raise AutosplitError(f"There is no folder {one_line(models)}. Give the web UI's with --model-dir.")
    saved = ProfileInUse.open(profile)
    folder = find_model(saved, models)
    request, plan = saved_plan(saved, folder, saved.profile.loader.name)
    instead = f"Start the web UI with `autosplit run`, and give it the split profile:{saved.path.stem}."
    loader = _WEBUI_LOADERS.get(plan.loader)
    if is_hf_variant(saved.profile.loader.name):
        loader = f"{loader}_HF"
    if plan.device_map and not (
        loader and request.planner.judge(request.settings_at(plan.context), plan.split or "").fits
    ):
        raise AutosplitError(f"This plan is a device map, which the web UI's settings cannot hold. {instead}")
    if plan.draft_split:
        raise AutosplitError(f"The web UI's settings cannot give a draft its own split. {instead}")
    if not re.search(rf"\b{loader}_loader\b", source_of(root / "modules/models.py")):
        raise AutosplitError(f"This release of the web UI has no loader {loader}. Save a profile for one that it has.")
    if loader == "ExLlamav3_HF" and reads_prompt_in_one_pass(source_of(root / "modules/exllamav3_hf.py")):
        raise AutosplitError(
            f"This release's {loader} reads a prompt in one pass, which autosplit does not plan. Update the web UI."
        )
    usual_chunk = plan.chunk in (None, min(EXLLAMA_CHUNK, plan.cache_tokens), EXLLAMA_CHUNK)
    if plan.loader == "llama.cpp":
        values = _llama_values(request, plan, flags, instead)
    elif plan.batch > 1 or not usual_chunk or request.options.get("cache_tokens"):
        raise AutosplitError("The web UI has no --batch, --chunk or --cache-tokens. Save the profile without them.")
    else:
        values = {"loader": loader, **_webui_values(request, plan, flags)}
    name = folder.name if folder else saved.profile.model.name
    name = next(iter(request.loader.model.headers.files)) if plan.loader == "llama.cpp" else name
    file = YamlFile.read(models / "config-user.yaml", WebUIYaml(folders.encoding))
    warnings = [*common_warnings(saved, plan), *_webui_warnings(request, plan, folders)]
    if folder is None:
        warnings.append(
            f"{one_line(name)} is not in {one_line(models)}. The settings apply once a model of that name is."
        )
    if unreadable := [str(key) for key in file.content if not _is_pattern(key)]:
        warnings.append(
            f"The web UI takes each key in {one_line(file.path)} for a regex, and fails at {listed(unreadable)}. "
            "Put a backslash before each of + * ( [ in a name, and quotes around a number."
        )
    return Change(file, partial(_with_settings, name, values), warnings)


def _webui_values(request: Request, plan: Plan, flags: str) -> dict[str, Any]:
    if plan.device_map:
        sizes = {f"gpu_memory_{card}": round(size * 1024) for card, size in enumerate(plan._origin.recipe.split)}
        return sizes | {
            "no_inject_fused_attention": True,
            "no_inject_fused_mlp": True,
            "truncation_length": plan.context,
        }
    values: dict[str, Any] = {"gpu_split": plan.split}
    values["ctx_size" if re.search("ctx[-_]size", flags) else "max_seq_len"] = plan.context
    if re.search("cache[-_]type", flags):
        values["cache_type"] = plan.cache
    elif plan.loader == "exllamav2":
        switches = {cache: name for cache, name in _OLD_CACHE_SWITCHES.items() if name in flags}
        if plan.cache not in ("fp16", *switches):
            raise AutosplitError(f"This release of the web UI has no {plan.cache} cache. Save a profile with another.")
        values |= {name: plan.cache == cache for cache, name in switches.items()}
    if plan.tensor_parallel:
        if not re.search("enable[-_]tp", flags):
            raise AutosplitError(f"This release of the web UI has no tensor parallelism. {_BY_LAYERS}")
        values |= {"enable_tp": True, "tp_backend": "native"}
    if plan.loader == "exllamav2":
        values |= kernel_switches(plan)
    return values


def _llama_values(request: Request, plan: Plan, flags: str, instead: str) -> dict[str, Any]:
    if "ubatch" not in flags or "parallel" not in flags:
        raise AutosplitError(f"This release of the web UI cannot set llama.cpp's ubatch and slots. {instead}")
    if "flash" not in plan._origin.recipe.kernels:
        raise AutosplitError("The web UI always uses flash attention. Save the profile without --no-flash-attn.")
    if plan.cpu_moe not in (0, len(request.loader.model.layers)):
        raise AutosplitError(
            f"The web UI's settings keep all experts on the host or none. {instead} "
            f"Add --extra-flags n-cpu-moe={plan.cpu_moe}."
        )
    unheld = {
        "the names of its devices (-dev)": "-dev" in plan.flags,
        "tensor overrides": plan.override_tensor,
        "a projector's card": plan.vision,
        f"the {plan.cache} cache": plan.cache not in _WEBUI_LLAMA_CACHES,
        "MTP": plan.mtp and "draft-mtp" not in flags,
    }
    if names := [name for name, is_planned in unheld.items() if is_planned]:
        raise AutosplitError(f"The web UI's settings cannot hold {listed(names, last='or')}. {instead}")
    values: dict[str, Any] = {"loader": plan.loader, **planned_arguments(plan.flags)}
    if "draft-mtp" in flags and request.loader.model.prediction_layers:  # or the web UI turns MTP on by itself
        values["spec_type"] = "draft-mtp" if plan.mtp else "none"
    if plan.tensor_parallel:
        if not (re.search("split[-_]mode", flags) and re.search("['\"]tensor['\"]", flags)):
            raise AutosplitError(f"This release of the web UI has no split mode `tensor`. {_BY_LAYERS}")
        values["split_mode"] = "tensor"
    values |= {"tensor_split": plan.split, "cache_type": plan.cache}
    return values | {"ubatch_size": plan.chunk, "parallel": plan.batch, "cpu_moe": bool(plan.cpu_moe)}


def _webui_warnings(request: Request, plan: Plan, folders: WebUIFolders) -> Iterator[str]:
    if flags := [found[0] for found in map(_WEBUI_OVERRIDES.match, folders.saved_flags) if found]:
        yield f"At start-up, {listed(flags)} in {one_line(folders.flags_file)} will outrank these settings."
    loads_vision = plan.loader == "exllamav3" and not is_hf_variant(request.options.get("loader"))
    if loads_vision and not plan.vision and request.loader.model.vision_modules:
        yield "The web UI always loads the vision tower, and the profile has no room for it. Save it with --vision."
    if NO_PIPELINING in plan.flags:
        yield f"Put override-tensor={NO_PIPELINING} in the web UI's extra flags, or the server may abort."
    if int(plan._origin.recipe.options.get("slots", STATE_SLOTS)) < STATE_SLOTS:
        yield (
            f"The web UI keeps state for {STATE_SLOTS} sequences, and the profile for one. "
            "`autosplit run` plans for that."
        )


def _with_settings(name: str, values: dict[str, Any], file: YamlFile) -> YamlFile:
    """The web UI reads the keys as regexes. It applies every section that matches, so the last one wins."""
    matching = [key for key in file.content if _matches(key, name)]
    for key in matching:
        section = file.section(key)
        resets = {each: off for each, off in _WEBUI_RESETS.items() if section.get(each, off) != off}
        values = values | resets | values  # the plan's keys come first, and its values win
        if "gpu_layers" in values and "n_gpu_layers" in section:  # an older name, which the web UI still reads
            values["n_gpu_layers"] = values["gpu_layers"]
    exact = re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", name) + "$"
    if matching and matching[-1].lower().lstrip("^") in (exact.lower(), f"{name}$".lower()):
        with suppress(CannotEdit):  # other models share its section through an anchor, so it gets one more
            return file.with_values(matching[-1], values)
    while exact in file.content:
        exact = f"^{exact}"
    return file.with_values(exact, values)


def _matches(key: Any, name: str) -> bool:
    return _is_pattern(key) and bool(re.match(key.lower(), name.lower()))


def _is_pattern(key: object) -> bool:
    if not isinstance(key, str):
        return False
    try:
        with catch_warnings():
            simplefilter("ignore", FutureWarning)  # about names with [[ or -- in brackets
            re.compile(key.lower())
    except (re.error, OverflowError):
        return False
    return True
