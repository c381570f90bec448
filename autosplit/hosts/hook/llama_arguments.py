"""Translating llama-server's command line into a request to the planner, and writing the plan back into it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from autosplit.hosts.hook.session import HostLoad, Unplanned

# Each setting is keyed by the name of its environment variable, without the prefix LLAMA_ARG_.
_VALUES = {
    "MODEL": "-m --model",
    "HF_REPO": "-hf -hfr --hf-repo",
    "HF_FILE": "-hff --hf-file",
    "TENSOR_SPLIT": "-ts --tensor-split",
    "N_GPU_LAYERS": "-ngl --gpu-layers --n-gpu-layers",
    "CTX_SIZE": "-c --ctx-size",
    "CACHE_TYPE_K": "-ctk --cache-type-k",
    "CACHE_TYPE_V": "-ctv --cache-type-v",
    "BATCH": "-b --batch-size",
    "UBATCH": "-ub --ubatch-size",
    "FLASH_ATTN": "-fa --flash-attn",
    "N_PARALLEL": "-np --parallel",
    "N_CPU_MOE": "-ncmoe --n-cpu-moe",
    "SPLIT_MODE": "-sm --split-mode",
    "CACHE_REUSE": "--cache-reuse",
}
_SWITCHES = {
    "CPU_MOE": "-cmoe --cpu-moe",
    "KV_UNIFIED": "-kvu --kv-unified",
    "SWA_FULL": "--swa-full",
    "CONTEXT_SHIFT": "--context-shift",
    "NO_MMPROJ": "--no-mmproj --no-mmproj-auto",
}
_NOT_PLANNED = {
    "DEVICE": "-dev --device",
    "OVERRIDE_TENSOR": "-ot --override-tensor",
    "OVERRIDE_KV": "--override-kv",
    "RPC": "--rpc",
    "NO_KV_OFFLOAD": "-nkvo --no-kv-offload",
    "MODEL_DRAFT": "-md --model-draft --spec-draft-model",
    "HFD_REPO": "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
    "BACKEND_SAMPLING": "-bs --backend-sampling",
    "MMPROJ": "-mm --mmproj -mmu --mmproj-url",
    "LORA": "--lora --lora-scaled --control-vector --control-vector-scaled",
    "EMBEDDINGS": "--embedding --embeddings --rerank --reranking",
}
_NAMES = {flag: name for name, flags in (_VALUES | _SWITCHES | _NOT_PLANNED).items() for flag in flags.split()}
# These stay on the user's command line. The plan's own flags replace all the other settings above.
_KEPT = ("MODEL", "HF_REPO", "HF_FILE", "BATCH", "SPLIT_MODE", "NO_MMPROJ", "CACHE_REUSE", "CONTEXT_SHIFT")
_ON, _OFF = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")
_USUAL_BATCH, _USUAL_UBATCH, _USUAL_SLOTS = 2048, 512, 4
SPELLINGS = {"--context": "-c", "--cache": "-ctk {0} -ctv {0}", "--chunk": "-ub", "--gpu-layers": "-ngl"}
SPELLINGS |= {"--cpu-moe": "-ncmoe", "--tensor-split": "-ts"}


def _arguments(words: Sequence[str]) -> Iterator[tuple[str | None, str, Sequence[str]]]:
    """Yield each argument's name (None if it is unknown), its value, and the words that it was written with."""
    position = 0
    while position < len(words):
        flag, equals, value = words[position].partition("=")
        name, count = _NAMES.get(flag.replace("_", "-")), 1
        if name not in _VALUES:
            value = flag
        elif not equals:
            value, count = "".join(words[position + 1 : position + 2]), 2
            if name == "FLASH_ATTN" and value not in (*_ON, *_OFF, "auto", "-1"):  # older builds took no value
                value, count = "on", 1
        yield name, value, words[position : position + count]
        position += count


def settings_in(words: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the settings by name. The command line overrides the variables, and a later flag an earlier one."""
    found = {name: variables[f"LLAMA_ARG_{name}"] for name in _NAMES.values() if variables.get(f"LLAMA_ARG_{name}")}
    found = {name: value for name, value in found.items() if name in _VALUES or value.lower() not in _OFF}
    return found | {name: value for name, value, _ in _arguments(words) if name}


def with_plan(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for name, _, own_words in _arguments(words):
        if name is None or name in _KEPT:
            kept += own_words
    return [*kept, *flags]


def without_split(words: Sequence[str]) -> list[str]:
    return [word for name, _, own in _arguments(words) if name != "TENSOR_SPLIT" for word in own]


def llama_load(given: Mapping[str, str], spellings: dict[str, str]) -> HostLoad:
    """Translate the result of `settings_in`. Raises Unplanned for settings that autosplit cannot plan."""

    def number(name: str, default: int) -> int:
        if not re.fullmatch(r"-?\d{1,10}", text := given.get(name, str(default)).strip(), re.ASCII):
            raise Unplanned(f"{_VALUES[name].split()[0]} takes a whole number, not {text!r}")
        return int(text)

    if unplanned := given.keys() & _NOT_PLANNED.keys():
        flags = _NOT_PLANNED[next(iter(unplanned))].split()
        long_flag = next(flag for flag in flags if flag.startswith("--"))
        raise Unplanned(f"autosplit does not plan llama.cpp with {long_flag}")
    if given.get("SPLIT_MODE", "layer") != "layer":
        raise Unplanned(f"autosplit does not plan llama.cpp with --split-mode {given['SPLIT_MODE']}")
    if (cache := given.get("CACHE_TYPE_K", "f16")) != given.get("CACHE_TYPE_V", "f16"):
        raise Unplanned("autosplit does not plan llama.cpp with unequal -ctk and -ctv")
    slots, total = number("N_PARALLEL", -1), number("CTX_SIZE", 0)
    if slots < 0:  # by default, llama-server has several slots that share one cache
        batch, sequences = 1, _USUAL_SLOTS
    elif "KV_UNIFIED" in given:
        batch, sequences = 1, slots
    else:  # the context is divided among the slots
        batch, sequences = max(1, slots), 0
    layers = None if given.get("N_GPU_LAYERS") in ("auto", "all") else number("N_GPU_LAYERS", -1)
    options = {
        "loader": "llama.cpp",
        "context": -(-total // batch) if total > 0 else None,
        "cache": cache,
        "batch": batch,
        "chunk": min(number("UBATCH", _USUAL_UBATCH) or 2**31, number("BATCH", _USUAL_BATCH)),
        "flash_attn": False if given.get("FLASH_ATTN") in _OFF else None,
        "gpu_layers": layers if layers is not None and layers >= 0 else None,
        "cpu_moe": "all" if "CPU_MOE" in given else number("N_CPU_MOE", 0) or None,
    }
    settings = {"sequences": sequences, "swa_full": "SWA_FULL" in given}
    settings["context_shift"] = "CONTEXT_SHIFT" in given or number("CACHE_REUSE", 0) > 0
    return HostLoad(_model(given), options, spellings, settings, may_shorten="CTX_SIZE" not in given)


def _model(given: Mapping[str, str]) -> str:
    if repo := given.get("HF_REPO"):
        if file := given.get("HF_FILE"):
            return f"{repo.partition(':')[0]}/{file}"
        return repo if ":" in repo else f"{repo}:Q4_K_M"
    if "MODEL" not in given:
        raise Unplanned("The command names no model with -m or -hf")
    return given["MODEL"]
