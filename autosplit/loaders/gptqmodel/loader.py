"""GPTQModel as a `Loader`."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.loaders.contract.cost import Component
from autosplit.loaders.gptqmodel import INFO
from autosplit.loaders.gptqmodel.encoding import RoundRobin
from autosplit.loaders.hf.loader import DeviceMapLoader
from autosplit.loaders.hf.matmul import MatmulKernel, gptqmodel_kernel
from autosplit.loaders.hf.settings import DeviceMapSettings
from autosplit.loaders.hf.weights import Reader


class GPTQModel(DeviceMapLoader):
    info, usual_transformers = INFO, "5.27.1"
    reader = Reader(is_transformers=False, converted_on_card=("F32",))

    def encoding(self, settings: DeviceMapSettings, components: Sequence[Component] = ()) -> RoundRobin:
        return RoundRobin([block.nbytes for block in self._weights.blocks], len(self.model.layers))

    def _choose_matmul(self) -> MatmulKernel:
        return gptqmodel_kernel(self.model, self.target)

    def _flags(self, split: str) -> list[str]:
        return []  # it has no command line, and no host hands it a split


LOADER = GPTQModel
