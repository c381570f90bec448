"""Validation of the files that users keep and edit. Import this on demand, because pydantic is slow to load."""

from __future__ import annotations

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from autosplit.common.errors import AutosplitError


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)  # a misspelt key must not pass silently


Parsed = TypeVar("Parsed", bound=Document)


def validate(kind: type[Parsed], content: dict[str, Any], source: object, fix: str) -> Parsed:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        if first["type"] == "extra_forbidden":
            problem = "this key is not known"
        elif first["type"] == "missing":
            problem = "this key is missing"
        else:
            problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise AutosplitError(f"{source}, at {where or 'the top level'}: {problem}. {fix}") from None
