"""llama.cpp's settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from autosplit.common.units import MIB
from autosplit.loaders.contract.settings import Settings

USUAL_BATCH = 2048  # -b, which caps -ub
USUAL_DRAFT_TOKENS = 3  # --spec-draft-n-max
USUAL_PROMPT_CACHE, USUAL_CHECKPOINTS = 8192 * MIB, 32


class HostBuild(NamedTuple):
    """How the llama.cpp inside another program differs from today's llama-server."""

    reserves_all_logits: bool = False  # for every token of a ubatch, as with n_outputs_max = 0
    extra_cells: int = 0  # that it adds to the context, and to the cache of sliding layers
    loads_prediction_layers: bool = False  # even if it does not draft with them
    converts_cache_in_pool: bool = False  # flash attention's FP16 copy of the cache is outside the compute buffer
    takes_overrides: bool = True  # -ot and -ncmoe. Without them nothing turns pipeline parallelism off


@dataclass(frozen=True)
class LlamaCppSettings(Settings):
    """`chunk` is its ubatch. `batch` is the number of server slots, where each has a cache of its own."""

    sequences: int = 0  # server slots that share one cache (--kv-unified), or 0 if they do not
    swa_full: bool = False  # --swa-full: sliding layers keep the whole context
    context_shift: bool = False  # llama-server's --context-shift or --cache-reuse
    pipelining: bool = True  # pipeline parallelism, where llama.cpp would use it
    logical_batch: int = USUAL_BATCH  # -b
    mtp_cache: str = "fp16"  # the cache type of the prediction layers
    image_max_tokens: int | None = None  # --image-max-tokens
    prompt_cache: int | None = None  # the bytes of --cache-ram, or None if the user has not said
    checkpoints: int | None = None  # --ctx-checkpoints, likewise
    build: HostBuild = HostBuild()  # noqa: RUF009 - a tuple cannot change

    @property
    def slots(self) -> int:
        return self.sequences or self.batch
