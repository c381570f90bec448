"""The interface of an offloading engine."""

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
    lines: list[str]  # commands or code for the user to paste
    gpu_bytes: int  # not counting the CUDA context
    pinned_bytes: int = 0  # page-locked system RAM
    ram_bytes: int = 0  # all system RAM, including the pinned part
    sizes: dict[str, int] = field(default_factory=dict)  # the breakdown that the report shows
    gpu_limit: int | None = None  # the engine's own cap on GPU memory, if it has one


class Engine(ABC):
    title: ClassVar[str]
    options: ClassVar[tuple[str, ...]]
    name: str  # the model's name

    @abstractmethod
    def __init__(self, model: str, revision: str | None) -> None: ...

    @abstractmethod
    def candidates(self, choices: Choices, card: Card) -> Iterator[Candidate]:
        """Yield the setups that `choices` allow, the best first."""

    @abstractmethod
    def alternatives(self, choices: Choices) -> Iterator[tuple[str, Choices]]:
        """Yield changes to `choices` that might fit, each with a description, the smallest sacrifice first.

        A value of None removes the user's choice.
        """

    @abstractmethod
    def assumptions(self, choices: Choices) -> list[str]: ...

    def advice_on_pinning(self) -> list[str]:
        return []
