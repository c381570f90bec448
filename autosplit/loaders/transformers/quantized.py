"""Which matrices transformers takes for quantized. It goes by quantization_config alone, and not by the files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from autosplit.loaders.hf.matmul import MARLIN_COLUMN_STEP
from autosplit.loaders.hf.model import HfModel
from autosplit.profiler.model.modules import Module

_POSITION_TABLE = re.compile(r"pos(ition)?_embed")  # an nn.Embedding, which no quantizer replaces
_BEYOND_WILDCARDS = re.compile(r"[][\\(){}|+?^$]")


def misread_matrices(model: HfModel) -> Iterator[str]:
    """The unquantized matrices for which it would build a quantized module, and then fail or find no weights."""
    config = model.spec.declared.quantization or {}
    in_layers = [module for layer in model.spec.layers for module in layer.modules.values() if _is_linear(module)]
    if model.spec.format == "gptq":
        # GPTQQuantizer.convert_model in optimum, which ignores the `dynamic` that GPTQModel writes.
        groups = config.get("modules_in_block_to_quantize")
        endings = tuple(name for group in groups for name in _texts(group)) if isinstance(groups, list) else ("",)
        yield from (model.name_of(module) for module in in_layers if module.name.endswith(endings))
        return
    # replace_with_awq_linear also converts the towers. That does no harm to text, unless the kernel refuses a width.
    in_towers = [module for module in model.towers if _is_linear(module) and module.outputs % MARLIN_COLUMN_STEP]
    patterns = _texts(config.get("modules_to_not_convert"))
    for name in map(model.name_of, [*in_layers, *in_towers]):
        if not any(_may_match(pattern, name) for pattern in patterns):
            yield name


def _is_linear(module: Module) -> bool:
    """Routers have a class of their own."""
    return module.format == "unquantized" and module.role != "router" and not _POSITION_TABLE.search(module.name)


def _texts(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _may_match(pattern: str, name: str) -> bool:
    """should_convert_module matches a name's end, or its start by a regular expression.

    We do not run an expression from a model's files, so one with more than `.*` in it counts as a match.
    """
    wildcards = pattern.replace(".*", "*").replace("\\.", ".")
    return name.endswith(pattern) or bool(_BEYOND_WILDCARDS.search(wildcards)) or fnmatchcase(name, f"{wildcards}*")
