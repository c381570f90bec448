"""The settings of ExLlama v1 and V2."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.loaders.contract.settings import Settings


@dataclass(frozen=True)
class ExLlamaSettings(Settings):
    cache_copies: int = 1  # 2 with the web UI's cfg_cache, which gives the negative prompt a cache of its own
