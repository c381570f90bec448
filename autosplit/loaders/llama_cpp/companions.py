"""The models that llama-server loads beside the main one. Each goes whole on one card, which its own flag names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.cost import Component, Cost, CostModel, WholeBlockCostModel
from autosplit.loaders.contract.layout import Block, Device, Placement, Shard
from autosplit.loaders.contract.loader import Launch, Loader, Notes
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.llama_cpp import INFO, launch
from autosplit.loaders.llama_cpp.devices import Devices
from autosplit.loaders.llama_cpp.encoding import OneCard, card_of
from autosplit.loaders.llama_cpp.projector.cost import largest_image, projector_cost
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.profiler.model.projector import ProjectorSpec
from autosplit.profiler.model.spec import ModelSpec


class Draft(Loader[LlamaCppSettings]):
    """Over several cards it would take the main model's -ts, whose shares are not its own."""

    info, settings_type = INFO, LlamaCppSettings

    def __init__(self, alone: Loader[LlamaCppSettings], target: Target) -> None:
        """`alone` is the loader of the draft as if it were a main model."""
        super().__init__(alone.model, target)
        self._alone, self.blocks = alone, alone.blocks
        self.basis, self.can_ask = alone.basis, alone.can_ask

    def check(self, settings: LlamaCppSettings) -> None:
        self._alone.check(self._own(settings))

    def cost_models(self, settings: LlamaCppSettings) -> Sequence[CostModel]:
        return [_OnOneCard(costs) for costs in self._alone.cost_models(self._own(settings))]

    def confirm(self, cases: Sequence[tuple[LlamaCppSettings, Placement]]) -> bool:
        return self._alone.confirm([(self._own(settings), placement) for settings, placement in cases])

    def encoding(self, settings: LlamaCppSettings, components: Sequence[Component] = ()) -> OneCard:
        return OneCard(len(self.blocks))

    def launch(self, settings: LlamaCppSettings, split: str) -> Launch:
        device = Devices(self.target.cards).names[card_of(split)]
        return Launch(settings, (), flags_for_main=launch.draft_flags(self.model.headers, settings.cache, device))

    def notes(self, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        assumptions = [] if hosted else ["The draft model has the main model's context and cache type."]
        if self.basis == "asked":
            assumptions.append("autosplit does not calculate the draft, so it asked your llama.cpp for its buffers.")
        return Notes(assumptions)

    @staticmethod
    def _own(settings: LlamaCppSettings) -> LlamaCppSettings:
        """`common_base_params_to_speculative`."""
        whole = replace(settings, gpu_layers=None, cpu_moe=0, override_tensor="")
        return replace(whole, pipelining=False, draft_tokens=0, vision=False)


class _OnOneCard(WholeBlockCostModel):
    """A main model's costs, except that the other cards are left alone."""

    def __init__(self, costs: CostModel) -> None:
        self._costs, self.kernel, self.cache_bytes_per_token = costs, costs.kernel, costs.cache_bytes_per_token
        self.ram_bytes = (costs.cost(Device(None), ()) or Cost()).total

    def card_cost(self, card: Device, run: range) -> Cost:
        return self._costs.cost(card, (Shard(run),)) or Cost()

    def packing_swing(self, device: Device, run: range) -> int:
        return self._costs.packing_swing(device, run)

    def estimate(self, run: range) -> int:
        return self._costs.estimate(run)

    def floor(self, run: range) -> int:
        return self._costs.floor(run)

    def kind_of(self, device: Device) -> Hashable:
        return self._costs.kind_of(device)


class Projector(Loader[LlamaCppSettings]):
    info, settings_type = INFO, LlamaCppSettings
    blocks = (Block("vision"),)

    def __init__(self, model: ModelSpec, projector: ProjectorSpec, target: Target) -> None:
        super().__init__(model, target)
        self._projector, self._costs = projector, dict[tuple[int, bool, int | None], _ProjectorCosts]()
        if not projector.has_width(model.dimensions.hidden):
            raise Unsupported(
                f"{projector.name} is for another model than {model.name}. Name the model's own projector."
            )

    @property
    def name(self) -> str:
        return self._projector.name

    def check(self, settings: LlamaCppSettings) -> None:
        self._largest_image(settings)  # raises for a kind that we cannot size

    def cost_models(self, settings: LlamaCppSettings) -> Sequence[CostModel]:
        key = settings.chunk, settings.flash_attn is not False, settings.image_max_tokens
        if key not in self._costs:
            self._costs[key] = _ProjectorCosts(self._projector, *key)
        return [self._costs[key]]

    def encoding(self, settings: LlamaCppSettings, components: Sequence[Component] = ()) -> OneCard:
        return OneCard(len(self.blocks))

    def launch(self, settings: LlamaCppSettings, split: str) -> Launch:
        device = Devices(self.target.cards).names[card_of(split)]
        return Launch(settings, (), flags_for_main=launch.projector_flags(self._projector.headers, device))

    def notes(self, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        return Notes([f"The projector {self.name} has room for its largest image: {self._largest_image(settings)}."])

    def _largest_image(self, settings: LlamaCppSettings) -> str:
        return largest_image(self._projector, ubatch=settings.chunk, image_max_tokens=settings.image_max_tokens)


class _ProjectorCosts(WholeBlockCostModel):
    cache_bytes_per_token = ram_bytes = 0
    covers_shorter_contexts = True

    def __init__(self, projector: ProjectorSpec, ubatch: int, flash: bool, image_max_tokens: int | None) -> None:
        self._projector, self._ubatch, self._flash, self._tokens = projector, ubatch, flash, image_max_tokens
        self.kernel, self._known = "flash" if flash else "unfused", dict[object, Cost]()

    def card_cost(self, card: Device, run: range) -> Cost:
        if card.capability not in self._known:
            self._known[card.capability] = projector_cost(
                self._projector, card.capability, flash=self._flash, ubatch=self._ubatch, image_max_tokens=self._tokens
            )
        return self._known[card.capability]

    def packing_swing(self, device: Device, run: range) -> int:
        return 0

    def estimate(self, run: range) -> int:
        return self.card_cost(Device(0), run).total

    def floor(self, run: range) -> int:
        return 0
