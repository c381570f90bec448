"""The bytes that each device reads for one generated token."""

from __future__ import annotations

from collections import Counter, defaultdict

from autosplit.loaders.contract.layout import CPU, Device, Layout
from autosplit.loaders.contract.speed import Reads
from autosplit.loaders.llama_cpp.cost import with_attention
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings


def reads_for_a_token(model: GgufModel, settings: LlamaCppSettings, layout: Layout, depth: int) -> dict[Device, Reads]:
    """Of the embeddings only one row is read, which is not counted.

    The cache counts as FP16 whatever its type, because in published runs a quantized one is no faster to read.
    """
    spec, weights, caches = model.spec, model.weights(settings), model.caches("fp16", flash=True)
    chosen_share = spec.dimensions.active_experts / (spec.dimensions.experts or 1)
    by_ordinal = {device.ordinal: device for device in layout}
    nbytes, layers = Counter[Device](), defaultdict[Device, set[int]](set)
    for device, shards in layout.items():
        run = range(weights.first_on_cards) if device == CPU else with_attention(shards)
        kept = caches.of(run)
        nbytes[device] += kept.full * depth + kept.sliding * min(depth, spec.window)
        for block in weights.blocks[run.start : run.stop]:
            if block.layer and block.index >= len(spec.trunk):  # the place of a prediction layer
                continue
            moved = dict(weights.moved.get(block.index, ()))
            for name, size in block.sizes.items():
                owner = by_ordinal[moved[name]] if name in moved else device
                nbytes[owner] += int(size * chosen_share) if "_exps" in name else size
                layers[owner].add(block.index)
    return {device: Reads(size, len(layers[device])) for device, size in nbytes.items()}
