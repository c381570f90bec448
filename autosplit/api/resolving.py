"""`resolve_split`: from what a user typed into a wrapper's split option to numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autosplit.api.origin import log
from autosplit.api.planning import check, fitting_plan, miss_without_map
from autosplit.api.request import read_request
from autosplit.api.result import DoesNotFit
from autosplit.common.errors import AutosplitError
from autosplit.common.split_words import is_blank, profile_in, word_in
from autosplit.loaders import loader_named
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.split_text import Given, parse_split
from autosplit.options import Options, PathLike, check_keywords

if TYPE_CHECKING:
    from typing_extensions import Unpack


def resolve_split(value: Given | None, model: PathLike | None = None, **options: Unpack[Options]) -> str | None:
    """The text for the loader's `--gpu-split`, from "auto", "profile:NAME" or numbers. None if `value` is blank.

    Numbers are only respelled. With a model they are also checked, and a miss is logged.
    """
    check_keywords(options)
    if value is None or is_blank(value):
        return None
    if (word := word_in(value)) is None:
        return _checked(value, model, options)
    if (profile := profile_in(word)) is not None:
        options["profile"] = profile
    request = read_request(model, options)
    plan = fitting_plan(request, whole_plan=False)  # the caller could not learn of another context
    if miss := miss_without_map(request, plan):
        raise AutosplitError(miss)
    for warning in plan.warnings:
        log().warning(warning)
    return plan.split


def _checked(numbers: Given, model: PathLike | None, options: Options) -> str:
    name = options.get("loader")
    shares = loader_named(name).split.kind is SplitKind.SHARES if name else str(model).endswith(".gguf")
    text = parse_split(numbers, None, shares=shares).text
    if model is not None:
        options.pop("only_gpu", None)  # it is for `auto`, and numbers name their cards themselves
        try:
            if not (verdict := check(model, text, **options)).fits:
                log().warning("With the split %s, %s", text, DoesNotFit(verdict))
        except AutosplitError as error:
            log().warning("The split %s could not be checked: %s", text, error)
    return text
