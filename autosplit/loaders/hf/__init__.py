"""What the loaders that build a transformers model have in common. A plan for them is a device map."""

from autosplit.loaders.contract.cards import OldestCard
from autosplit.loaders.contract.contexts import RoundContexts
from autosplit.loaders.contract.info import SplitKind, SplitSyntax
from autosplit.loaders.split_text import parse_max_memory

MAX_MEMORY = SplitSyntax(SplitKind.DEVICE_MAP, parse=parse_max_memory)
# A replay is slow, and a cost takes one for each round context that it looks back over. So these are 3% to 6% apart.
ROUND_CONTEXTS = RoundContexts(finest_step=64, steps_per_doubling=16)
GPTQMODEL_CARDS = OldestCard((6, 0), "GPTQModel's kernels require Pascal")  # validate_cuda_support in models/_const.py
