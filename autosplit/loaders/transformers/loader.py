"""transformers as a `Loader`."""

from __future__ import annotations

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.cards import OldestCard
from autosplit.loaders.contract.cost import Component, Cost
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.hf import GPTQMODEL_CARDS
from autosplit.loaders.hf.families import HfFamily, hf_family_of
from autosplit.loaders.hf.loader import DeviceMapLoader
from autosplit.loaders.hf.matmul import MatmulKernel, gptqmodel_kernel, quantized_bits, turing_cards
from autosplit.loaders.hf.model import has_quantized_experts, model_type_of
from autosplit.loaders.hf.settings import DeviceMapSettings
from autosplit.loaders.hf.weights import WARM_UP_SPARES, Reader
from autosplit.loaders.transformers import INFO
from autosplit.loaders.transformers.quantized import misread_matrices
from autosplit.loaders.vision import picture_trace
from autosplit.memory.allocator import Allocator
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.model.vision import vision_tower_of

_TORCH_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


class Transformers(DeviceMapLoader):
    info, reader, usual_transformers = INFO, Reader(is_transformers=True), INFO.checked_releases[0]

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        is_checked = model.format != "unquantized" and self._release.quantizes_through_gptqmodel
        if is_checked and (name := next(misread_matrices(self._model), None)):
            raise Unsupported(f"by the quantization_config it would take {name} for quantized, which it is not")

    @property
    def oldest_card(self) -> OldestCard | None:
        return None if self.model.format == "unquantized" else GPTQMODEL_CARDS

    def why_unusable(self, card: int, settings: DeviceMapSettings) -> str:
        """caching_allocator_warmup asks for the card's size less a constant, without checking the sign."""
        if self._release.warms_up and Device.of(card, self.target.cards[card]).size <= WARM_UP_SPARES:
            return 'it fails with "negative dimension" when it loads onto a card of less than 1.2 GiB'
        return super().why_unusable(card, settings)

    def component(self, role: str, settings: DeviceMapSettings) -> Component:
        """The tower's weights always load, with the embeddings. A picture's segments may stay pinned afterwards."""
        return Component(block=0, cost=Cost(persistent=picture_trace(vision_tower_of(self.model)).play(Allocator())))

    def _choose_matmul(self) -> MatmulKernel:
        model, release = self.model, self._release
        if model.format == "unquantized":
            return MatmulKernel("plain")
        if model.declared.quantization is None:
            raise Unsupported("it needs a quantization_config in config.json")
        if release.joins_experts and has_quantized_experts(model):
            raise Unsupported("it would leave the experts unquantized, and without their weights")
        if release.quantizes_through_gptqmodel or model.format == "awq" or self.target.software.release("gptqmodel"):
            return self._gptqmodel_kernel()
        bits = quantized_bits(model)
        return MatmulKernel("exllama" if bits == 4 else "cuda", bits)  # through AutoGPTQ

    def _gptqmodel_kernel(self) -> MatmulKernel:
        in_bf16 = self._dtype() == "bfloat16" and not self._runs_in_fp16()
        kernel = gptqmodel_kernel(self.model, self.target, in_bf16=in_bf16)
        if kernel.name == "marlin" and in_bf16 and (cards := turing_cards(self.target)):
            raise Unsupported(f"it would run BF16 on the Marlin kernel, which on the {cards[0].name} takes only FP16")
        return kernel

    def _loads_text_only(self) -> bool:
        """AutoModelForCausalLM does that for Qwen3.5, and hosts use that class."""
        return hf_family_of(model_type_of(self.model)) is HfFamily.QWEN3_5 and "vision" not in self.target.roles

    def _dtype(self) -> str | None:
        """With dtype="auto" it takes the config's, or else that of the weights."""
        return self.model.declared.dtype or _TORCH_DTYPES.get(self.model.embedding.parts["weight"].dtype)

    def _activation_bytes(self) -> int:
        return 4 if self._dtype() == "float32" and self.model.format == "unquantized" else 2

    def _runs_in_fp16(self) -> bool:
        if self.model.format == "awq" and self._release.runs_awq_in_fp16 and self._dtype() == "bfloat16":
            return True
        return self._dtype() == "float16"

    def _flags(self, split: str) -> list[str]:
        return ["--gpu-split", split]  # as text-generation-webui spells it

    def _assumptions(self, settings: DeviceMapSettings) -> list[str]:
        assumptions = super()._assumptions(settings)
        if self.model.vision_modules and self._loads_text_only():
            assumptions.append(
                "The map is for AutoModelForCausalLM, which leaves the vision tower out. "
                "--vision gives one for AutoModelForImageTextToText."
            )
        return assumptions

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
