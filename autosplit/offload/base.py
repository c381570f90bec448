"""What an engine is asked, and what it answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from autosplit.hardware.machine import Card

Choices = Mapping[str, Any]  # the engine's own options, as the user gave them


@dataclass(frozen=True)
class Candidate:
    """One way to set the engine up."""

    settings: dict[str, Any]
    lines: list[str]  # to paste
    gpu_bytes: int  # without CUDA's own
    pinned_bytes: int = 0
    host_bytes: int = 0  # pinned or not
    sizes: dict[str, int] = field(default_factory=dict)  # the items worth showing
    gpu_limit: int | None = None  # where the engine keeps to less than is free


class Engine(ABC):
    title: ClassVar[str]
    options: ClassVar[tuple[str, ...]]
    name: str  # the model's

    @abstractmethod
    def __init__(self, model: str, revision: str | None) -> None: ...

    @abstractmethod
    def candidates(self, choices: Choices, card: Card) -> Iterator[Candidate]:
        """The best first."""

    @abstractmethod
    def alternatives(self, choices: Choices) -> Iterator[tuple[str, Choices]]:
        """Other choices that might fit, the least costly first. A value of None drops the user's choice."""

    @abstractmethod
    def assumptions(self, choices: Choices) -> list[str]: ...

    def advice_on_pinning(self) -> list[str]:
        return []
