"""Asking the user's own llama.cpp for its buffers: to plan a model that we do not calculate, or to confirm a plan."""
