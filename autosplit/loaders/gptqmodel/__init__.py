"""GPTQModel."""

from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.hf import GPTQMODEL_CARDS, MAX_MEMORY, ROUND_CONTEXTS
from autosplit.profiler.model.layers import MixerKind

INFO = LoaderInfo(
    name="gptqmodel",
    title="GPTQModel",
    package="gptqmodel",
    checked_releases=("7.3.4",),
    formats=("gptq", "awq"),
    options=frozenset(),
    round_contexts=ROUND_CONTEXTS,
    mixers=(MixerKind.FULL, MixerKind.SLIDING, MixerKind.RECURRENT),
    split=MAX_MEMORY,
    default_chunk=0,
    oldest_card=GPTQMODEL_CARDS,
)
