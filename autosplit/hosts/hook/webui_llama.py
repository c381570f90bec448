"""The web UI's llama.cpp loader, which starts llama-server with flags made of its own arguments."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autosplit.hosts.hook.llama_arguments import llama_load, settings_in
from autosplit.hosts.hook.session import Load, Unplanned

LOADERS = ("llama.cpp", "llama_cpp_server")  # as users name it, and as its function does
CONTEXT_WITH_LAYERS = 8192  # for a --ctx-size of 0, unless the layers are left to llama.cpp
_SPELLINGS = {"--context": "--ctx-size", "--cache": "--cache-type", "--gpu-layers": "--gpu-layers"}
_SPELLINGS |= {"--cpu-moe": "--extra-flags n-cpu-moe={0}", "--tensor-split": "--tensor-split"}
_PLANNED = {"TENSOR_SPLIT": "tensor_split", "CTX_SIZE": "ctx_size", "N_GPU_LAYERS": "gpu_layers"}


def load_of_llama(model: str, args: Any) -> Load:
    if not hasattr(args, "extra_flags"):
        raise Unplanned("autosplit plans llama.cpp only in releases of the web UI that use llama-server")
    for mode in ("ik", "row_split", "no_kv_offload", "no_offload_kqv", "mmproj", "model_draft"):
        if getattr(args, mode, None) not in (None, False, "", "None"):
            raise Unplanned(f"autosplit does not plan llama.cpp with {mode}")
    extra = _extra_words(args.extra_flags or "")
    for name in settings_in(extra, {}).keys() & _PLANNED.keys():
        raise Unplanned(f"The extra flags would override the plan. Set {_PLANNED[name]} itself instead")
    path = Path(model) if Path(model).exists() else Path(args.model_dir, model)
    file = next(iter(sorted(path.glob("*.gguf"))), path)
    words = ["-m", str(file.absolute()), "-b", args.batch_size, "-ngl", args.gpu_layers]
    if context := args.ctx_size or CONTEXT_WITH_LAYERS * (args.gpu_layers >= 0):
        words += ["-c", context]
    if args.cache_type in ("q8_0", "q4_0"):  # anything else means FP16 to it
        words += ["-ctk", args.cache_type, "-ctv", args.cache_type]
    for flag, name in (("-ub", "ubatch_size"), ("-np", "parallel"), ("-sm", "split_mode")):
        words += [flag, getattr(args, name)] if hasattr(args, name) else []
    for flag, name in (("-cmoe", "cpu_moe"), ("--swa-full", "streaming_llm")):
        words += [flag] * bool(getattr(args, name, False))
    words += ["--cache-reuse", 1] * bool(getattr(args, "streaming_llm", False))
    words += ["-fa", "on" if getattr(args, "flash_attn", True) else "off"]
    spellings = _SPELLINGS | ({"--chunk": "--ubatch-size"} if hasattr(args, "ubatch_size") else {})
    return llama_load(settings_in([*map(str, words), *extra], os.environ), spellings)


def planned_arguments(flags: Sequence[str]) -> dict[str, str | int]:
    """A split alone would defeat llama.cpp's own fitting, so the three go together."""
    planned = settings_in(flags, {})
    return {own: planned[name] if own == "tensor_split" else int(planned[name]) for name, own in _PLANNED.items()}


def _extra_words(text: str) -> list[str]:
    """Either as in a shell, or in the older form: flag,other=value."""
    text = text.strip()
    text = text[1:-1].strip() if text[:1] in "\"'" and text.endswith(text[:1]) else text
    try:
        if text.startswith("-"):
            return shlex.split(text)
    except ValueError as error:
        raise Unplanned(f"The extra flags cannot be read ({error})") from None
    words = []
    for name, equals, value in (item.partition("=") for item in text.split(",") if item.strip()):
        name = name.strip()
        words += ["-" * (1 + (len(name) > 3 or name in ("rpc", "fit"))) + name, *[value.strip()] * bool(equals)]
    return words
