"""llama.cpp's settings."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.loaders.contract.settings import Settings


@dataclass(frozen=True)
class LlamaCppSettings(Settings):
    """`chunk` is its ubatch. `batch` is the number of server slots, where each has a cache of its own."""

    sequences: int = 0  # server slots that share one cache (--kv-unified), or 0 if they do not
    swa_full: bool = False  # --swa-full: sliding layers keep the whole context
    context_shift: bool = False  # llama-server's --context-shift or --cache-reuse
