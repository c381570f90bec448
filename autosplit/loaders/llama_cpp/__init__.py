"""llama.cpp in its default split mode, `layer`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from autosplit.common.errors import AutosplitError
from autosplit.loaders.contract.contexts import RoundContexts
from autosplit.loaders.contract.info import CacheTypes, LoaderInfo, SplitKind, SplitSyntax
from autosplit.loaders.split_text import Given, Split, parse_split
from autosplit.profiler.model.layers import MixerKind

CACHE_TYPES = {"fp16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}  # our names, and ggml's
CELL_STEP = 256  # the cache is padded to a multiple of this many tokens
_CACHE_SPELLINGS = {"q8": "q8_0", "q80": "q8_0", "q4": "q4_0", "q40": "q4_0"}


def parse_shares(given: Given, cards: int) -> Split:
    """Shares such as 1,0 and 2,1 are usual here, so they are not taken for device numbers. A slash also separates."""
    if isinstance(given, str) and re.search(r"[a-zA-Z]", given) and given.strip().lower() != "auto":
        raise AutosplitError(f"llama.cpp's split is shares of the layers, such as 46,35, with no units, not {given!r}.")
    if isinstance(given, Mapping):
        raise AutosplitError("llama.cpp's split is shares of the layers, such as 46,35, not a max_memory.")
    return parse_split(given.replace("/", ",") if isinstance(given, str) else given, cards, shares=True)


INFO = LoaderInfo(
    name="llama.cpp",
    title="llama.cpp",
    package="llama-cpp",
    checked_releases=("7880",),
    formats=("gguf",),
    options=frozenset({"chunk", "gpu_layers", "cpu_moe"}),
    mixers=(MixerKind.FULL, MixerKind.SLIDING, MixerKind.NONE),
    caches=CacheTypes(
        tuple(CACHE_TYPES),
        parse=lambda text: _CACHE_SPELLINGS.get(re.sub(r"[\s_-]", "", text.lower())),
        why_only_these=", whose usual CUDA builds run attention on the CPU for most other types, "
        "and for unequal keys and values",
    ),
    split=SplitSyntax(SplitKind.SHARES, "--tensor-split", parse_shares),
    default_chunk=512,
    round_contexts=RoundContexts(CELL_STEP, CELL_STEP),
    uses_torch=False,
    smaller_format="a GGUF quantization",
    webui_flags=None,
)
