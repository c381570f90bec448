"""From a model's files to a `ModelSpec`. Only headers are read, never weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources import read_headers
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.places import chosen_from, offered_at
from autosplit.profiler.sources.source import in_parallel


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
        offered = offered_at(model, revision, progress, gguf_first=gguf_first)
        return describe_model(chosen_from(offered, quant, model).read(progress))
    return describe_model(read_headers(model, revision, progress, gguf_first=gguf_first))


def read_models(
    readers: Sequence[Callable[[Progress | None], Headers]], progress: Progress | None
) -> list[ModelSpec | AutosplitError]:
    """The quants of one place. The first goes alone, so that the others can skip the vocabulary that they share."""

    def read(reader: Callable[[Progress | None], Headers]) -> ModelSpec | AutosplitError:
        try:
            return describe_model(reader(None))
        except AutosplitError as error:
            return error

    models: list[ModelSpec | AutosplitError] = []

    def report() -> None:
        if progress and len(readers) > 1:
            progress(len(models), len(readers))

    report()
    for group in (readers[:1], readers[1:]):
        for model in in_parallel(read, group):
            models.append(model)
            report()
    return models
