"""transformers' own `from_pretrained`."""

from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.hf import MAX_MEMORY, ROUND_CONTEXTS
from autosplit.profiler.model.layers import MixerKind

INFO = LoaderInfo(
    name="transformers",
    title="transformers",
    package="transformers",
    checked_releases=("5.27.1",),
    formats=("unquantized", "gptq", "awq"),
    options=frozenset({"vision"}),
    round_contexts=ROUND_CONTEXTS,
    mixers=(MixerKind.FULL, MixerKind.SLIDING, MixerKind.RECURRENT),
    split=MAX_MEMORY,
    default_chunk=0,
)
