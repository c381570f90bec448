"""The kernels that multiply by a quantized matrix: what each keeps on the card, and its temporaries."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.common.units import round_up
from autosplit.hardware.generations import AMPERE, TURING
from autosplit.hardware.machine import Card
from autosplit.loaders.contract.settings import Target
from autosplit.memory.trace import Trace
from autosplit.profiler.model.layers import Matrix
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec

_SCRATCH_TOKENS, _SCRATCH_BATCH = 2048, 8  # what the ExLlama kernels' buffers are sized for, whatever the prompt
_SCRATCH_PADDING = 256
_MARLIN_ROWS, _MARLIN_COLUMNS = 64, 256  # the largest tile that a multiprocessor adds up in FP32
_MARLIN_GROUP_SIZES = (32, 64, 128)
MARLIN_COLUMN_STEP = 64  # a matrix's outputs must be a multiple of this
_UNPACK_FROM_ROWS = 128  # kernel_switch_threshold


class MatmulKernel(NamedTuple):
    name: str  # exllama, exllamav2, marlin, triton, cuda, or plain for unquantized weights
    bits: int = 16
    act_order: bool = False
    converts: bool = False  # the model runs in BF16 and the kernel in FP16

    @property
    def is_traced(self) -> bool:
        """Whether its every allocation was compared with the real kernel's wrapper on the virtual cards."""
        return self.name in ("plain", "exllamav2", "marlin") and not self.converts

    def tensors(self, module: Module, item: int, *, bias: bool) -> dict[str, int]:
        """What the module holds on the card, by name. Old files lack `g_idx`, and have F32 scales and a zero bias."""
        if not module.quantized:
            return {part: item * tensor.elements for part, tensor in module.parts.items()}
        sizes = {name: module.parts[name].nbytes for name in ("qweight", "qzeros")}
        sizes["scales"] = 2 * module.parts["scales"].elements
        if module.format == "gptq":
            sizes["g_idx"] = 4 * module.inputs
        if bias:
            sizes["bias"] = 2 * module.outputs
        return sizes

    def row_maps(self, module: Module) -> list[int]:
        """These are made after the load. The ExLlama kernels make them even for rows that are in their own order."""
        if not module.quantized:
            return []
        if self.name.startswith("exllama") and module.parts["scales"].shape[0] > 1:
            return [2 * module.inputs] * 2
        return [4 * module.inputs] if self.name == "marlin" and self.act_order else []

    def scratch(self, module: Module) -> int:
        """The buffer that the module asks for. A card allocates the largest among its modules."""
        dequantized = 2 * module.inputs * module.outputs
        if module.quantized and self.name == "exllama":
            return dequantized + 2 * _SCRATCH_TOKENS * max(module.inputs, module.outputs)
        if module.quantized and self.name == "exllamav2":
            return dequantized + 4 * module.outputs * _SCRATCH_TOKENS * _SCRATCH_BATCH + _SCRATCH_PADDING
        return 0

    def multiply(self, trace: Trace, matrix: Matrix, rows: int, multiprocessors: int) -> int:
        """Returns the output."""
        inputs, outputs = 2 * rows * matrix.inputs, 2 * rows * matrix.outputs
        dequantized = 2 * matrix.inputs * matrix.outputs
        if self.name == "marlin":
            output = trace.allocate(outputs)
            sums = trace.allocate(4 * multiprocessors * _MARLIN_COLUMNS * min(_MARLIN_ROWS, round_up(rows, 16)))
            if self.act_order:  # a copy of the input in the matrix's order
                trace.free(trace.allocate(inputs))
            trace.free(sums)
            return output
        if self.name == "triton":
            return trace.replace(trace.allocate(dequantized), outputs)
        if self.name == "cuda" and rows >= _UNPACK_FROM_ROWS:  # the weights are shifted out in int32, and then scaled
            shifted = 9 * dequantized // 4 if self.bits == 3 else 2 * dequantized
            integers = trace.replace(trace.replace(trace.allocate(shifted), shifted), 2 * dequantized)
            scaled = trace.replace(trace.allocate(2 * dequantized), dequantized)
            trace.free(integers)
            output = trace.replace(trace.allocate(outputs), outputs)
            trace.free(scaled)
            return output
        if self.converts:
            fp16_inputs = trace.allocate(inputs)
            output = trace.replace(trace.allocate(outputs), outputs)
            trace.free(fp16_inputs)
            return output
        return trace.allocate(outputs)


def quantized_bits(model: ModelSpec) -> int:
    return next(matrix.packed_bits for matrix in model.matrices() if matrix.quantized)


def turing_cards(target: Target) -> list[Card]:
    """Marlin is chosen for them whatever the model's type, and then fails unless that is FP16 (gptq_marlin.cu)."""
    return [card for card in target.cards if card.capability == TURING]


def gptqmodel_kernel(model: ModelSpec, target: Target, *, in_bf16: bool, allow_marlin: bool = True) -> MatmulKernel:
    """The first that takes the model and every card, in GPTQModel's own order (SUPPORTS_* in qlinear/)."""
    matrices = [matrix for matrix in model.matrices() if matrix.quantized]
    bits, groups = matrices[0].packed_bits, matrices[0].parts["scales"].shape[0]
    declared, is_awq = model.declared.quantization or {}, model.format == "awq"
    oldest_card = min((card.capability for card in target.cards if card.capability), default=AMPERE)
    if (
        allow_marlin
        and target.platform != "windows"
        and oldest_card >= (AMPERE if is_awq else TURING)
        and bits in (4, 8)
        and (is_awq or declared.get("sym") is not False)
        and (groups == 1 or matrices[0].inputs // groups in _MARLIN_GROUP_SIZES)
        and not any(matrix.outputs % MARLIN_COLUMN_STEP for matrix in matrices)
    ):
        return MatmulKernel("marlin", bits, matrices[0].has_row_order and declared.get("desc_act") is not False)
    if is_awq:
        raise Unsupported(
            "autosplit sizes AWQ in it only with the Marlin kernel, which needs Linux or WSL2, and Ampere"
        )
    if bits == 3:
        raise Unsupported("autosplit cannot size the compiled kernel that it uses for 3 bits")
    if bits == 4:
        return MatmulKernel("exllamav2", bits, converts=in_bf16)
    return MatmulKernel("triton", bits)
