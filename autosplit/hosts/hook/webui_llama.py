"""The web UI's llama.cpp loader, which starts llama-server with flags made of its own arguments."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autosplit.hosts.hook.llama_arguments import llama_load, settings_in
from autosplit.hosts.hook.session import HostLoad, Unplanned

LOADERS = ("llama.cpp", "llama_cpp_server")  # the loader's name for users, and the name of its function in the web UI
CONTEXT_WITH_LAYERS = 8192  # what the web UI uses for --ctx-size 0, unless --gpu-layers is left to llama.cpp
_SPELLINGS = {"--context": "--ctx-size", "--cache": "--cache-type", "--gpu-layers": "--gpu-layers"}
_SPELLINGS |= {"--cpu-moe": "--extra-flags n-cpu-moe={0}", "--tensor-split": "--tensor-split"}
_PLANNED = {"TENSOR_SPLIT": "tensor_split", "CTX_SIZE": "ctx_size", "N_GPU_LAYERS": "gpu_layers"}


def load_of_llama(model: str, args: Any) -> HostLoad:
    if not hasattr(args, "extra_flags"):
        raise Unplanned("autosplit plans llama.cpp only in releases of the web UI that use llama-server")
    for mode in ("ik", "row_split", "no_kv_offload", "no_offload_kqv", "mmproj", "model_draft"):
        if getattr(args, mode, None) not in (None, False, "", "None"):
            raise Unplanned(f"autosplit does not plan llama.cpp with {mode}")
    extra = _extra_words(args.extra_flags or "")
    if overridden := settings_in(extra, {}).keys() & _PLANNED.keys():
        name = next(iter(overridden))
        raise Unplanned(f"The extra flags would override the plan. Set {_PLANNED[name]} itself instead")
    path = Path(model) if Path(model).exists() else Path(args.model_dir, model)
    file = next(iter(sorted(path.glob("*.gguf"))), path)
    words = ["-m", str(file.absolute()), "-b", args.batch_size, "-ngl", args.gpu_layers]
    if args.ctx_size:
        words += ["-c", args.ctx_size]
    elif args.gpu_layers >= 0:
        words += ["-c", CONTEXT_WITH_LAYERS]
    if args.cache_type in ("q8_0", "q4_0"):  # anything else means FP16 to the web UI
        words += ["-ctk", args.cache_type, "-ctv", args.cache_type]
    for flag, name in (("-ub", "ubatch_size"), ("-np", "parallel"), ("-sm", "split_mode")):
        if hasattr(args, name):
            words += [flag, getattr(args, name)]
    if getattr(args, "cpu_moe", False):
        words.append("-cmoe")
    if getattr(args, "streaming_llm", False):
        words += ["--swa-full", "--cache-reuse", 1]
    words += ["-fa", "on" if getattr(args, "flash_attn", True) else "off"]
    spellings = _SPELLINGS | ({"--chunk": "--ubatch-size"} if hasattr(args, "ubatch_size") else {})
    return llama_load(settings_in([*map(str, words), *extra], os.environ), spellings)


def planned_arguments(flags: Sequence[str]) -> dict[str, str | int]:
    """Return the web UI's arguments for a plan: the split, the context and the GPU layers.

    All three have to be set, because giving a split turns off llama.cpp's own fitting.
    """
    planned = settings_in(flags, {})
    return {own: planned[name] if own == "tensor_split" else int(planned[name]) for name, own in _PLANNED.items()}


def _extra_words(text: str) -> list[str]:
    """Split the web UI's extra flags, which are written as in a shell or in the older form `flag,other=value`."""
    text = text.strip()
    if text.startswith(('"', "'")) and text.endswith(text[0]):
        text = text[1:-1].strip()
    try:
        if text.startswith("-"):
            return shlex.split(text)
    except ValueError as error:
        raise Unplanned(f"The extra flags cannot be read ({error})") from None
    words = []
    for name, equals, value in (item.partition("=") for item in text.split(",") if item.strip()):
        name = name.strip()
        is_long_flag = len(name) > 3 or name in ("rpc", "fit")
        words.append(f"--{name}" if is_long_flag else f"-{name}")
        if equals:
            words.append(value.strip())
    return words
