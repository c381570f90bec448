"""ExLlama's flags, and what the user has to know beyond them."""

from __future__ import annotations

from collections.abc import Iterator

from autosplit.common.text import listed
from autosplit.loaders.contract.loader import Launch
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.exllama import INFO
from autosplit.profiler.model.spec import ModelSpec


def launch(settings: Settings, split: str) -> Launch:
    kernel_flags = ["--flash_attn"] if settings.flash_attn else []  # ExLlama uses it only on request
    return Launch(settings, ["--gpu_split", split, "--length", str(settings.context)], kernel_flags)


def warnings(model: ModelSpec, settings: Settings, *, hosted: bool) -> Iterator[str]:
    if settings.flash_attn:
        yield (
            "flash-attn saves no memory in ExLlama, where it serves only a chat's first chunk. It also stops "
            "ExLlama from shortening the first chunk of later prompts, which can then need more than this plan."
        )
    matrices = model.layers[0].matrices
    if settings.chunk != INFO.default_chunk and not hosted:
        yield (
            f"ExLlama has no flag for the chunk size: set config.max_input_len = {settings.chunk} "
            f"and config.max_attention_size = {settings.chunk**2}."
        )
    if settings.batch > 1 and not hosted:
        yield f"ExLlama has no flag for the batch: make the cache with batch_size={settings.batch}."
        if any(matrix.has_row_order for matrix in matrices) and settings.context > settings.chunk:
            yield "With a batch, long prompts overrun a buffer in ExLlama's PyPI package. Use its repository."
    # Old GPTQ files have biases that are all zero, which do no harm.
    needs_biases = model.declared.attention_bias or model.architecture.startswith("Qwen2")
    if needs_biases and any("bias" in matrix.parts for matrix in matrices):
        yield "ExLlama drops this model's biases, so its output will be wrong. Use --loader exllamav2."
    # The PyPI package reads these keys from config.json with no default.
    required = ("bos_token_id", "eos_token_id", "pad_token_id")
    problems = [f"has no {key}" for key in required if key not in model.headers.config]
    if len(model.headers.files) > 1:
        problems.append("comes in several files")
    if problems:
        yield f"This model {listed(problems)}: ExLlama's repository version loads it, its PyPI package doesn't."
