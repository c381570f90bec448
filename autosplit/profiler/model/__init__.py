"""From headers to a `ModelSpec`: the one description of a model that every loader's arithmetic uses."""

from __future__ import annotations

from autosplit.common.errors import AutosplitError
from autosplit.profiler.model import from_gguf, from_safetensors
from autosplit.profiler.model.config import check_nesting
from autosplit.profiler.model.gguf_metadata import ARCHITECTURE
from autosplit.profiler.model.spec import Dimensions, ModelSpec
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import MOST_TENSORS, too_many_tensors


def describe_model(headers: Headers) -> ModelSpec:
    check_nesting(headers.config)
    if sum(map(len, headers.files.values())) > MOST_TENSORS:
        raise too_many_tensors(headers.name)
    is_gguf = ARCHITECTURE in headers.config
    model = from_gguf.build_model(headers) if is_gguf else from_safetensors.build_model(headers)
    if contradiction := _contradiction(model.dimensions):
        raise AutosplitError(f"The settings of {headers.name} give it {contradiction}. Download the model's own again.")
    return model


def _contradiction(sizes: Dimensions) -> str | None:
    if sizes.kv_heads > sizes.heads > 0:
        return "more key heads than heads"
    if sizes.active_experts > sizes.experts > 0:
        return "more active experts than experts"
    if sizes.heads and not sizes.head_dim:
        return "heads of no size"
    return None
