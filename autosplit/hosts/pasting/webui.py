"""text-generation-webui, with an ExLlama or with the llama-server that comes with it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from autosplit.api.hosted import Hosted
from autosplit.api.request import Request
from autosplit.api.result import Plan
from autosplit.common.errors import Unsupported
from autosplit.hosts import recognition
from autosplit.hosts.hook.llama_arguments import Given, argument_of, in_words, words_of
from autosplit.hosts.hook.webui_loads import SEQUENCES, STATE_SLOTS
from autosplit.hosts.pasting import WEBUI, weights
from autosplit.hosts.pasting.host import Host, Spelling, hosted_with, variables_of
from autosplit.hosts.pasting.llama_server import companions_without_files
from autosplit.hosts.webui_values import EXLLAMA_CHUNK, EXLLAMAS, kernel_switches
from autosplit.loaders import is_hf_variant, loader_named
from autosplit.loaders.exllamav3.families import family_for
from autosplit.loaders.llama_cpp.cache_types import USUAL as _OWN_LLAMA_CACHES
from autosplit.loaders.llama_cpp.settings import HostBuild
from autosplit.loaders.software import Software, version_of
from autosplit.options import Options, flag_of, value_of
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.headers import Headers

_DOWNLOAD = ["python", "download-model.py"]
_PINNED_EXLLAMAV3 = "0.0.30"  # in v4.7.3. Later ones pin up to 0.0.34, which needs the same memory as far as we know
# Its llama.cpp is of 31 May 2026, and so lacks that project's pull requests 23861 and 23907.
_BUILD = HostBuild(reserves_all_logits=True, loads_prediction_layers=True, converts_cache_in_pool=True)
_USUAL_BATCH = 1024  # its --batch-size, which caps the ubatch
_OWN_FLAGS = {"N_GPU_LAYERS": "--gpu-layers", "TENSOR_SPLIT": "--tensor-split", "CTX_SIZE": "--ctx-size"}
_OWN_FLAGS |= {"UBATCH": "--ubatch-size", "N_PARALLEL": "--parallel", "SPLIT_MODE": "--split-mode"}
_UNDER_RUN = "start it as `autosplit run -- python server.py --gpu-split auto`"
_DROPPED = {"exllama": "at the end of 2023", "exllamav2": "in v4.0"}


class WebUI(Host):
    name, title, loaders = WEBUI, recognition.WEBUI, ("llama.cpp", "exllamav3", "exllamav2", "exllama")

    def wrong_loader(self, loader: str) -> str:
        if loader not in ("transformers", "AutoGPTQ"):
            return super().wrong_loader(loader)
        return (
            f"A plan for {loader} is a device map, which the web UI's flags cannot hold. "
            f"Leave --loader out, or {_UNDER_RUN}."
        )

    def wrong_format(self, model: ModelSpec) -> str:
        return (
            f"The web UI's flags cannot hold a plan for {model.name} ({model.format_label}), "
            f"which takes a device map. Instead, {_UNDER_RUN}."
        )

    def refusals(self, options: Options) -> Iterator[str]:
        info = loader_named(str(options["loader"]))
        if info.name not in EXLLAMAS:
            yield from _llama_refusals(options)
            return
        if options.get("draft"):
            yield f"The web UI has no flag for a draft's split. Leave --draft out, or {_UNDER_RUN}."
        if options.get("vision") and info.name != "exllamav3":
            yield f"The web UI loads no vision tower with {info.title}. Leave --vision out."
        usual = {"batch": 1, "chunk": EXLLAMA_CHUNK, "cache_tokens": None, "cpu_moe": 0, "mtp": False}
        other_host = ", or use --for tabbyapi" if info.name == "exllamav3" else ""
        for name, value in usual.items():
            if value_of(options, name) not in (None, value):
                yield f"The web UI has no setting like {flag_of(name)} for {info.title}. Leave it out{other_host}."

    def with_own_settings(self, model: ModelSpec, options: Options, software: Software) -> tuple[Options, Hosted]:
        info = loader_named(str(options["loader"]))
        if info.name == "llama.cpp":
            return options, hosted_with(software, {"build": _BUILD})
        if info.name != "exllamav3":
            return options, hosted_with(software, {})
        if not software.release(info.package):
            _check_pinned_release(model)
            releases = {**software.releases, info.package: _PINNED_EXLLAMAV3}
            software = replace(software, releases=releases, assumed=software.assumed | {info.package})
        if model.has_vision and not is_hf_variant(options["loader"]):  # it always loads the tower
            options = {**options, "vision": True}
        return options, hosted_with(software, {"sequences": SEQUENCES, "state_slots": STATE_SLOTS})

    def check(self, request: Request) -> None:
        is_asked = any(member.loader.basis == "asked" for member in request.planner.deployment.with_own_split)
        if is_asked and not request.options.get("llama_cpp"):
            raise Unsupported(
                "This plan takes asking llama.cpp, and the web UI has another one than that on PATH. "
                f"Name its own llama-server with --llama-cpp, or {_UNDER_RUN}."
            )

    def spell(self, plan: Plan) -> Spelling:
        spelling = Spelling(plan._origin.machine.platform, ["python", "server.py"], [], variables_of(plan))
        spelling.model = _model_words(plan._origin.model.headers, spelling)
        if plan.loader == "llama.cpp":
            _add_llama_flags(plan, spelling)
        else:
            spelling.flags = _exllama_flags(plan)
        if plan.loader == "exllamav2" and value_of(plan._origin.options, "peer_fix"):
            spelling.warnings.append("The web UI's flags cannot carry the peer fix. `autosplit run` applies it.")
        if plan.loader in _DROPPED:
            title = loader_named(plan.loader).title
            spelling.warnings.append(
                f"These flags need a web UI that still has {title}. It dropped that {_DROPPED[plan.loader]}."
            )
        return spelling


def _check_pinned_release(model: ModelSpec) -> None:
    """A model that no release can be planned for is left to the loader's own message."""

    def is_planned_for(release: str) -> bool:
        try:
            family_for(model, version_of(release))
        except Unsupported:
            return False
        return True

    newest = loader_named("exllamav3").checked_releases[0]
    if is_planned_for(newest) and not is_planned_for(_PINNED_EXLLAMAV3):
        raise Unsupported(
            f"The web UI comes with ExLlamaV3 0.0.x, for which autosplit cannot plan {model.name}. Use --for tabbyapi. "
            f"If your web UI has a later release, say so with --python, or as in --assume exllamav3={newest}."
        )


