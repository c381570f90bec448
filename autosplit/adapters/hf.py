"""transformers, AutoGPTQ and GPTQModel. Each is handed the device map, and `generate` makes its own cache."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from itertools import chain
from typing import Any, ClassVar

from autosplit.adapters import cuda
from autosplit.adapters.base import Adapter, call_text
from autosplit.adapters.recipe import map_lines
from autosplit.adapters.through_host import copy_through_host
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress

_ATTENTION = {"sdpa": "sdpa", "flash": "flash_attention_2", "unfused": "eager"}
_BACKENDS = {"gptq_exllamav2": "gptq_exllama_v2"}


class MapAdapter(Adapter):
    tokenizer_files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    method: ClassVar[str]

    @property
    def loading_class(self) -> str:
        return str(self.recipe.options["auto_class"])

    def load_kwargs(self) -> dict[str, Any]:
        return {"device_map": dict(self.recipe.device_map or {})}

    def cache_kwargs(self) -> dict[str, Any]:
        return {}

    def configure(self, config: Any) -> None:
        """A device map does not depend on the config, so `config` can be anything, including None."""
        self.start_cuda()

    def finish(self, model: Any) -> None:
        super().finish(model)
        if self.recipe.peer_fix:
            copy_through_host(_unwrapped(model))

    def load_model(self, progress: Progress | None) -> Any:
        self.start_cuda()
        try:
            load = getattr(getattr(importlib.import_module(self.package), self.loading_class), self.method)
            model = load(str(self.recipe.path), **self.load_kwargs())
        except (ImportError, OSError, ValueError, TypeError) as error:
            raise AutosplitError(f"{self.recipe.loader} cannot load this model: {error}") from None
        self.finish(model)
        return model

    def make_cache(self, model: Any) -> None:
        return None

    def make_tokenizer(self, model: Any) -> Any:
        return importlib.import_module("transformers").AutoTokenizer.from_pretrained(str(self.recipe.path))

    def fill_context(self, model: Any, cache: Any) -> Iterator[str]:
        torch, first = cuda.torch(), self.recipe.placements[0][0]
        prompt = torch.ones((self.recipe.batch, max(1, self.recipe.context - 2)), dtype=torch.long, device=first)
        yield "reading a full prompt"
        lengths = {"min_new_tokens": 2, "max_new_tokens": 2}
        _unwrapped(model).generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths)

    def placement(self, model: Any) -> list[int | None]:
        """Look at where the tensors really are.

        A module that this release lacks, or that holds no weights, counts as being on its planned card.
        """
        cards: list[int | None] = []
        for name, planned in (self.recipe.device_map or {}).items():
            module = _unwrapped(model)
            for attribute in name.split("."):
                module = getattr(module, attribute, None)
            tensor = None if module is None else next(chain(module.parameters(), module.buffers()), None)
            cards.append(planned if tensor is None or name.endswith("rotary_emb") else tensor.device.index)
        return cards

    def snippet_lines(self, *, tokenizer: bool) -> Iterator[str]:
        if self.recipe.peer_fix:
            yield "from typing import Any"
            yield ""
        yield f"from {self.package} import {self.loading_class}"
        if tokenizer:
            yield "from transformers import AutoTokenizer"
        if self.recipe.peer_fix:
            import inspect

            yield f"\n\n{inspect.getsource(copy_through_host)}"
        kwargs, path = self.load_kwargs(), ascii(str(self.recipe.path))
        yield from ("", *map_lines(kwargs.pop("device_map")))
        yield call_text(f"model = {self.loading_class}.{self.method}", path, "device_map=device_map", **kwargs)
        if self.recipe.peer_fix:
            yield "copy_through_host(model)"
        if tokenizer:
            yield f"tokenizer = AutoTokenizer.from_pretrained({path})"


class TransformersAdapter(MapAdapter):
    package, method = "transformers", "from_pretrained"
    install_command = "pip install transformers accelerate torch"

    def load_kwargs(self) -> dict[str, Any]:
        kwargs = super().load_kwargs()
        if self.recipe.flash_attn:
            kwargs["attn_implementation"] = _ATTENTION["flash"]
        if self.recipe.options["transformers"] == 4:
            kwargs["torch_dtype"] = "auto"  # transformers 4 loads in FP32 by default
        return kwargs


class AutoGPTQAdapter(MapAdapter):
    package, method = "auto_gptq", "from_quantized"
    install_command = 'pip install auto-gptq "transformers<5" "peft<0.19"'

    @property
    def loading_class(self) -> str:
        return "AutoGPTQForCausalLM"

    def load_kwargs(self) -> dict[str, Any]:
        """Turn fusing off. Older releases fuse by default, which copies the weights after they have been placed."""
        kwargs = {"use_safetensors": True, "inject_fused_attention": False, "inject_fused_mlp": False}
        named = {"model_basename": self.recipe.files[0].rpartition(".")[0]} if len(self.recipe.files) == 1 else {}
        return super().load_kwargs() | kwargs | named


class GPTQModelAdapter(MapAdapter):
    package, method = "gptqmodel", "load"
    install_command = "pip install gptqmodel torchvision"

    @property
    def loading_class(self) -> str:
        return "GPTQModel"

    def load_kwargs(self) -> dict[str, Any]:
        """Name the kernel and the attention, which GPTQModel would otherwise pick by what happens to be installed."""
        kernel = str(self.recipe.options["kernel"])
        chosen = {"backend": _BACKENDS.get(kernel, kernel), "attn_implementation": _ATTENTION[self.recipe.kernels[0]]}
        return super().load_kwargs() | chosen


def _unwrapped(model: Any) -> Any:
    """AutoGPTQ and GPTQModel return a wrapper around the transformers model."""
    return model.model if "quantize_config" in vars(model) else model
