"""GPTQModel as a `Loader`."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.cost import Component
from autosplit.loaders.gptqmodel import INFO
from autosplit.loaders.gptqmodel.encoding import RoundRobin
from autosplit.loaders.hf.families import HfFamily, hf_family_of
from autosplit.loaders.hf.loader import DeviceMapLoader
from autosplit.loaders.hf.matmul import MatmulKernel, gptqmodel_kernel, turing_cards
from autosplit.loaders.hf.model import has_quantized_experts, model_type_of
from autosplit.loaders.hf.settings import DeviceMapSettings
from autosplit.loaders.hf.weights import Reader


class GPTQModel(DeviceMapLoader):
    info, usual_transformers = INFO, "5.27.1"
    reader = Reader(is_transformers=False, converted_on_card=("F32",))

    def encoding(self, settings: DeviceMapSettings, components: Sequence[Component] = ()) -> RoundRobin:
        return RoundRobin([block.nbytes for block in self._weights.blocks], len(self.model.layers))

    def _choose_matmul(self) -> MatmulKernel:
        """The adapter names the kernel, so it need not be the one that GPTQModel would choose."""
        needs_quantized = self.model.dimensions.experts and hf_family_of(model_type_of(self.model)) is HfFamily.QWEN3_5
        if needs_quantized and not has_quantized_experts(self.model):
            raise Unsupported("it reads Qwen3.5's experts only if they are quantized")
        in_bf16 = not self._runs_in_fp16()  # auto_dtype takes BF16 for anything else
        marlin_fails = in_bf16 and bool(turing_cards(self.target))
        return gptqmodel_kernel(self.model, self.target, in_bf16=in_bf16, allow_marlin=not marlin_fails)

    def _flags(self, split: str) -> list[str]:
        return []  # it has no command line, and no host hands it a split


LOADER = GPTQModel
