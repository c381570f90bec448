"""dvmazur/mixtral-offloading, at ce54518. It runs only Mixtral 8x7B, quantized with HQQ."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from autosplit.common.errors import AutosplitError
from autosplit.common.files import read_json, user_path
from autosplit.hardware.machine import Card
from autosplit.memory.allocator import pinned_block, segment_for
from autosplit.offload.base import Candidate, Choices, Engine
from autosplit.profiler import read_model
from autosplit.profiler.sources.folder import tensors_in

_LAYERS, _EXPERTS, _HIDDEN, _WIDTH, _KV_WIDTH, _VOCABULARY = 32, 8, 4096, 14336, 1024, 32000
_BUFFERS = 4  # the engine's buffer_size: spare expert slots for swapping
_ATTENTION_WEIGHTS = _LAYERS * 2 * _HIDDEN * (_HIDDEN + _KV_WIDTH)
_FIRST_EXPERT = "model.layers.0.block_sparse_moe.experts.0.w1.W_q"


def _hqq_bytes(weights: int, bits: int, group: int, scale_group: int) -> int:
    """Count the packed weights, a byte each for a group's zero and scale, and two FP16 values per group of scales."""
    return weights * bits // 8 + 2 * weights // group + 4 * weights // group // scale_group


class MixtralOffloading(Engine):
    title = "mixtral-offloading"
    options = ("context", "offload_per_layer")

    def __init__(self, model: str, revision: str | None) -> None:
        self.name = "Mixtral 8x7B"
        self._measured = _expert_in(user_path(model))
        if self._measured is None and not _is_mixtral(model, revision):
            raise AutosplitError(f"mixtral-offloading runs only Mixtral 8x7B, and {model} is another model.")
        self._expert = self._measured or _hqq_bytes(3 * _HIDDEN * _WIDTH, 2, 16, 128)

    def candidates(self, choices: Choices, card: Card) -> Iterator[Candidate]:
        given, context = choices.get("offload_per_layer"), choices.get("context", 2048)
        if given is not None and given >= _EXPERTS:
            raise AutosplitError(f"--offload-per-layer takes 0 to {_EXPERTS - 1}: a swap needs one expert on the card.")
        trunk = _hqq_bytes(_ATTENTION_WEIGHTS, 4, 64, 256) + 4 * _VOCABULARY * _HIDDEN
        cache = 4 * _LAYERS * _KV_WIDTH * context
        # The prompt runs in one pass. It needs two copies of the cache,
        # logits in FP16 and FP32, and one expert's three activations.
        running = 2 * cache + context * (6 * _VOCABULARY + 6 * _WIDTH)
        loading = 2 * _ATTENTION_WEIGHTS  # build_model first makes FP16 attention on the card
        for offloaded in range(_EXPERTS) if given is None else [given]:
            on_gpu = _LAYERS * (_EXPERTS - offloaded)
            on_cpu = _LAYERS * offloaded
            experts = (on_gpu + _BUFFERS + 1) * segment_for(self._expert)  # the extra one is the engine's template
            pinned = (on_cpu + _BUFFERS) * pinned_block(self._expert)
            settings = {
                "offload_per_layer": offloaded,
                "main_size": on_gpu,
                "offload_size": on_cpu,
                "buffer_size": _BUFFERS,
            }
            line = f"OffloadConfig({', '.join(f'{name}={value}' for name, value in settings.items())})"
            sizes = {
                "one expert": self._expert,
                "experts on the GPU": experts,
                "the rest of the model": trunk,
                "cache": cache,
            }
            yield Candidate(settings, [line], trunk + experts + max(loading, running), pinned, pinned, sizes)

    def alternatives(self, choices: Choices) -> Iterator[tuple[str, Choices]]:
        if "offload_per_layer" in choices:
            yield "Let autosplit choose offload_per_layer", {"offload_per_layer": None}
        if choices.get("context", 0) > 2048:
            yield "Shorten the context to 2,048 tokens", {"context": 2048}

    def assumptions(self, choices: Choices) -> list[str]:
        size = "is read from its file" if self._measured else "is worked out from the demo's 2-bit settings"
        return [
            f"An expert's size {size}, and the context is {choices.get('context', 2048):,} tokens. This "
            "engine was not run."
        ]

    def advice_on_pinning(self) -> list[str]:
        return [
            "Remove the two .pin_memory(...) calls from ExpertCache.__init__ in src/expert_cache.py, which is slower "
            "and was not tried. Raising offload_per_layer is no cure: it pins more"
        ]


def _expert_in(folder: Path) -> int | None:
    """Return the bytes of one expert if `folder` is the engine's own checkpoint, which has a file for each expert."""
    if not (index := folder / "model.safetensors.index.json").is_file():
        return None
    files = read_json(index, "Download it again.").get("weight_map")
    name = files.get(_FIRST_EXPERT) if isinstance(files, dict) else None
    return sum(tensor.nbytes for tensor in tensors_in(folder, name).values()) if isinstance(name, str) else None


def _is_mixtral(model: str, revision: str | None) -> bool:
    if not user_path(model).exists() and re.search(r"mixtral.?8x7b", model, re.IGNORECASE):
        return True
    checkpoint = read_model(model, revision)
    found = checkpoint.dimensions
    return (len(checkpoint.layers), found.experts, found.hidden) == (_LAYERS, _EXPERTS, _HIDDEN)
