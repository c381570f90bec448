"""A model's sizes, as `inspect` shows them."""

from __future__ import annotations

from typing import Any

from autosplit.api.result import SCHEMA_VERSION
from autosplit.profiler.model.spec import ModelSpec


def sizes_of_model(model: ModelSpec) -> dict[str, Any]:
    dimensions = model.dimensions._asdict()
    rest = (model.norm, model.positions, *model.others)
    return {
        "schema_version": SCHEMA_VERSION,
        "model": model.name,
        "architecture": model.architecture,
        "format": model.format,
        "format_label": model.format_label,
        "bits_per_weight": model.bits_per_weight,
        "model_max_context": dimensions.pop("max_context"),
        **dimensions,
        "files": list(model.headers.files),
        "total_bytes": model.nbytes,
        "embedding_bytes": model.embedding.nbytes,
        "head_bytes": model.head.nbytes if model.head else 0,
        "tied_head": model.head is None,
        "other_bytes": sum(module.nbytes for module in rest if module),
        "cache_bytes_per_token": model.cache_bytes_per_token,
        "unsized_attention": [kind.value for kind in model.unusual_mixers],
        "layers": [
            {
                "index": layer.index,
                "attention": layer.kind.name.lower(),
                "bytes": layer.nbytes,
                "attention_bytes": layer.attention_bytes,
                "mlp_bytes": layer.nbytes - layer.attention_bytes,
                "cache_bytes_per_token": 4 * layer.kv_width or None,
            }
            for layer in model.layers
        ],
    }
