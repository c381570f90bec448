"""TabbyAPI. Its flags are the keys of its config.yml, with dashes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import PurePath, PurePosixPath
from typing import Any

from autosplit.api.hosted import Hosted
from autosplit.api.result import Plan
from autosplit.common.errors import Unsupported
from autosplit.common.text import one_line
from autosplit.hardware.generations import AMPERE
from autosplit.hosts.hook.tabby import SEQUENCES
from autosplit.hosts.pasting import TABBYAPI, weights
from autosplit.hosts.pasting.host import Host, Spelling, hosted_with, variables_of
from autosplit.hosts.recognition import TABBY
from autosplit.hosts.tabby_values import NAMED_CACHES, draft_values, model_values
from autosplit.loaders import is_hf_variant
from autosplit.loaders.exllamav3 import INFO, cache_bits
from autosplit.loaders.software import Software
from autosplit.options import Options, value_of
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.headers import Headers

_PROGRAM = ["python", "main.py"]
_OLDEST_RELEASE = (1, 4, 1)  # of ExLlamaV3, that ExllamaV3Container.create accepts


class TabbyApi(Host):
    name, title, loaders = TABBYAPI, TABBY, ("exllamav3",)
    split_separator = " "

    def refusals(self, options: Options) -> Iterator[str]:
        if is_hf_variant(options.get("loader")):
            yield "Only text-generation-webui has the _HF loaders. Use --loader exllamav3."

    def wrong_format(self, model: ModelSpec) -> str:
        if model.format not in ("exl2", "gptq"):
            return super().wrong_format(model)
        return (
            f"TabbyAPI cannot load {model.name} ({model.format_label}): it dropped ExLlamaV2 in July 2026. "
            "Use an EXL3 quantization of the model, or --for webui."
        )

    def with_own_settings(self, model: ModelSpec, options: Options, software: Software) -> tuple[Options, Hosted]:
        if (software.version(INFO.package) or _OLDEST_RELEASE) < _OLDEST_RELEASE:
            raise Unsupported(
                f"TabbyAPI needs ExLlamaV3 1.4.1 or later, and this is {software.describe(INFO.package)}. "
                "Give TabbyAPI's own interpreter with --python."
            )
        settings: dict[str, Any] = {"sequences": SEQUENCES}
        # TabbyAPI loads a draft with ExLlamaV3's default chunk, whatever chunk_size says.
        draft: dict[str, Any] = {"chunk": max(value_of(options, "chunk") or 0, INFO.default_chunk)}
        cache = INFO.cache_named(str(value_of(options, "cache") or "fp16"))
        if cache not in NAMED_CACHES:
            draft["cache"] = _draft_cache(cache)
            if options.get("mtp"):
                settings["mtp_cache"] = draft["cache"]
        return options, hosted_with(software, settings, draft)

    def spell(self, plan: Plan) -> Spelling:
        origin = plan._origin
        for index, (card, number) in enumerate(zip(origin.machine.cards, origin.recipe.split, strict=False)):
            if number and card.capability and card.capability < AMPERE:
                raise Unsupported(
                    f"TabbyAPI refuses cards before Ampere, and the plan uses GPU {index} ({card.name}). "
                    "Leave that card out of --gpus or CUDA_VISIBLE_DEVICES."
                )
        spelling = Spelling(origin.machine.platform, _PROGRAM, [], variables_of(plan))
        folder, values = _folder(origin.model.headers, spelling, "model"), model_values(plan)
        if plan.batch > SEQUENCES:
            values["max_batch_size"] = plan.batch
        draft_folder = _folder(origin.draft.headers, spelling, "draft") if origin.draft else None
        drafting = draft_values(plan, draft_folder, _draft_cache(plan.cache))
        memory = {"cuda_malloc_async": False}  # plans are for PyTorch's own allocator
        place = {"model_dir": str(folder.parent), "model_name": folder.name}
        sections = {"model": place | values, "draft_model": drafting, "memory": memory}
        spelling.sections = {name: section for name, section in sections.items() if section}
        spelling.model, spelling.flags = list(_flags(place)), list(_flags(values | drafting | memory))
        if (path := origin.model.headers.path) and (own_file := path / "tabby_config.yml").exists():
            spelling.warnings.append(
                f"{one_line(own_file)} outranks these settings. Take its split, sizes and draft out, or remove it."
            )
        return spelling


def _draft_cache(cache: str) -> str:
    """draft_cache_mode takes only the named types. This is the smallest that has as many bits as `cache`."""
    return next(name for name in NAMED_CACHES if min(cache_bits(name)) >= max(cache_bits(cache)))


def _folder(headers: Headers, spelling: Spelling, what: str) -> PurePath:
    """Adds the download to `spelling`, or a note on the placeholder."""
    repository = weights.repository(headers)
    if repository is None or headers.hub_folder:  # its downloader takes only a whole repository
        return weights.local_path(headers, spelling.warnings if what == "draft" else spelling.model_notes, what)
    name, branch = repository.partition("/")[2], []
    if headers.revision != "main":
        name, branch = f"{name}-{headers.revision}".replace("/", "-"), ["--revision", str(headers.revision)]
    spelling.downloads.append([*_PROGRAM, "download", repository, *branch, "--folder-name", name])
    return PurePosixPath("models", name)


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        yield "--" + key.replace("_", "-")
        if isinstance(value, list):  # with spaces between, since it rejects commas
            yield from map(str, value)
        elif isinstance(value, bool):
            yield "true" if value else "false"
        else:
            yield weights.not_like_a_flag(str(value))


HOST = TabbyApi
