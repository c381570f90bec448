"""What ExLlama v1 and V2 have in common: prompts in chunks, attention, and the rule that places blocks."""

from autosplit.loaders.contract.contexts import RoundContexts

ROUND_CONTEXTS = RoundContexts(finest_step=64)
