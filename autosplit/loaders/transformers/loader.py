"""transformers as a `Loader`."""

from __future__ import annotations

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.cost import Component, Cost
from autosplit.loaders.hf.loader import DeviceMapLoader
from autosplit.loaders.hf.matmul import MatmulKernel, gptqmodel_kernel, quantized_bits
from autosplit.loaders.hf.settings import DeviceMapSettings
from autosplit.loaders.hf.weights import Reader
from autosplit.loaders.transformers import INFO
from autosplit.loaders.vision import picture_trace
from autosplit.memory.allocator import Allocator
from autosplit.profiler.model.vision import vision_tower_of


class Transformers(DeviceMapLoader):
    info, reader, usual_transformers = INFO, Reader(is_transformers=True), INFO.checked_releases[0]

    def component(self, role: str, settings: DeviceMapSettings) -> Component:
        """The tower's weights always load, with the embeddings. A picture's segments may stay pinned afterwards."""
        return Component(block=0, cost=Cost(persistent=picture_trace(vision_tower_of(self.model)).play(Allocator())))

    def _choose_matmul(self) -> MatmulKernel:
        model, release = self.model, self._release
        if model.format == "unquantized":
            return MatmulKernel("plain")
        if model.declared.quantization is None:
            raise Unsupported("it needs a quantization_config in config.json")
        if release.joins_experts and model.dimensions.experts:
            raise Unsupported("it would leave the experts unquantized, and without their weights")
        if release.quantizes_through_gptqmodel or model.format == "awq" or self.target.software.release("gptqmodel"):
            return gptqmodel_kernel(model, self.target)
        bits = quantized_bits(model)
        return MatmulKernel("exllama" if bits == 4 else "cuda", bits)  # through AutoGPTQ

    def _activation_bytes(self) -> int:
        """With dtype="auto" it takes the config's, or else that of the weights."""
        model = self.model
        is_fp32 = (
            model.declared.dtype == "float32"
            if model.declared.dtype
            else model.embedding.parts["weight"].dtype == "F32"
        )
        return 4 if is_fp32 and model.format == "unquantized" else 2

    def _runs_in_fp16(self) -> bool:
        is_cast = (
            self.model.format == "awq" and self._release.runs_awq_in_fp16 and self.model.declared.dtype == "bfloat16"
        )
        return is_cast or super()._runs_in_fp16()

    def _flags(self, split: str) -> list[str]:
        return ["--gpu-split", split]  # as text-generation-webui spells it

    def _warnings(self, settings: DeviceMapSettings) -> list[str]:
        software, needed = self.target.software, ["accelerate"]
        if self._matmul.name != "plain" and self._release.quantizes_through_gptqmodel:
            needed += ["gptqmodel", "optimum"]
        if INFO.package in software.assumed:  # then this is not the environment that will run it
            needed = []
        missing = (name for name in needed if software.has(name, beside=INFO.package) is False)
        return super()._warnings(settings) + [
            f"transformers needs {name} for this, and it is not installed." for name in missing
        ]


LOADER = Transformers
