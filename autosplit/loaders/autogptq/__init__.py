"""AutoGPTQ."""

from autosplit.loaders.contract.cards import FP16_KERNELS
from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.hf import MAX_MEMORY, ROUND_CONTEXTS

INFO = LoaderInfo(
    name="autogptq",
    title="AutoGPTQ",
    package="auto-gptq",
    checked_releases=("0.7.1",),
    formats=("gptq",),
    options=frozenset(),
    round_contexts=ROUND_CONTEXTS,
    split=MAX_MEMORY,
    default_chunk=0,
    oldest_card=FP16_KERNELS,
)
