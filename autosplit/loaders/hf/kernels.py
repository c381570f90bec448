"""The kernels that multiply by a quantized matrix: what each keeps, and what it takes in passing."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.common.units import round_up
from autosplit.loaders.shapes import Matrix
from autosplit.memory.trace import NOTHING, Trace
from autosplit.profiler.model.modules import Module

_SCRATCH_TOKENS, _SCRATCH_BATCH = 2048, 8  # what the ExLlama kernels' buffers are sized for, whatever the prompt
_MARLIN_TILE = 64 * 256  # rows and columns that a multiprocessor adds up in FP32
_UNPACK_FROM_ROWS = 128  # kernel_switch_threshold


@dataclass(frozen=True)
class Kernel:
    name: str  # plain, exllama, exllamav2, marlin, triton or cuda
    bits: int = 16
    act_order: bool = False
    converts: bool = False  # the model runs in BF16 and the kernel in FP16

    @property
    def traced(self) -> bool:
        return self.name in ("plain", "exllamav2", "marlin") and not self.converts

    def tensors(self, module: Module, item: int, *, bias: bool) -> dict[str, int]:
        """What the module holds on the card, by name. Old files lack `g_idx`, and have F32 scales and a zero bias."""
        if not module.quantized:
            return {part: item * tensor.elements for part, tensor in module.parts.items()}
        sizes = {"qweight": module.parts["qweight"].nbytes, "qzeros": module.parts["qzeros"].nbytes}
        sizes |= {"scales": 2 * module.parts["scales"].elements, "g_idx": 4 * module.inputs * (module.format == "gptq")}
        return sizes | ({"bias": 2 * module.outputs} if bias else {})

    def row_maps(self, module: Module) -> list[int]:
        """Made after the load. ExLlamaV2's kernel makes them even for rows in their own order."""
        if self.name.startswith("exllama") and module.quantized and module.parts["scales"].shape[0] > 1:
            return [2 * module.inputs] * 2
        return [4 * module.inputs] * (self.name == "marlin" and module.quantized and self.act_order)

    def scratch(self, module: Module) -> int:
        """A card holds the largest among its matrices."""
        unpacked = 2 * module.inputs * module.outputs
        sizes = {
            "exllama": unpacked + 2 * _SCRATCH_TOKENS * max(module.inputs, module.outputs),
            "exllamav2": unpacked + 4 * module.outputs * _SCRATCH_TOKENS * _SCRATCH_BATCH + 256,
        }
        return sizes.get(self.name, 0) * module.quantized

    def multiply(self, trace: Trace, matrix: Matrix, rows: int, multiprocessors: int) -> int:
        """Returns the output."""
        inputs, outputs, unpacked = (
            2 * rows * matrix.inputs,
            2 * rows * matrix.outputs,
            2 * matrix.inputs * matrix.outputs,
        )
        if self.name == "marlin":
            output = trace.allocate(outputs)
            sums = trace.allocate(4 * multiprocessors * _MARLIN_TILE * min(64, round_up(rows, 16)) // 64)
            trace.free(trace.allocate(inputs * self.act_order), sums)
            return output
        if self.name == "triton":
            return trace.replace(trace.allocate(unpacked), outputs)
        if self.name == "cuda" and rows >= _UNPACK_FROM_ROWS:  # shifted out in int32, then scaled step by step
            shifted = 9 * unpacked // 4 if self.bits == 3 else 2 * unpacked
            weights = trace.replace(trace.replace(trace.allocate(shifted), shifted), 2 * unpacked)
            scaled = trace.replace(trace.allocate(2 * unpacked), unpacked)
            trace.free(weights)
            output = trace.replace(trace.allocate(outputs), outputs)
            trace.free(scaled)
            return output
        half = trace.allocate(inputs) if self.converts else NOTHING
        output = trace.allocate(outputs)
        if self.converts:
            output = trace.replace(output, outputs)
        trace.free(half)
        return output
