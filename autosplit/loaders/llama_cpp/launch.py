"""llama.cpp's flags."""

from __future__ import annotations

from autosplit.common.units import round_up
from autosplit.loaders.llama_cpp import CACHE_TYPES, CELL_STEP
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings

_USUAL_BATCH = 2048  # -b, which caps -ub


def flags(settings: LlamaCppSettings, split: str, *, flash: bool) -> list[str]:
    cache = CACHE_TYPES[settings.cache].lower()
    # -c is the total, which the server divides among its slots.
    context = settings.context if settings.batch == 1 else settings.batch * round_up(settings.context, CELL_STEP)
    words = ["-ngl", settings.gpu_layers, "-ts", split, "-c", context, "-ctk", cache, "-ctv", cache]
    words += ["-ub", settings.chunk]
    if settings.chunk > _USUAL_BATCH:
        words += ["-b", settings.chunk]
    words += ["-fa", "on" if flash else "off", "-np", settings.sequences or settings.batch]
    if settings.sequences:
        words.append("-kvu")
    if settings.swa_full:
        words.append("--swa-full")
    if settings.cpu_moe:
        words += ["-ncmoe", settings.cpu_moe]
    return [str(word) for word in words]
