"""AutoGPTQ."""

from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.hf import MAX_MEMORY

INFO = LoaderInfo(
    name="autogptq",
    title="AutoGPTQ",
    package="auto-gptq",
    checked_releases=("0.7.1",),
    formats=("gptq",),
    options=frozenset(),
    split=MAX_MEMORY,
    default_chunk=0,
)
