"""llama.cpp in its default split mode, `layer`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.loaders.contract.contexts import RoundContexts
from autosplit.loaders.contract.info import CacheTypes, LoaderInfo, SplitKind, SplitSyntax
from autosplit.loaders.contract.speed import DeviceSpeed, SpeedModel
from autosplit.loaders.llama_cpp import cache_types
from autosplit.loaders.llama_cpp.settings import USUAL_DRAFT_TOKENS
from autosplit.loaders.split_text import Given, Split, parse_split
from autosplit.profiler.model.layers import MixerKind

PROGRAM_OPTION = "llama_cpp"
CELL_STEP = 256  # the cache is padded to a multiple of this many tokens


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
    checked_releases=("1.0.0", "7880"),
    formats=("gguf",),
    options=frozenset(
        {"chunk", "gpu_layers", "cpu_moe", "override_tensor", "mtp", "draft", "vision", "mmproj", "tensor_parallel"}
        | {"rpc"}
    ),
    mixers=tuple(MixerKind),  # the loader refuses those that it cannot size, since it may be able to ask
    caches=CacheTypes(
        cache_types.USUAL,
        parse=cache_types.parse_cache,
        choices=f"{listed(cache_types.NAMES, last='or', most=9)}, or two of them for keys and values, as in q8_0/q4_0",
        why_only_these=", which would run attention on the CPU with any other",
    ),
    draft_tokens=USUAL_DRAFT_TOKENS,
    split=SplitSyntax(SplitKind.SHARES, "--tensor-split", parse_shares),
    default_chunk=512,
    round_contexts=RoundContexts(CELL_STEP, CELL_STEP),
    uses_torch=False,
    speed=SpeedModel(card=DeviceSpeed(0.87, 76e-6), ram=DeviceSpeed(0.68, 126e-6)),
    smaller_format="a GGUF quantization",
    webui_flags=None,
)
