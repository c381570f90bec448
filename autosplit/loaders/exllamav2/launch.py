"""ExLlamaV2's flags, and what the user has to know beyond them."""

from __future__ import annotations

from collections.abc import Iterator

from autosplit.common.text import listed
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.exllamav2 import INFO
from autosplit.loaders.exllamav2.families import is_known
from autosplit.profiler.model.spec import ModelSpec

_CACHE_FLAGS = {"fp8": "--cache_8bit", "q8": "--cache_q8", "q6": "--cache_q6", "q4": "--cache_q4"}


def flags(settings: Settings, split: str) -> list[str]:
    words = ["--gpu_split", split, "--length", str(settings.context)]
    if settings.chunk != INFO.default_chunk:
        words += ["--chunk_size", str(settings.chunk)]
    if settings.cache in _CACHE_FLAGS:
        words.append(_CACHE_FLAGS[settings.cache])
    return words


def instructions(settings: Settings) -> Iterator[str]:
    if settings.chunk != INFO.default_chunk:
        yield (
            f"The split holds only with the chunk size set to {settings.chunk} in the loader: "
            "--chunk_size in ExLlamaV2's scripts, chunk_size in TabbyAPI."
        )
    if settings.cache_tokens:
        yield f"Give the loader's cache {settings.cache_tokens} tokens: cache_size in TabbyAPI."
    if settings.batch > 1:
        yield f"The split holds only with config.max_batch_size = {settings.batch}, which has no flag."


def model_warnings(model: ModelSpec) -> Iterator[str]:
    if not is_known(model):
        yield f"ExLlamaV2 does not know {model.architecture}, and will load it as a Llama."
    if others := model.headers.other_weights:
        yield f"ExLlamaV2 reads every weights file in the folder. Move {listed(others)} out of it first."
