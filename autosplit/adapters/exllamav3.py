"""ExLlamaV3."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from autosplit.adapters import cuda
from autosplit.adapters.base import Adapter, call_text, log, per_card
from autosplit.adapters.recipe import Recipe
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress
from autosplit.common.text import listed
from autosplit.common.units import PAGE_TOKENS, round_up

_NO_DIRECT_COPIES = "EXLLAMA_NO_P2P_COPY"
# ExLlamaV3 reads that variable on import and keeps it in one of these module attributes, depending on the release.
_SWITCHES = {"exllamav3.util.device_copy": "FORCED", "exllamav3.modules.module": "no_p2p_copy"}
_STATE_OPTIONS = {"slots": "max_batch_size", "history": "max_history"}
_ANSWER_TOKENS, _USUAL_DRAFT_TOKENS = 2, 4


class ExLlamaV3Adapter(Adapter):
    package = "exllamav3"
    config_class = "Config"
    install_command = "pip install exllamav3"
    tokenizer_files = ("tokenizer.json",)

    def __init__(self, recipe: Recipe) -> None:
        if recipe.peer_fix:
            recipe = replace(recipe, env=recipe.env | {_NO_DIRECT_COPIES: "1"})
        super().__init__(recipe)
        self._loading: list[Any] = []
        self._cache: Any = None

    def load_kwargs(self) -> dict[str, Any]:
        kwargs = {"use_per_device": list(self.recipe.split), "max_chunk_size": self.recipe.chunk}
        return kwargs | {"tensor_p": True} if self.recipe.sharing_cards else kwargs

    def cache_kwargs(self) -> dict[str, Any]:
        quantized = {"layer_type": _import().CacheLayer_quant} if self.recipe.cache != "fp16" else {}
        return self._plain_cache_kwargs() | quantized

    def configure(self, config: Any) -> None:
        super().configure(config)
        if layers := self.recipe.options.get("cpu_moe"):
            config.infer_params.moe_cpu_offload = layers

    def start_cuda(self) -> None:
        """Also set the peer-copy switch in place, if ExLlamaV3 has already read its variable during import."""
        if self.recipe.peer_fix and self.package in sys.modules:
            found = [(sys.modules[name], key) for name, key in _SWITCHES.items() if hasattr(sys.modules.get(name), key)]
            for module, key in found:
                setattr(module, key, True)
            if not found and os.environ.get(_NO_DIRECT_COPIES) != "1":
                raise AutosplitError(
                    "ExLlamaV3 has been imported, so it is too late to send its copies through system RAM. "
                    f"Set {_NO_DIRECT_COPIES}=1 before Python starts."
                )
        super().start_cuda()

    def finish(self, model: Any) -> None:
        if self.recipe.sharing_cards:
            self._check_sharing(model)
        else:
            self._check_layer_split(model)
        self.start_cuda()

    def _check_sharing(self, model: Any) -> None:
        if not getattr(model, "loaded_tp", False):
            raise AutosplitError(
                "This plan is tensor-parallel. Load the model with plan.load_kwargs, which has tensor_p."
            )
        found = (sorted(model.active_devices), model.tp_output_device)
        if found != (self.recipe.sharing_cards, self.recipe.first_card):
            raise AutosplitError(
                f"The model is on GPU {listed(found[0])} with its output on GPU {found[1]}, which is not as planned. "
                "Load it with plan.load_kwargs, and without tp_output_device."
            )

    def _check_layer_split(self, model: Any) -> None:
        found = self.placement(model)
        if getattr(model, "loaded_tp", False) or None in found:
            raise AutosplitError("This plan is a layer split. Load the model with plan.load_kwargs, without tensor_p.")
        if not self.recipe.foresees(found):  # only a warning, because ExLlamaV3's trial pass has already run a chunk
            log.warning(
                "ExLlamaV3 placed the model's blocks %s, and the plan %s. A full context may not fit.",
                per_card(found),
                per_card(self.recipe.placements[0]),
            )

    def load_model(self, progress: Progress | None) -> Any:
        model = self._build("text")
        self._cache = self.make_cache(model)  # the cache's tensors are allocated during the load
        model.load(**self.load_kwargs(), callback=progress)
        self.finish(model)
        return model

    def load_vision(self) -> Any:
        tower = self._build("vision")
        tower.load(device=self._first_card)
        return tower

    def load_prediction_head(self) -> dict[str, Any]:
        if "mtp" not in self.recipe.options:
            return {}
        head = self._build("mtp")
        cache = _import().Cache(head, **self._of_prediction_head.cache_kwargs())
        head.load(device=self._first_card)
        return {"draft_model": head, "draft_cache": cache}

    def make_cache(self, model: Any) -> Any:
        if self._cache is not None and self._cache.model is model:
            return self._cache
        return _import().Cache(model, **self.cache_kwargs())

    def make_tokenizer(self, model: Any) -> Any:
        return _import().Tokenizer.from_config(model.config)

    def run_all(self, models: dict[str, Any]) -> Iterator[str]:
        """Through the generator, which alone drafts and lets the cards read different chunks at the same time.

        It prefills one prompt at a time, so one sequence is run whatever the batch size.
        """
        exllamav3, recipe, model = _import(), self.recipe, models["model"]
        drafting = {name: models[name] for name in ("draft_model", "draft_cache") if name in models}
        ahead = int(recipe.options.get("history", _USUAL_DRAFT_TOKENS)) if drafting else 0
        length = min(recipe.context, models["cache"].max_num_tokens) - _ANSWER_TOKENS - ahead - 1
        if length < 1 or not self.has_tokenizer():
            yield from super().run_all(models)
            return
        generator = exllamav3.Generator(
            model, models["cache"], self.make_tokenizer(model), max_chunk_size=recipe.chunk, **drafting
        )
        prompt = cuda.torch().ones((1, length), dtype=cuda.torch().long)
        generator.enqueue(exllamav3.Job(prompt, max_new_tokens=_ANSWER_TOKENS, sampler=exllamav3.ArgmaxSampler()))
        phase = "reading a full prompt"
        yield phase
        while generator.num_remaining_jobs():
            for result in generator.iterate():
                if isinstance(error := result.get("error"), Exception):
                    raise error
                if result.get("curr_progress", 0) >= length - 1 and phase != "generating a token":
                    phase = "generating a token"
                    yield phase

    def fill_context(self, model: Any, cache: Any) -> Iterator[str]:
        """Chunk by chunk, which needs no tokenizer."""
        torch, last = cuda.torch(), self.recipe.context - 1
        params: dict[str, Any] = {}
        if model.config.architecture == "DeepseekV4ForCausalLM":  # the others make their own
            params["recurrent_states"] = [torch.inference_mode(cache.get_new_state)()]
        shape = (1, round_up(self.recipe.context, PAGE_TOKENS))
        yield "reading a full prompt"
        for past in [*range(0, last, self.recipe.chunk), last]:
            states = {name: value for name, value in params.items() if name == "recurrent_states"}
            params = {"attn_mode": "flash_attn", "cache": cache, "past_len": past, "batch_shape": shape, **states}
            if past < last:
                model.prefill(torch.ones((1, min(self.recipe.chunk, last - past)), dtype=torch.long), params)
        yield "generating a token"
        model.forward(torch.ones((1, 1), dtype=torch.long), params)

    def in_workers(self, models: dict[str, Any], function: Callable[[int], Any]) -> dict[int, Any]:
        """This also raises an error that a worker has met in the last pass."""
        dispatch = models["model"].tp_worker_dispatch_single
        return {card: dispatch(card, _on_own_card, (function,)) for card in self.recipe.sharing_cards[1:]}

    def hand_over(self) -> None:
        self._loading, self._cache = [], None
        super().hand_over()

    def discard(self) -> None:
        while self._loading:
            model = self._loading.pop()
            model.unload()
            model.config.stc.close()
        self._cache = None
        self.forget_models()
        super().discard()

    @staticmethod
    def forget_models() -> None:
        _stop_workers_of_failed_loads()
        if tensors := sys.modules.get("exllamav3.util.tensor"):
            if drop_all := getattr(getattr(tensors, "g_tensor_cache", None), "drop_all", None):
                drop_all()
            for card in cuda.open_cards():  # a failed trial pass leaves its memory cap on PyTorch's allocator
                cuda.torch().cuda.set_per_process_memory_fraction(1.0, card)

    def placement(self, model: Any) -> list[int | None]:
        blocks = [module for module in model.modules if hasattr(module, "mlp") or hasattr(module, "ple_embedding")]
        blocks += model.modules[-1:]
        return [getattr(module.device, "index", None) for module in blocks]

    def snippet_lines(self, *, tokenizer: bool) -> Iterator[str]:
        quantized = self.recipe.cache != "fp16"
        names = ["Cache", "CacheLayer_quant", "Config", "Model"] if quantized else ["Cache", "Config", "Model"]
        if tokenizer:
            names.append("Tokenizer")
        yield from (f"from exllamav3 import {', '.join(names)}", "")
        if self.recipe.sharing_cards:
            yield "# The loader starts a process for each card, and each of those imports this file."
            yield 'if __name__ == "__main__":'
            yield from (f"    {line}" for line in self._loading_lines(tokenizer=tokenizer))
        else:
            yield from self._loading_lines(tokenizer=tokenizer)

    def _loading_lines(self, *, tokenizer: bool) -> Iterator[str]:
        yield f"config = Config.from_directory({str(self.recipe.path)!a})"
        if self.recipe.vision:
            yield call_text("vision_model = Model.from_config", "config", component="vision")
            yield call_text("vision_model.load", device=self._first_card)

        if layers := self.recipe.options.get("cpu_moe"):
            yield f"config.infer_params.moe_cpu_offload = {layers!a}"

        def cache_line(adapter: ExLlamaV3Adapter, prefix: str) -> str:
            arguments = [f"{prefix}model", *(["layer_type=CacheLayer_quant"] if adapter.recipe.cache != "fp16" else [])]
            return call_text(f"{prefix}cache = Cache", *arguments, **adapter._plain_cache_kwargs())

        if "mtp" in self.recipe.options:
            yield call_text("draft_model = Model.from_config", "config", component="mtp")
            yield cache_line(self._of_prediction_head, "draft_")
            yield call_text("draft_model.load", device=self._first_card)

        def model_lines(adapter: ExLlamaV3Adapter, prefix: str) -> Iterator[str]:
            yield f"{prefix}model = Model.from_config({prefix}config)"
            yield cache_line(adapter, prefix)
            yield call_text(f"{prefix}model.load", **adapter.load_kwargs())

        if isinstance(self.draft, ExLlamaV3Adapter):
            yield f"draft_config = Config.from_directory({str(self.draft.recipe.path)!a})"
            yield from model_lines(self.draft, "draft_")
        yield from model_lines(self, "")
        if tokenizer:
            yield "tokenizer = Tokenizer.from_config(config)"

    @property
    def _first_card(self) -> str:
        return f"cuda:{self.recipe.first_card}"

    @property
    def _of_prediction_head(self) -> ExLlamaV3Adapter:
        """For its cache, whose type a host may choose."""
        return ExLlamaV3Adapter(replace(self.recipe, cache=str(self.recipe.options["mtp"])))

    def _plain_cache_kwargs(self) -> dict[str, Any]:
        recipe = self.recipe
        kwargs: dict[str, Any] = {"max_num_tokens": recipe.cache_tokens or recipe.batch * recipe.context}
        if recipe.cache != "fp16":
            bits = [int(word[1:]) for word in recipe.cache.split("_")]
            kwargs |= {"k_bits": bits[0], "v_bits": bits[-1]}
        return kwargs | {key: recipe.options[name] for name, key in _STATE_OPTIONS.items() if name in recipe.options}

    def _build(self, component: str) -> Any:
        exllamav3 = _import()
        try:
            config = exllamav3.Config.from_directory(str(self.recipe.path))
            self.configure(config)
            self._loading.append(exllamav3.Model.from_config(config, component=component))
        except (ValueError, AssertionError, KeyError, TypeError, FileNotFoundError) as error:
            raise AutosplitError(f"ExLlamaV3 cannot read this model: {error}") from None
        return self._loading[-1]


def _on_own_card(context: dict[str, Any], function: Callable[[int], Any]) -> Any:
    """A tensor-parallel worker calls it with its own state."""
    return function(context["device"])


def _stop_workers_of_failed_loads() -> None:
    """`unload` passes over a model that did not finish loading, whose workers would keep their cards for good."""
    at_exit = getattr(sys.modules.get("exllamav3.model.model_tp"), "cleanupper", None)
    for stop in list(getattr(at_exit, "atexit_fns", ())):
        if not getattr(getattr(stop, "__self__", None), "loaded_tp", True):
            stop()


def _import() -> Any:
    return importlib.import_module("exllamav3")
