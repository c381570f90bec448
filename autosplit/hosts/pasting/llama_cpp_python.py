"""llama-cpp-python, as of 0.3.38. Its server's flags have the names of the keywords of its class `Llama`."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping
from typing import Any

from autosplit.api.hosted import Hosted
from autosplit.api.result import Plan
from autosplit.common.errors import Unsupported
from autosplit.hosts.pasting import LLAMA_CPP_PYTHON, weights
from autosplit.hosts.pasting.built_in_llama import BuiltInLlama, without_prompt_cache
from autosplit.hosts.pasting.host import Spelling
from autosplit.loaders.llama_cpp.cache_types import ggml_types
from autosplit.loaders.llama_cpp.settings import HostBuild
from autosplit.loaders.software import Software
from autosplit.options import Options, flag_of, value_of
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.gguf import TYPES

_BUILD = HostBuild(reserves_all_logits=True, takes_overrides=False)


class LlamaCppPython(BuiltInLlama):
    name = title = LLAMA_CPP_PYTHON

    def refusals(self, options: Options) -> Iterator[str]:
        yield from super().refusals(options)
        for name in ("cpu_moe", "override_tensor"):
            if value_of(options, name):
                yield (
                    f"llama-cpp-python has no setting like {flag_of(name)}, and keeps only whole layers in system "
                    "RAM. Use --gpu-layers auto, or --for llama-server."
                )

    def with_own_settings(self, model: ModelSpec, options: Options, software: Software) -> tuple[Options, Hosted]:
        # A cpu_moe of 0 keeps --gpu-layers auto from moving experts. Its server has no flag to turn swa_full off.
        return {**options, "cpu_moe": 0}, without_prompt_cache(software, build=_BUILD, swa_full=True)

    def spell(self, plan: Plan) -> Spelling:
        if plan.cpu_moe or plan.override_tensor:  # what `auto` came to when a profile was saved
            raise Unsupported(
                "The profile keeps parts of layers in system RAM, which llama-cpp-python cannot. "
                "Plan the model without --profile, or use --for llama-server."
            )
        headers, keywords = plan._origin.model.headers, _keywords(plan)
        program = ["python", "-m", "llama_cpp.server"]
        spelling = Spelling(plan._origin.machine.platform, program, list(_flags(keywords)), dict(plan.env))
        repository = weights.repository(headers)
        if repository and headers.revision == "main" and len(headers.files) == 1:  # its server downloads no other
            pattern = glob.escape(weights.first_file(headers))
            spelling.model = ["--hf_model_repo_id", repository, "--model", pattern]
            call, keywords = "Llama.from_pretrained", {"repo_id": repository, "filename": pattern} | keywords
        else:
            path = str(weights.local_path(headers, spelling.model_notes))
            spelling.model = ["--model", path]
            call, keywords = "Llama", {"model_path": path} | keywords
        spelling.python = "\n".join(_program(call, keywords, plan.env))
        return spelling


def _keywords(plan: Plan) -> dict[str, Any]:
    keywords: dict[str, Any] = {
        "n_gpu_layers": plan.gpu_layers,
        "tensor_split": [int(share) for share in plan._origin.recipe.split],
        "n_ctx": plan.context,
        "n_batch": plan.chunk,  # it caps the ubatch
        "n_ubatch": plan.chunk,
        "flash_attn": "flash" in plan._origin.recipe.kernels,
        "logits_all": False,  # or its server computes the logits of every token, and keeps them all
    }
    if plan.cache != "fp16":
        keywords["type_k"], keywords["type_v"] = (TYPES[name].number for name in ggml_types(plan.cache))
    return keywords


def _flags(keywords: Mapping[str, Any]) -> Iterator[str]:
    for name, value in keywords.items():
        yield f"--{name}"
        if isinstance(value, list):  # with spaces between, since it rejects commas
            yield from map(str, value)
        else:
            yield str(value).lower()


def _program(call: str, keywords: Mapping[str, Any], variables: Mapping[str, str]) -> Iterator[str]:
    if variables:
        yield from ("import os", "", f"os.environ.update({dict(variables)!a})", "")
    yield from ("from llama_cpp import Llama", "", f"llm = {call}(")
    yield from (f"    {name}={value!a}," for name, value in keywords.items())
    yield ")"


HOST = LlamaCppPython
