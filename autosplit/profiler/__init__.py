"""From a model's files to a `ModelSpec`. Only headers are read, never weights."""

from __future__ import annotations

import os

from autosplit.common.progress import Progress
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources import read_headers


def read_model(
    model: str | os.PathLike[str],
    revision: str | None = None,
    progress: Progress | None = None,
    *,
    gguf_first: bool = False,
    quant: str | None = None,
) -> ModelSpec:
    """`model` is a folder, a weights file, a header snapshot or a hub id. `quant` picks one of several there."""
    if quant:
        from autosplit.profiler.sources.places import chosen_from, offered_at

        offered = offered_at(model, revision, progress, gguf_first=gguf_first)
        return describe_model(chosen_from(offered, quant, model).read(progress))
    return describe_model(read_headers(model, revision, progress, gguf_first=gguf_first))
