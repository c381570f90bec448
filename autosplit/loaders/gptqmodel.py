"""GPTQModel."""

from __future__ import annotations

from autosplit.loaders.base import Settings, Target, Unsupported
from autosplit.loaders.hf import MapLoader
from autosplit.loaders.hf.kernels import Kernel
from autosplit.loaders.hf.max_memory import DealingRule
from autosplit.profiler.model.spec import ModelSpec

_MARLIN_GROUPS = (32, 64, 128)


class GPTQModel(MapLoader):
    name = package = "gptqmodel"
    title = "GPTQModel"
    checked_releases = ("7.3.4",)
    round_trip = True
    converted_on_card = ("F32",)
    usual_transformers = "5.27.1"

    def _choose_kernel(self) -> Kernel:
        return quantized_kernel(self.checkpoint, self.target)

    def rule(self, settings: Settings) -> DealingRule:
        rule = super().rule(settings)
        return DealingRule(rule.sizes, rule.spare, len(self.checkpoint.layers))

    def flags(self, settings: Settings, split: str) -> list[str]:
        return []  # it has no command line, and no host hands it a split


def quantized_kernel(checkpoint: ModelSpec, target: Target) -> Kernel:
    """The first that takes the checkpoint and every card, in GPTQModel's own order (SUPPORTS_* in qlinear/)."""
    matrices = [matrix for matrix in checkpoint.matrices() if matrix.quantized]
    bits, groups = matrices[0].packed_bits, matrices[0].parts["scales"].shape[0]
    stated = checkpoint.config.get("quantization_config")
    stated = stated if isinstance(stated, dict) else {}
    awq = checkpoint.format == "awq"
    oldest = min((card.capability for card in target.cards if card.capability), default=(8, 0))
    if (
        target.platform != "windows"
        and oldest >= ((8, 0) if awq else (7, 5))
        and bits in (4, 8)
        and (awq or stated.get("sym") is not False)
        and (groups == 1 or matrices[0].inputs // groups in _MARLIN_GROUPS)
        and not any(matrix.outputs % 64 for matrix in matrices)
    ):
        return Kernel("marlin", bits, matrices[0].has_row_order and stated.get("desc_act") is not False)
    if awq:
        raise Unsupported(
            "autosplit sizes AWQ in it only with the Marlin kernel, which needs Linux or WSL2, and Ampere"
        )
    if bits == 3:
        raise Unsupported("autosplit cannot size the compiled kernel that it uses for 3 bits")
    bfloat = "bfloat16" in (checkpoint.config.get("dtype"), checkpoint.config.get("torch_dtype"))
    return Kernel("exllamav2", bits, converts=bfloat) if bits == 4 else Kernel("triton", bits)
