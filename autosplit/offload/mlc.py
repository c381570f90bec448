"""MLC LLM, at 79d603f0. The budget is that of EstimateMemoryUsageOnMode in cpp/serve/config.cc, for one sequence."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.common.units import MIB, round_up
from autosplit.hardware.catalogue import hidden_bytes
from autosplit.hardware.machine import Card
from autosplit.offload.base import Candidate, Choices, Engine
from autosplit.profiler import read_model


class _Quantization(NamedTuple):
    group: int  # weights that share a scale
    packed: int  # bytes per group, not counting the scale
    item: int  # bytes per value of the compute type
    retired: bool = False  # only the builds of 2023 had it


_QUANTIZATIONS = {
    "q0f32": _Quantization(1, 0, 4),
    "q0f16": _Quantization(1, 0, 2),
    "q4f32_1": _Quantization(32, 16, 4),
    "q4f16_1": _Quantization(32, 16, 2),
    "q3f32": _Quantization(40, 16, 4, retired=True),
    "q3f16_1": _Quantization(40, 16, 2),
}
_OFFERED = ("q0f16", "q4f16_1", "q3f16_1")
_UTILIZATION = 0.85  # gpu_memory_utilization, a share of the card's total memory and not of its free memory
_CHUNKS, _CONTEXT_STEP, _LEAST_CONTEXT = (2048, 1024, 512, 256), 256, 1024
_RETIRED_SCRATCH_TOKENS = 2048  # the builds of 2023 sized their attention scratch for this, whatever the prompt


class Mlc(Engine):
    title = "MLC LLM"
    options = ("context", "chunk", "quantization")

    def __init__(self, model: str, revision: str | None) -> None:
        self._checkpoint = checkpoint = read_model(model, revision)
        self.name = checkpoint.name
        if checkpoint.unusual_mixers or any(not matrix.format for matrix in checkpoint.matrices()):
            raise AutosplitError(f"autosplit cannot size {checkpoint.architecture} for MLC LLM: only plain attention.")

    def candidates(self, choices: Choices, card: Card) -> Iterator[Candidate]:
        """Prefer more bits per weight to more context, as long as _LEAST_CONTEXT tokens fit."""
        limit = self._checkpoint.dimensions.max_context or 2048
        steps = range(round_up(limit, _CONTEXT_STEP) - _CONTEXT_STEP, _LEAST_CONTEXT - 1, -_CONTEXT_STEP)
        contexts = [choices["context"]] if "context" in choices else [limit, *steps]
        names = [_named(choices["quantization"])] if "quantization" in choices else _OFFERED
        chunks = [choices["chunk"]] if "chunk" in choices else _CHUNKS
        for name in names:
            weights, largest = self._weights(_QUANTIZATIONS[name])
            for context in contexts:
                for chunk in chunks:
                    yield self._candidate(name, weights, largest, context, min(chunk, context), card)

    def alternatives(self, choices: Choices) -> Iterator[tuple[str, Choices]]:
        shorter = {"context": None, "chunk": None}
        yield "Let autosplit choose the context and the chunk", shorter
        for name in _OFFERED[1:]:
            yield f"Convert the model to {name}", {"quantization": name}
        yield "Let autosplit choose the quantization, the context and the chunk", {"quantization": None, **shorter}
        yield "Use q3f16_1 with only 512 tokens", {"quantization": "q3f16_1", "context": 512}

    def assumptions(self, choices: Choices) -> list[str]:
        return [
            "The temporary buffers are an estimate: their size is known only once the model has been compiled, and "
            "`python -m mlc_llm.cli.model_metadata` then prints it. If they are larger, the engine shortens the "
            "cache by itself. It was not run."
        ]

    def _weights(self, quantization: _Quantization) -> tuple[int, tuple[int, int]]:
        """Return the bytes of all weights, and the shape of the largest matrix in a layer."""
        checkpoint, group = self._checkpoint, quantization.group
        embeddings = (checkpoint.dimensions.hidden, checkpoint.dimensions.vocabulary)
        tables = [embeddings, embeddings] if checkpoint.head else [embeddings]  # an untied head has the same shape
        shapes = [(matrix.inputs, matrix.outputs) for matrix in checkpoint.matrices()]
        groups = sum(round_up(inputs, group) // group * outputs for inputs, outputs in shapes + tables)
        inputs, outputs = max(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]))
        if any(matrix.role == "gate" for matrix in checkpoint.matrices()):
            outputs *= 2  # MLC fuses the gate and up projections into one matrix
        return groups * (quantization.packed + quantization.item), (inputs, outputs)

    def _candidate(
        self, name: str, weights: int, largest: tuple[int, int], context: int, chunk: int, card: Card
    ) -> Candidate:
        quantization, model = _QUANTIZATIONS[name], self._checkpoint.dimensions
        item, queries = quantization.item, model.heads * model.head_dim
        cache = context * ((self._checkpoint.cache_bytes_per_token or 0) * item // 2 + 2)
        workspaces = (
            48 * MIB + 8 * chunk * (model.heads + 1) + 4 * chunk * model.head_dim * (model.heads + model.kv_heads)
        )
        workspaces += 4 * chunk + 2 * (2 * chunk + 1) * queries + int(16.125 * model.vocabulary)
        # Prefill dequantizes a whole matrix at a time. Only single-token decoding has a fused kernel.
        dequantized = item * largest[0] * largest[1] if quantization.group > 1 else 0
        # The engine doubles what its largest function needs.
        temporaries = 2 * (dequantized + item * chunk * (4 * model.hidden + 2 * largest[1]))
        if quantization.retired:
            temporaries = dequantized + 2 * 4 * model.heads * _RETIRED_SCRATCH_TOKENS**2
        settings = {"quantization": name, "context_window_size": context, "prefill_chunk_size": chunk}
        lines = [
            f"mlc_llm convert_weight ... --quantization {name}",
            f"mlc_llm gen_config ... --quantization {name} --context-window-size {context} "
            f"--prefill-chunk-size {chunk} --max-batch-size 1",
            "mlc_llm serve ... --mode interactive",
        ]
        sizes = {
            "weights": weights,
            "cache": cache,
            "workspaces": workspaces,
            "temporary buffers (an estimate)": temporaries,
        }
        limit = None
        if not quantization.retired:
            limit = int(_UTILIZATION * (card.total_bytes - hidden_bytes(card.total_bytes)))
        return Candidate(settings | {"mode": "interactive"}, lines, sum(sizes.values()), sizes=sizes, gpu_limit=limit)


def _named(text: str) -> str:
    key = text.strip().lower().removesuffix("_0").removesuffix("_1")
    if name := next((name for name in _QUANTIZATIONS if name.removesuffix("_1") == key), None):
        return name
    raise AutosplitError(f"--quantization takes {listed(_QUANTIZATIONS, last='or')}, not {text!r}.")
