"""transformers' own `from_pretrained`."""

from __future__ import annotations

from autosplit.loaders.base import Settings, Unsupported
from autosplit.loaders.gptqmodel import quantized_kernel
from autosplit.loaders.hf import MapLoader
from autosplit.loaders.hf.kernels import Kernel
from autosplit.loaders.hf.model import stated_dtype


class Transformers(MapLoader):
    name = package = "transformers"
    title = "transformers"
    checked_releases = ("5.27.1",)
    takes_vision = True
    round_trip = False
    usual_transformers = checked_releases[0]

    def _choose_kernel(self) -> Kernel:
        checkpoint, software = self.checkpoint, self.target.software
        if checkpoint.format == "unquantized":
            return Kernel("plain")
        if "quantization_config" not in checkpoint.config:
            raise Unsupported("it needs a quantization_config in config.json")
        if self.version >= (5,) and checkpoint.dimensions.experts:
            raise Unsupported("it would leave the experts unquantized, and without their weights")
        if self.version < (5,) and checkpoint.format == "gptq" and not software.release("gptqmodel"):
            bits = next(matrix.packed_bits for matrix in checkpoint.matrices() if matrix.quantized)
            return Kernel("exllama" if bits == 4 else "cuda", bits)  # through AutoGPTQ
        return quantized_kernel(checkpoint, self.target)

    @property
    def _item(self) -> int:
        """With dtype="auto": the config's, or else that of the weights."""
        stated = stated_dtype(self.checkpoint)
        floats = stated == "float32" if stated else self.checkpoint.embedding.parts["weight"].dtype == "F32"
        return 4 if floats and self.checkpoint.format == "unquantized" else 2

    @property
    def _is_half(self) -> bool:
        """AwqQuantizer.update_dtype turns BF16 into FP16."""
        cast = self.checkpoint.format == "awq" and self.version >= (5,) and stated_dtype(self.checkpoint) == "bfloat16"
        return cast or super()._is_half

    def environment(self) -> dict[str, str]:
        """Its loading threads would read far ahead of the joining of experts, and each join needs room."""
        return super().environment() | ({"HF_DEACTIVATE_ASYNC_LOAD": "1"} if self._weights.joins_experts else {})

    def notes(self, settings: Settings) -> list[str]:
        software = self.target.software
        wanted = ["accelerate", *["gptqmodel", "optimum"] * (self._kernel.name != "plain" and self.version >= (5,))]
        return [
            f"transformers needs {name} for this, and it is not installed."
            for name in wanted
            if software.has(name, beside=self.package) is False and self.package not in software.assumed
        ]
