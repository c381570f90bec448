"""The tensor-parallel mode for one model on some cards. What does not depend on the context is worked out once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from autosplit.common.errors import OptionError
from autosplit.common.units import MIB, MOST_TOKENS
from autosplit.loaders.contract.encoding import Room
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.contract.sharing import NCCL_MARGIN, CardShare, Sharing
from autosplit.loaders.llama_cpp import CELL_STEP
from autosplit.loaders.llama_cpp.calculated import CalculatedCosts
from autosplit.loaders.llama_cpp.graph.model import ModelGraphs
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.releases import Release
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.loaders.llama_cpp.tensor import search, support
from autosplit.loaders.llama_cpp.tensor.cost import TensorCosts
from autosplit.loaders.llama_cpp.tensor.cuts import Shares
from autosplit.loaders.llama_cpp.tensor.search import Steps, Units
from autosplit.loaders.llama_cpp.tensor.slices import CacheSlices, WeightSlices
from autosplit.loaders.llama_cpp.tensor.working import Temporaries
from autosplit.loaders.llama_cpp.weights import Weights

# A second communicator has its own buffers, but not its own kernels. docs/llama-cpp-tensor.md has the report behind it.
_SECOND_NCCL = 128 * MIB
_FIRST_GUESS = 8192  # tokens: beyond most sliding windows, after which a cost grows almost in a straight line


class TensorMode:
    def __init__(self, gguf: GgufModel, graphs: ModelGraphs, release: Release, target: Target) -> None:
        self._gguf, self._graphs, self._release, self._platform = gguf, graphs, release, target.platform
        self._cards = [Device.of(ordinal, card) for ordinal, card in enumerate(target.cards)]
        self._bandwidths = [card.bandwidth for card in target.cards]
        self._temporaries, self._shares = cache(Temporaries), cache(Shares)
        self._weight_slices, self._cache_slices = cache(self._new_weight_slices), cache(self._new_cache_slices)
        self._costs, self._roomiest = cache(self._new_costs), cache(self._new_roomiest)

    def margins(self, settings: LlamaCppSettings) -> Mapping[str, int]:
        """`ggml_backend_cuda_comm_init`: on Linux, a build that has NCCL opens a communicator for each context."""
        if self._platform == "windows":
            return {}
        return {"NCCL": NCCL_MARGIN, "MTP's NCCL": _SECOND_NCCL} if settings.mtp else {"NCCL": NCCL_MARGIN}

    def sharing(self, settings: LlamaCppSettings, *, flash: bool) -> Sharing:
        support.check(self._gguf, settings, self._release, flash=flash)
        return _Sharing(self, settings)

    def on_cards(self, settings: LlamaCppSettings, numbers: Sequence[float]) -> list[CardShare]:
        shares, weights = self._shares(tuple(numbers)), self._weight_slices(self._gguf.weights(settings))
        if not all(shares.agree_on(*pair) for pair in weights.must_agree):
            steps = self._steps(settings)
            raise OptionError(
                f"With these shares llama.cpp aborts, because it deals the heads of {self._gguf.spec.name} to the "
                "cards in two ways that disagree.",
                f"Use whole numbers that add up to {steps.required}, or let autosplit choose them.",
            )
        return self._costs(settings).on_cards(shares)

    def candidates(self, settings: LlamaCppSettings, budgets: Sequence[int]) -> Iterator[Units]:
        """They do not depend on the context, so if one context fits, all shorter ones do."""
        yield search.by_speed(self._bandwidths, self._steps(settings))
        yield from self._roomiest(replace(settings, context=_FIRST_GUESS), tuple(budgets))

    def _new_roomiest(self, settings: LlamaCppSettings, budgets: tuple[int, ...]) -> list[Units]:
        """The shares with the longest context. Each search starts from the context that the last one came to."""
        costs, shares = self._costs(settings), self._shares((1,) * len(budgets))
        room = sum(budgets) - sum(each.cost.total for each in costs.on_cards(shares))
        settings = _at_about(settings, settings.context + room // sum(costs.bytes_per_token(shares)))
        steps = self._steps(settings)
        found = [search.by_speed(self._bandwidths, steps)]
        for _ in range(2):
            score = partial(self._longest_by_card, settings, budgets)
            found.append(search.best_shares(score, budgets, steps, found))
            settings = _at_about(settings, min(score(found[-1])))
        return list(dict.fromkeys(reversed(found[1:])))

    def _longest_by_card(self, settings: LlamaCppSettings, budgets: Sequence[int], units: Units) -> list[int]:
        """The context that fills each card, going in a straight line from that of the settings."""
        costs, shares = self._costs(settings), self._shares(units)
        cards = zip(budgets, costs.on_cards(shares), costs.bytes_per_token(shares), strict=True)
        return [settings.context + (budget - own.cost.total) // per_token for budget, own, per_token in cards]

    def _steps(self, settings: LlamaCppSettings) -> Steps:
        return Steps.of(self._weight_slices(self._gguf.weights(settings)).blocks)

    def _new_costs(self, settings: LlamaCppSettings) -> TensorCosts:
        whole = CalculatedCosts(self._gguf, self._graphs, settings, flash=True)
        weights = self._weight_slices(whole.weights)
        caches = [self._cache_slices(weights, settings.cache, False)]
        if settings.mtp:
            caches.append(self._cache_slices(weights, settings.mtp_cache, True))
        return TensorCosts(whole, weights, caches, self._temporaries, self._cards)

    def _new_weight_slices(self, weights: Weights) -> WeightSlices:
        return WeightSlices(self._gguf.spec, weights, len(self._cards))

    def _new_cache_slices(self, weights: WeightSlices, cache_type: str, of_prediction: bool) -> CacheSlices:
        layers = self._gguf.spec.prediction_layers if of_prediction else self._gguf.spec.trunk
        return CacheSlices(layers, weights.blocks, cache_type, len(self._cards))


class _Sharing(Sharing):
    def __init__(self, mode: TensorMode, settings: LlamaCppSettings) -> None:
        self._mode, self._settings = mode, settings

    def splits(self, rooms: Sequence[Room]) -> Iterator[str]:
        for units in self._mode.candidates(self._settings, [room.budget for room in rooms]):
            yield ",".join(map(str, units))

    def shares(self, numbers: Sequence[float], rooms: Sequence[Room]) -> Sequence[CardShare]:
        """Even a card with a share of 0 has a compute buffer, and the tensors that are not cut."""
        return self._mode.on_cards(self._settings, numbers)


def _at_about(settings: LlamaCppSettings, context: int) -> LlamaCppSettings:
    return replace(settings, context=max(CELL_STEP, min(context, MOST_TOKENS) // CELL_STEP * CELL_STEP))
