"""GPTQModel."""

from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.hf import MAX_MEMORY, ROUND_CONTEXTS

INFO = LoaderInfo(
    name="gptqmodel",
    title="GPTQModel",
    package="gptqmodel",
    checked_releases=("7.3.4",),
    formats=("gptq", "awq"),
    options=frozenset(),
    round_contexts=ROUND_CONTEXTS,
    split=MAX_MEMORY,
    default_chunk=0,
)