def _llama_refusals(options: Options) -> Iterator[str]:
    cache = loader_named("llama.cpp").cache_named(str(value_of(options, "cache") or "fp16"))
    if "f8_e4m3" in cache:
        yield "The web UI's llama.cpp has no FP8 cache. Use --cache q8_0, or --for llama-server."
    if cache != "fp16" and value_of(options, "tensor_parallel"):
        yield (
            "autosplit plans tensor parallelism in the web UI's llama.cpp only with an FP16 cache. "
            "Leave --cache out, or use --for llama-server."
        )


def _exllama_flags(plan: Plan) -> list[str]:
    if plan.vision and (card := plan._origin.recipe.first_card) != 0:
        raise Unsupported(
            f"The web UI puts the vision tower on GPU 0, and this plan starts at GPU {card}. "
            f"Add --strategy spread, leave GPU 0 out of --gpus or CUDA_VISIBLE_DEVICES, or {_UNDER_RUN}."
        )
    loader = EXLLAMAS[plan.loader]
    if is_hf_variant(plan._origin.options.get("loader")):
        loader += "_HF"
    context_flag, cache_flag = loader_named(plan.loader).webui_flags or ("", "")
    # It sizes the cache by the context, and some splits hold only with a longer cache.
    tokens = plan.cache_tokens if plan._origin.has_longer_cache else plan.context
    flags = ["--loader", loader, "--gpu-split", str(plan.split), context_flag, str(tokens)]
    if plan.cache != "fp16":
        flags += [cache_flag, plan.cache]
    if plan.tensor_parallel:
        flags += ["--enable_tp", "--tp-backend", "native"]
    if plan.loader == "exllamav2":
        flags += [f"--{name}" for name, is_on in kernel_switches(plan).items() if is_on]
    return flags


