"""What the loaders that build a transformers model have in common. A plan for them is a device map."""

from autosplit.loaders.contract.info import SplitKind, SplitSyntax
from autosplit.loaders.split_text import parse_max_memory

MAX_MEMORY = SplitSyntax(SplitKind.DEVICE_MAP, parse=parse_max_memory)
