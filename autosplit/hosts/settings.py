"""`profile apply`: a saved plan as a host's own settings for that model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import SingleQuotedScalarString

from autosplit.api.presenting import present
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request, read_request
from autosplit.api.result import Plan
from autosplit.api.solving import judge_profile, solution_of
from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.hosts.hook.webui_llama import planned_arguments
from autosplit.hosts.recognition import TABBY, WEBUI, host_in, source_of
from autosplit.hosts.yaml_file import YamlFile
from autosplit.loaders import loader_named
from autosplit.loaders.exllamav3 import cache_bits
from autosplit.loaders.llama_cpp.cache_types import USUAL as _WEBUI_LLAMA_CACHES
from autosplit.loaders.llama_cpp.overrides import NO_PIPELINING
from autosplit.options import PathLike

_WEBUI_LOADERS = {"exllama": "ExLlama", "exllamav2": "ExLlamav2", "exllamav3": "ExLlamav3", "autogptq": "AutoGPTQ"}
_WEBUI_LOADERS["llama.cpp"] = "llama_cpp_server"
_WEBUI_CHUNK = 2048
_OLD_CACHE_SWITCHES = {"fp8": "cache_8bit", "q4": "cache_4bit"}
# Settings that would undo the plan, with their harmless values. They are written only where the file has set them.
_WEBUI_RESETS = {"autosplit": False, "enable_tp": False, "cfg_cache": False, "model_draft": "None"}
_WEBUI_RESETS |= dict.fromkeys(_OLD_CACHE_SWITCHES.values(), False)
_WEBUI_RESETS |= {"streaming_llm": False, "split_mode": "layer", "row_split": False, "mmproj": "None"}
_WEBUI_RESETS["spec_type"] = "none"
_WEBUI_OVERRIDES = re.compile(
    r"--((?:gpu|tensor).split|autosplit|enable.tp|ctx.size|max_seq_len|cache.\w+|cfg.cache|model.draft|loader"
    r"|(?:n.)?gpu.layers|ubatch.size|parallel|cpu.moe|spec.type)\b"
)
_TABBY_RESETS = {"tensor_parallel": False, "cpu_moe_offload_layers": 0, "cpu_moe_split_experts": 0}
_TABBY_RESETS |= {"vision": False, "vision_offload": False}
_TABBY_ASYNC_VARIABLE = "TABBY_MEMORY_CUDA_MALLOC_ASYNC"
_TABBY_ASYNC_DEFAULT = re.compile(r"\bcuda_malloc_async:[^=\n]*=\s*(?:Field\(\s*(?:default\s*=\s*)?)?(True|False)\b")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")  # as pydantic reads them


@dataclass(frozen=True)
class Change:
    file: YamlFile
    warnings: list[str]


def for_webui(profile: PathLike, root: Path, models: Path | None) -> Change:
    _require(WEBUI, root, "--webui")
    flags = source_of(root / "modules/shared.py")
    models = models or root / ("user_data/models" if "user_data" in flags else "models")
    if not models.is_dir():
        raise AutosplitError(f"There is no folder {models}. Give the web UI's with --model-dir.")
    saved = ProfileInUse.open(profile)
    folder = _find_model(saved, models)
    request, plan = _saved_plan(saved, folder)
    instead = f"Start the web UI with `autosplit run`, and give it the split profile:{saved.path.stem}."
    loader = _WEBUI_LOADERS.get(plan.loader)
    if plan.device_map and not (
        loader and request.planner.judge(request.settings_at(plan.context), plan.split or "").fits
    ):
        raise AutosplitError(f"This plan is a device map, which the web UI's settings cannot hold. {instead}")
    if plan.draft_split:
        raise AutosplitError(f"The web UI's settings cannot give a draft its own split. {instead}")
    if not re.search(rf"\b{loader}_loader\b", source_of(root / "modules/models.py")):
        raise AutosplitError(f"This release of the web UI has no loader {loader}. Save a profile for one that it has.")
    usual_chunk = plan.chunk in (None, min(_WEBUI_CHUNK, plan.cache_tokens), _WEBUI_CHUNK)
    if plan.loader == "llama.cpp":
        values = _llama_values(request, plan, flags, instead)
    elif plan.batch > 1 or not usual_chunk or request.options.get("cache_tokens"):
        raise AutosplitError("The web UI has no --batch, --chunk or --cache-tokens. Save the profile without them.")
    else:
        values = {"loader": loader, **_webui_values(request, plan, flags)}
    file, name = YamlFile.read(models / "config-user.yaml"), folder.name if folder else saved.profile.model.name
    name = next(iter(request.loader.model.headers.files)) if plan.loader == "llama.cpp" else name
    matching = [key for key in file.content if _matches(key, name)]
    for key in matching:
        resets = {each: off for each, off in _WEBUI_RESETS.items() if file.section(key).get(each, off) != off}
        values |= resets | values
    warnings = [*_common_warnings(saved, plan), *_webui_warnings(request, plan, root)]
    if folder is None:
        warnings.append(f"{name} is not in {models}. The settings apply once a model of that name is.")
    return Change(file.with_values(_key_for(name, matching, file), values), warnings)


def for_tabby(profile: PathLike, root: Path, models: Path | None) -> Change:
    _require(TABBY, root, "--tabby")
    config = YamlFile.read(root / "config.yml")
    models = models or root / str(config.section("model").get("model_dir") or "models")
    saved = ProfileInUse.open(profile)
    if (folder := _find_model(saved, models)) is None:
        raise AutosplitError(f"{saved.profile.model.name} is not in {models}. Put it there, or give --model-dir.")
    _, plan = _saved_plan(saved, folder)
    if not (root / "backends" / plan.loader).is_dir() and plan.loader != "exllamav3":
        raise AutosplitError(f"This release of TabbyAPI has no backend {plan.loader}. Save a profile for exllamav3.")

    recipe, file = plan._origin.recipe, YamlFile.read(folder / "tabby_config.yml")
    bits = cache_bits(plan.cache)
    cache = plan.cache.upper() if plan.cache in ("fp16", "q8", "q6", "q4") else f"{bits[0]},{bits[1]}"
    values: dict[str, Any] = {"gpu_split": _in_brackets(recipe.split), "gpu_split_auto": False}
    values |= {
        "max_seq_len": plan.context,
        "cache_size": plan.cache_tokens,
        "cache_mode": cache,
        "chunk_size": plan.chunk,
    }
    values |= {
        key: off
        for key, off in _TABBY_RESETS.items()
        if file.section("model").get(key) or config.section("model").get(key)
    }
    values |= {"vision": True} if plan.vision else {}
    values |= {"cpu_moe_offload_layers": plan.cpu_moe} if plan.cpu_moe else {}
    values |= {"max_batch_size": recipe.options["slots"]} if "slots" in recipe.options else {}
    file = file.with_values("model", values)
    warnings = list(_common_warnings(saved, plan))
    if draft_split := recipe.draft_split:
        drafting: dict[str, Any] = {"draft_mode": "mtp"}
        if draft := recipe.draft_recipe:
            drafting = {
                "draft_mode": "model",
                "draft_model_dir": str(draft.path.parent),
                "draft_model_name": draft.path.name,
            }
        split = {"draft_gpu_split": _in_brackets(draft_split)} if len(recipe.cards) > 1 else {}
        file = file.with_values("draft_model", {**drafting, **split, "draft_cache_mode": cache})
    elif (draft_settings := config.section("draft_model") | file.section("draft_model")).get("draft_mode") == "mtp" or (
        draft_settings.get("draft_model_name") and draft_settings.get("draft_mode") in (None, "model")
    ):
        warnings.append(
            "TabbyAPI is set to load a draft model, and the profile has no room for one. Plan with --draft or --mtp."
        )
    if plan.loader == "exllamav3" and (fix := _how_to_turn_off_async_allocator(root, config)):
        warnings.append(
            "This TabbyAPI uses cudaMallocAsync, which may need more than the profile allows for. "
            f"{fix}, or start it with `autosplit run`."
        )
    return Change(file, warnings)


def _how_to_turn_off_async_allocator(root: Path, config: YamlFile) -> str | None:
    """None if it is off. As in TabbyAPI, a variable outranks config.yml, and that the default of this very release."""
    if (variable := os.environ.get(_TABBY_ASYNC_VARIABLE)) is not None:
        return None if variable.lower() in _FALSE_WORDS else f"Set {_TABBY_ASYNC_VARIABLE}=false"
    setting = config.section("memory").get("cuda_malloc_async")
    if setting is None:
        default = _TABBY_ASYNC_DEFAULT.search(source_of(root / "common/config_models.py"))
        setting = default[1] if default else "cudaMallocAsync" in source_of(root / "main.py")
    return None if str(setting).lower() in _FALSE_WORDS else "Set cuda_malloc_async: false under memory in config.yml"


def _require(host: str, root: Path, option: str) -> None:
    if host_in(root) != host:
        script = "server.py" if host == WEBUI else "main.py"
        raise AutosplitError(f"{option}: {root} is not {host}'s folder. Give the one that holds its {script}.")


def _find_model(saved: ProfileInUse, models: Path) -> Path | None:
    """The profile's model among the host's: the same folder or a link to it, or else one that is named like it."""
    model, source = saved.profile.model, Path(saved.model()[0]).resolve()
    if model.source.lower().endswith(".gguf"):
        return next((file for file in models.rglob("*.gguf") if file.name == source.name), None)
    source = source.parent if source.suffix == ".safetensors" else source
    folders = [folder for pattern in ("*", "*/*", "*/*/*") for folder in models.glob(pattern) if folder.is_dir()]
    from_hub = model.source.replace("/", "_")
    names = [f"{from_hub}_{model.revision}", from_hub] if model.revision else []
    names += [source.name, model.name]
    same = (folder for folder in folders if folder.resolve() == source)
    return next(same, None) or next((folder for name in names for folder in folders if folder.name == name), None)


def _saved_plan(saved: ProfileInUse, folder: Path | None) -> tuple[Request, Plan]:
    """The profile's split, checked on its own cards, because the host may be using the real ones."""
    model = None if folder is None or saved.profile.model.source.endswith(".safetensors") else folder
    request = read_request(model, {"profile": saved.path}, machine=saved.described_machine())
    if request.loader.model.fingerprint != saved.profile.model.fingerprint:
        raise AutosplitError(
            f"{folder or saved.profile.model.source} is not the model that the profile was saved for. Plan it again."
        )
    plan = present(solution_of(request, judge_profile(request, request.asked_settings, saved), checked=True))
    if not plan.fits:
        raise AutosplitError(f"The profile's split does not fit its own cards. {plan.problem} Plan it again.")
    return request, plan


