"""The small models that load before the main one, on the card with its first block: a vision tower and an MTP head."""

from __future__ import annotations

from collections.abc import Collection

from autosplit.common.units import PAGE_TOKENS
from autosplit.loaders.contract.cost import Cost, most_costly
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.exllamav3.blocks import checked_shape_of
from autosplit.loaders.exllamav3.cache import cache_tensors
from autosplit.loaders.exllamav3.cost import V3Costs, pass_bytes, step_bytes
from autosplit.loaders.exllamav3.settings import CacheSize, V3Model
from autosplit.loaders.exllamav3.trial import CardTrial
from autosplit.loaders.exllamav3.weights import Original, Slabs, layer_tensors, tensors_without_cache
from autosplit.loaders.vision import picture_trace
from autosplit.memory.allocator import PAGE, Allocator, ExpandableAllocator
from autosplit.profiler.model.prediction import PredictionHead
from autosplit.profiler.model.vision import VisionTower


def vision_cost(tower: VisionTower, model: V3Model, *, expandable: bool) -> Cost:
    def new_allocator() -> Allocator | ExpandableAllocator:
        return ExpandableAllocator() if expandable else Allocator()

    tensors, memory = tensors_without_cache(model, tower.modules), new_allocator()
    packed = Slabs([tensors], model.release.slab_limit)[0]
    for size in packed.large:
        memory.allocate(0 if isinstance(size, Original) else size)
    to_load_or_read = max([picture_trace(tower).play(new_allocator()), *tensors.originals])
    return Cost(weights=memory.held + packed.small_reserved + PAGE, temporary=to_load_or_read)


class MtpHead:
    """It has a cache and buffers of its own, and borrows the model's embeddings and output head."""

    def __init__(self, head: PredictionHead, model: V3Model) -> None:
        if not (model.family.gated_residuals or model.family.drafts_by_dspark):  # the other heads have one stream
            model = model._replace(dimensions=model.dimensions._replace(streams=1))
        self._model, self._shapes = model, tuple(checked_shape_of(layer, model) for layer in head.layers)
        tensors = [layer_tensors(model, layer.modules) for layer in head.layers]
        tensors[0].sizes[:0] = tensors_without_cache(model, head.others).sizes
        self._weights, self._slabs = sum(each.nbytes for each in tensors), Slabs(tensors, model.release.slab_limit)

    def cache_bytes(self, size: CacheSize) -> int:
        return sum(sum(cache_tensors(self._model, shape, size)) for shape in self._shapes)

    def cache_bytes_per_token(self, cache: str) -> int:
        return self.cache_bytes(CacheSize(cache, PAGE_TOKENS)) // PAGE_TOKENS

    def cost(self, main: V3Costs, cards: Collection[Device]) -> Cost:
        """On whichever of the cards needs the most."""
        return most_costly(self._cost_on(card, main) for card in cards)

    def _cost_on(self, card: Device, main: V3Costs) -> Cost:
        model, shapes = self._model, self._shapes
        setup = main.setup(card)._replace(cache=main.cache._replace(type=main.settings.mtp_cache or main.cache.type))
        resting = CardTrial(model, setup, shapes, self._slabs, is_first=False).after(len(shapes)).resting
        resting += step_bytes(model, shapes, setup, main.step_rows) - setup.blas_workspaces[-1]
        cache, one_pass = (
            self.cache_bytes(setup.cache),
            pass_bytes(model, shapes, setup, main.longest_prompt, 1, predicts=True),
        )
        return Cost(self._weights, cache, resting - self._weights - cache, one_pass.reserved + main.waiting(range(1)))