def _add_llama_flags(plan: Plan, spelling: Spelling) -> None:
    """What it has no flag for goes into --extra-flags, which it puts last on llama-server's command line."""
    given, flags = Given(in_words(plan.flags)), ["--loader", "llama.cpp"]
    spelled = {*_OWN_FLAGS, "BATCH", "MMPROJ", "MMPROJ_URL", "MMPROJ_DEVICE"}
    for name, flag in _OWN_FLAGS.items():
        if name in given:
            flags += [flag, given[name]]
    if (plan.chunk or 0) > _USUAL_BATCH:
        flags += ["--batch-size", str(plan.chunk)]
    if plan.cache in _OWN_LLAMA_CACHES:
        flags += ["--cache-type", plan.cache]
        spelled |= {"CACHE_TYPE_K", "CACHE_TYPE_V"}
    if given["FLASH_ATTN"] == "on":  # it always asks for that
        spelled.add("FLASH_ATTN")
    if plan.mtp:
        flags += ["--spec-type", "draft-mtp"]
        spelled.add("SPEC_TYPE")
    elif plan._origin.model.prediction_layers:  # or it turns MTP on by itself
        flags += ["--spec-type", "none"]
    if plan.vision:
        flags += ["--mmproj", given.get("MMPROJ") or _downloaded_projector(given["MMPROJ_URL"], spelling)]
        spelling.env["MTMD_BACKEND_DEVICE"] = given["MMPROJ_DEVICE"]  # its llama-server has no -mmdev yet
    # In their long names, since argparse would take a value that starts with -hfd for its own -h.
    extra = [argument_of(each.name, each.value) for each in given.arguments if each.name not in spelled]
    if extra:
        flags += ["--extra-flags", shlex.join(words_of(extra))]
    spelling.flags = flags
    spelling.warnings += companions_without_files(plan)


def _downloaded_projector(address: str, spelling: Spelling) -> str:
    """It gets a folder of its own, because the projectors of most repositories have the same name."""
    owner, name, *_, file = address.removeprefix("https://huggingface.co/").split("/")
    folder = f"user_data/mmproj/{owner}_{name}"
    spelling.downloads.append([*_DOWNLOAD, address, "--output", folder])
    return f"{folder}/{file}"


def _model_words(headers: Headers, spelling: Spelling) -> list[str]:
    """Adds the downloads to `spelling`, or a note on the placeholder."""
    repository, revision = weights.repository(headers), str(headers.revision)
    # Its downloader takes no folder of a repository, and no branch with a slash.
    if repository is None or headers.hub_folder or not re.fullmatch(r"[\w.-]+", revision, re.ASCII):
        path = weights.local_path(headers, spelling.model_notes)
        return ["--model-dir", str(path.parent), "--model", weights.not_like_a_flag(path.name)]
    download, name = [*_DOWNLOAD, repository], repository.replace("/", "_")
    if revision != "main":
        download, name = [*download, "--branch", revision], f"{name}_{revision}"
    if weights.first_file(headers).lower().endswith(".gguf"):
        spelling.downloads += [[*download, f"--specific-file={file}"] for file in headers.files]
        name = PurePosixPath(weights.first_file(headers)).name
    else:
        spelling.downloads.append(download)
    return ["--model", weights.not_like_a_flag(name)]


HOST = WebUI
