"""What a forward pass through each of ExLlamaV3's blocks allocates."""