def _webui_values(request: Request, plan: Plan, flags: str) -> dict[str, Any]:
    if plan.device_map:
        sizes = {f"gpu_memory_{card}": round(size * 1024) for card, size in enumerate(plan._origin.recipe.split)}
        return sizes | {
            "no_inject_fused_attention": True,
            "no_inject_fused_mlp": True,
            "truncation_length": plan.context,
        }
    # Quoted, because a lone number would reach the loader as one.
    values: dict[str, Any] = {"gpu_split": SingleQuotedScalarString(plan.split or "")}
    values["ctx_size" if re.search("ctx[-_]size", flags) else "max_seq_len"] = plan.context
    if re.search("cache[-_]type", flags):
        values["cache_type"] = plan.cache
    elif plan.loader == "exllamav2":
        switches = {cache: name for cache, name in _OLD_CACHE_SWITCHES.items() if name in flags}
        if plan.cache not in ("fp16", *switches):
            raise AutosplitError(f"This release of the web UI has no {plan.cache} cache. Save a profile with another.")
        values |= {name: plan.cache == cache for cache, name in switches.items()}
    if plan.loader == "exllamav2":
        kernels = plan._origin.recipe.kernels
        values |= {"no_flash_attn": "flash" not in kernels, "no_xformers": "xformers" not in kernels}
        if "--no_sdpa" in plan.flags:
            values["no_sdpa"] = True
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
    values |= {"tensor_split": SingleQuotedScalarString(plan.split or ""), "cache_type": plan.cache}
    return values | {"ubatch_size": plan.chunk, "parallel": plan.batch, "cpu_moe": bool(plan.cpu_moe)}


