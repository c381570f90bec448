"""A card's compute buffer and pool, from a replay of the graph that llama.cpp builds for one ubatch.

`layer.py` records a layer's operations, `scheduling.py` finds those that one card runs, and `card.py` plays a card's
layers through ggml's allocator.
"""
