"""What ExLlama v1 and V2 have in common: prompts in chunks, attention, and the rule that places blocks."""