def _common_warnings(saved: ProfileInUse, plan: Plan) -> Iterator[str]:
    if saved.profile.loader.release is None and loader_named(plan.loader).uses_torch:
        yield f"The profile does not know the host's release of {plan.loader}. Save it with --python set to the host's."
    if plan.peer_fix and saved.profile.settings.peer_fix is True and plan.loader != "exllama":
        yield "The host's settings cannot carry the peer fix. `autosplit run` applies it."


def _webui_warnings(request: Request, plan: Plan, root: Path) -> Iterator[str]:
    for file in (root / "user_data/CMD_FLAGS.txt", root / "CMD_FLAGS.txt"):
        if flags := _WEBUI_OVERRIDES.findall(re.sub(r"(?m)^\W*#.*", "", source_of(file))):
            yield f"At start-up, {listed(f'--{flag}' for flag in flags)} in {file} will outrank these settings."
    if plan.loader == "exllamav3" and not plan.vision and request.loader.model.vision_modules:
        yield "The web UI always loads the vision tower, and the profile has no room for it. Save it with --vision."
    if NO_PIPELINING in plan.flags:
        yield f"Put override-tensor={NO_PIPELINING} in the web UI's extra flags, or the server may abort."
    if "slots" in plan._origin.recipe.options:
        yield "The web UI keeps state for 16 sequences, and the profile for one. `autosplit run` plans for that."


def _matches(pattern: object, name: str) -> bool:
    try:
        return bool(re.match(str(pattern).lower(), name.lower()))
    except re.error:
        return False


def _key_for(name: str, matching: list[Any], file: YamlFile) -> str:
    """The key to write the settings under. The web UI reads keys as regexes, and the last one that matches wins."""
    exact = re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", name) + "$"
    if matching and str(matching[-1]).lower().lstrip("^") in (exact.lower(), f"{name}$".lower()):
        return str(matching[-1])
    while exact in file.content:
        exact = f"^{exact}"
    return exact


def _in_brackets(numbers: list[float]) -> CommentedSeq:
    sequence = CommentedSeq(int(number) if number.is_integer() else number for number in numbers)
    sequence.fa.set_flow_style()
    return sequence
