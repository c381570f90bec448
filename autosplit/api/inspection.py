"""A checkpoint's sizes, as `inspect` shows them."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from autosplit.api.result import SCHEMA_VERSION
from autosplit.profiler.model.spec import ModelSpec


def describe_checkpoint(checkpoint: ModelSpec) -> dict[str, Any]:
    dimensions = asdict(checkpoint.dimensions)
    rest = (checkpoint.norm, checkpoint.positions, *checkpoint.others)
    return {
        "schema_version": SCHEMA_VERSION,
        "model": checkpoint.name,
        "architecture": checkpoint.architecture,
        "format": checkpoint.format,
        "format_label": checkpoint.format_label,
        "bits_per_weight": checkpoint.bits_per_weight,
        "model_max_context": dimensions.pop("max_context"),
        **dimensions,
        "files": list(checkpoint.headers.files),
        "total_bytes": checkpoint.nbytes,
        "embedding_bytes": checkpoint.embedding.nbytes,
        "head_bytes": checkpoint.head.nbytes if checkpoint.head else 0,
        "tied_head": checkpoint.head is None,
        "other_bytes": sum(module.nbytes for module in rest if module),
        "cache_bytes_per_token": checkpoint.cache_bytes_per_token,
        "unsized_attention": [scheme.value for scheme in checkpoint.unsized_attention],
        "layers": [
            {
                "index": layer.index,
                "attention": layer.attention.name.lower(),
                "bytes": layer.nbytes,
                "attention_bytes": layer.attention_bytes,
                "mlp_bytes": layer.nbytes - layer.attention_bytes,
                "cache_bytes_per_token": 4 * layer.kv_width if layer.attention.has_plain_cache else None,
            }
            for layer in checkpoint.layers
        ],
    }
