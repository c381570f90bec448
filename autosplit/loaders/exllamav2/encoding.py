"""What ExLlamaV2 counts against a split's numbers: set_device_map in its model.py."""

from __future__ import annotations

from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.exllama_shared.encoding import Accounting, Item
from autosplit.loaders.exllamav2.releases import FULL_CHUNK_KERNELS
from autosplit.loaders.exllamav2.weights import BUFFER_PADDING, V2Weights

_FLASH_COLUMNS = 190  # temp_attn_size counts about this many scores for each row where attention is fused


def accounting(weights: V2Weights, settings: Settings, kernel: str) -> Accounting:
    dimensions, rows = weights.model.dimensions, settings.chunk * settings.batch
    # scratch_space in attn.py counts these on top of the buffer that is really allocated.
    attention_scratch = (
        2 * rows * (dimensions.heads + 2 * dimensions.kv_heads) * dimensions.head_dim + 3 * BUFFER_PADDING
    )
    if dimensions.kv_heads != dimensions.heads:
        repeated_keys_and_values = 4 * settings.context * settings.batch * dimensions.heads * dimensions.head_dim
        attention_scratch += repeated_keys_and_values + BUFFER_PADDING
    scores_per_head: float = min(settings.chunk, settings.context) ** 2  # temp_attn_size
    if kernel in FULL_CHUNK_KERNELS:
        scores_per_head //= settings.chunk / _FLASH_COLUMNS  # the loader too floor-divides by a float
    scores = 4 * scores_per_head * dimensions.heads + BUFFER_PADDING

    blocks = []
    for module, block, buffer in zip(weights.modules, weights.blocks, weights.scratch_buffers(rows), strict=True):
        if block.kind == "attention":
            blocks.append([Item(module.footprint, buffer + attention_scratch, scores)])
        elif block.kind == "layer":  # a parallel block, whose scores the loader does not count
            attention, mlp = module.scratch_buffers(dimensions, rows)
            blocks.append([Item(module.footprint, max(attention + attention_scratch, mlp))])
        else:
            blocks.append([Item(module.footprint, buffer)])
    blocks[-2].append(Item(2 * dimensions.hidden))  # the final norm
    if weights.model.positions:
        blocks[0].insert(0, Item(2 * settings.context * dimensions.hidden))
    per_card = 2 * rows * (dimensions.hidden + settings.chunk)  # the hidden state and the mask
    if weights.family.rotary_tables:
        per_card += 4 * settings.context * dimensions.head_dim
    return Accounting(blocks, per_card)
