"""ExLlamaV2."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any

from autosplit.adapters import cuda
from autosplit.adapters.base import Adapter, call_text
from autosplit.adapters.recipe import Recipe
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress

_CACHE_SUFFIXES = {"fp16": "", "fp8": "_8bit", "q8": "_Q8", "q6": "_Q6", "q4": "_Q4"}
_KERNEL_SWITCHES = {"flash": "has_flash_attn", "xformers": "has_xformers", "sdpa": "has_lower_right_sdpa"}
_MAX_DQ_SIZE = 512 * 2**20  # ExLlamaV2's default, which sizes the scratch buffer
_ANY_SIZE = 9999  # a split entry, in GB, that is larger than any card
_FAILED_PEER_TEST = -1  # in compat.tested_peer_copy, this sends a pair's copies through system RAM


class ExLlamaV2Adapter(Adapter):
    package = "exllamav2"
    config_class = "ExLlamaV2Config"
    install_command = "pip install exllamav2"
    tokenizer_files = ("tokenizer.json",)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._loading: list[Any] = []
        self._first_model = False  # no other ExLlamaV2 model had created the global streams before this load

    def config_values(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "max_seq_len": recipe.context,
            "max_batch_size": recipe.batch,
            "max_input_len": recipe.chunk,
            "max_attention_size": recipe.chunk**2,
            "max_dq_size": _MAX_DQ_SIZE,
            "no_flash_attn": "flash" not in recipe.kernels,
            "no_xformers": "xformers" not in recipe.kernels,
            "no_sdpa": "unfused" in recipe.kernels,
        }

    def load_kwargs(self) -> dict[str, Any]:
        return {"gpu_split": list(self.recipe.split)}

    def cache_kwargs(self) -> dict[str, Any]:
        if self.recipe.cache_tokens:  # one pool for all sequences, as the paged generator requires
            return {"batch_size": 1, "max_seq_len": self.recipe.cache_tokens}
        return {"batch_size": self.recipe.batch, "max_seq_len": self.recipe.context}

    def configure(self, config: Any) -> None:
        super().configure(config)
        attention, kernels = _import("attn"), self.recipe.kernels
        if "unfused" not in kernels and not any(getattr(attention, _KERNEL_SWITCHES[name]) for name in kernels):
            raise AutosplitError(
                f"The split is for {kernels[0]} attention, which ExLlamaV2 did not find when it was imported "
                "(or an EXLLAMA_NO_ variable turned it off). Plan again in this environment, without assuming it."
            )
        self.fix_peer_copies()

    def finish(self, model: Any) -> None:
        super().finish(model)
        self.fix_peer_copies()

    def load_model(self, progress: Progress | None) -> Any:
        model = self._build("ExLlamaV2")
        model.load(**self.load_kwargs(), callback=progress)
        self.finish(model)
        return model

    def load_vision(self) -> Any:
        tower = self._build("ExLlamaV2VisionTower")
        tower.load(gpu_split=self._vision_split)
        return tower

    def hand_over(self) -> None:
        self._loading = []
        super().hand_over()

    def discard(self) -> None:
        while self._loading:
            self._loading.pop().unload()
            _import("stloader").cleanup_stfiles()
        if self._first_model:
            self.forget_models()
        super().discard()

    @staticmethod
    def forget_models() -> None:
        """Drop ExLlamaV2's global CUDA streams. If they stayed, the next load would not place layers as planned."""
        streams, torch = getattr(sys.modules.get("exllamav2.device"), "global_streams", {}), cuda.torch()
        for index in streams:
            with torch.cuda.device(index):
                torch.cuda.set_stream(torch.cuda.default_stream(index))
        streams.clear()

    def make_cache(self, model: Any) -> Any:
        return getattr(_import(), self._cache_class)(model, **self.cache_kwargs())

    def make_tokenizer(self, model: Any) -> Any:
        return _import().ExLlamaV2Tokenizer(model.config)

    def placement(self, model: Any) -> list[int | None]:
        blocks = [module for module in model.modules if hasattr(module, "layer_idx")] + model.modules[-1:]
        return [getattr(module, "device_idx", None) for module in blocks]

    def snippet_lines(self, *, tokenizer: bool) -> Iterator[str]:
        names = ["ExLlamaV2", self._cache_class, "ExLlamaV2Config"]
        if tokenizer:
            names.append("ExLlamaV2Tokenizer")
        if self.recipe.vision:
            names.append("ExLlamaV2VisionTower")
        if self.recipe.peer_fix:
            names.append("compat")
            yield "import torch"
        yield f"from exllamav2 import {', '.join(names)}"
        yield ""
        if self.recipe.peer_fix:
            yield "# Copy between cards through system RAM: direct copies are not known to work here."
            yield "cards = range(torch.cuda.device_count())"
            yield f"compat.tested_peer_copy = [[{_FAILED_PEER_TEST} for _ in cards] for _ in cards]"
            yield ""
        adapters = {"": self}  # by the prefix of their variables' names
        if isinstance(self.draft, ExLlamaV2Adapter):
            adapters["draft_"] = self.draft
        for prefix, adapter in adapters.items():
            yield f"{prefix}config = ExLlamaV2Config({str(adapter.recipe.path)!a})"
            yield from adapter._config_lines(prefix)
        if self.recipe.vision:
            yield "vision_model = ExLlamaV2VisionTower(config)"
            yield call_text("vision_model.load", gpu_split=self._vision_split)
        for prefix, adapter in reversed(adapters.items()):
            yield f"{prefix}model = ExLlamaV2({prefix}config)"
            yield call_text(f"{prefix}model.load", **adapter.load_kwargs())
            yield f"{prefix}cache = {call_text(self._cache_class, f'{prefix}model', **self.cache_kwargs())}"
        if tokenizer:
            yield "tokenizer = ExLlamaV2Tokenizer(config)"

    def _build(self, kind: str) -> Any:
        exllamav2 = _import()
        try:
            config = exllamav2.ExLlamaV2Config(str(self.recipe.path))
        except (ValueError, AssertionError, KeyError, TypeError) as error:
            raise AutosplitError(f"ExLlamaV2 cannot read this model: {str(error).strip(' #')}") from None
        self.configure(config)
        if not _import("device").global_streams:
            self._first_model = True
        self._loading.append(getattr(exllamav2, kind)(config))
        return self._loading[-1]

    @property
    def _vision_split(self) -> list[int]:
        """A split that puts the whole vision tower on the main model's first card."""
        return [0] * self.recipe.placements[0][0] + [_ANY_SIZE]

    @property
    def _cache_class(self) -> str:
        return f"ExLlamaV2Cache{_CACHE_SUFFIXES[self.recipe.cache]}"

    def fix_peer_copies(self) -> None:
        """ExLlamaV2 has no setting for this, so mark every pair of cards as failed in its own table of test results."""
        if self.recipe.peer_fix:
            cards = range(cuda.torch().cuda.device_count())
            _import("compat").tested_peer_copy = [[_FAILED_PEER_TEST for _ in cards] for _ in cards]


def _import(module: str = "") -> Any:
    return importlib.import_module(f"exllamav2.{module}".rstrip("."))
