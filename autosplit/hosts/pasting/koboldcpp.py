"""KoboldCpp, as of 1.115. Its flags are in koboldcpp.py, and what it makes of them is in gpttype_load_model."""

from __future__ import annotations

from collections.abc import Iterator

from autosplit.api.hosted import Hosted
from autosplit.api.result import Plan
from autosplit.common.text import listed
from autosplit.hosts.pasting import KOBOLDCPP, weights
from autosplit.hosts.pasting.built_in_llama import INSTEAD, BuiltInLlama, without_prompt_cache
from autosplit.hosts.pasting.host import Spelling
from autosplit.loaders.llama_cpp import INFO
from autosplit.loaders.llama_cpp.overrides import NO_PIPELINING
from autosplit.loaders.llama_cpp.settings import HostBuild
from autosplit.loaders.software import Software
from autosplit.options import Options, value_of
from autosplit.profiler.model.spec import ModelSpec

# The cells are its extra_context_handle_fragmentation.
_BUILD = HostBuild(reserves_all_logits=True, extra_cells=128, loads_prediction_layers=True)
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 256, 262_144
_BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_CACHES = {"fp16": "f16", "bf16": "bf16", "q8_0": "q8_0", "q5_1": "q5_1", "q4_0": "q4_0"}
_NO_PIPELINING = "--nopipelineparallel"


class KoboldCpp(BuiltInLlama):
    name, title, longest_context = KOBOLDCPP, "KoboldCpp", _LONGEST_CONTEXT

    def refusals(self, options: Options) -> Iterator[str]:
        yield from super().refusals(options)
        context, cache = value_of(options, "context"), INFO.cache_named(str(value_of(options, "cache") or "fp16"))
        if context and not _SHORTEST_CONTEXT <= context <= _LONGEST_CONTEXT:
            yield (
                f"KoboldCpp takes a context of {_SHORTEST_CONTEXT} to {_LONGEST_CONTEXT:,} tokens. "
                f"Change --context, or {INSTEAD}."
            )
        if value_of(options, "chunk") not in (None, *_BATCH_SIZES):
            yield "KoboldCpp's batch size is a power of two from 16 to 4096. Give --chunk one of those."
        if cache not in _CACHES:
            yield f"KoboldCpp has no {cache} cache. Use --cache {listed(_CACHES, last='or')}."
        if "=CUDA_Host" in (options.get("override_tensor") or ""):
            yield "KoboldCpp skips a tensor override that ends in =CUDA_Host. Write =CPU."

    def with_own_settings(self, model: ModelSpec, options: Options, software: Software) -> tuple[Options, Hosted]:
        shifts = not model.window  # it turns its context shift off for a model with sliding layers
        return options, without_prompt_cache(software, build=_BUILD, context_shift=shifts)

    def spell(self, plan: Plan) -> Spelling:
        machine, headers = plan._origin.machine, plan._origin.model.headers
        flags = ["--usecuda", "all", "--gpulayers", str(plan.gpu_layers), "--tensor_split", *str(plan.split).split(",")]
        flags += ["--contextsize", str(plan.context), "--batchsize", str(plan.chunk)]
        if plan.cache != "fp16":
            flags += ["--quantkv", _CACHES[plan.cache]]
        if "flash" not in plan._origin.recipe.kernels:
            flags.append("--noflashattention")
        if NO_PIPELINING in plan.flags:
            flags.append(_NO_PIPELINING)
        if plan.override_tensor:
            flags += ["--overridetensors", plan.override_tensor]
        if plan.cpu_moe:
            flags += ["--moecpu", str(plan.cpu_moe)]
        spelling = Spelling(machine.platform, ["koboldcpp"], flags, dict(plan.env))
        if weights.repository(headers):  # it downloads an address, with the other parts of the model
            spelling.model = ["--model", weights.address(headers)]
        else:
            spelling.model = ["--model", str(weights.local_path(headers, spelling.model_notes))]
        if machine.cards_differ and "CUDA_VISIBLE_DEVICES" not in plan.env:
            spelling.warnings.append("KoboldCpp numbers the cards as nvidia-smi does. List --gpus in that order.")
        return spelling

    def reworded(self, warning: str) -> str | None:
        return super().reworded(warning.replace(f"-ot {NO_PIPELINING}", _NO_PIPELINING))


HOST = KoboldCpp
