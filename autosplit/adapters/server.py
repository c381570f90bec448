"""What `verify` needs to know about a loader that is an HTTP server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

LOOPBACK = "127.0.0.1"


class RequestFailed(Exception):
    """The message is the server's own words, where it gave any."""


class Failure(NamedTuple):
    words: str  # the server's own
    out_of_memory: bool = False
    card: int | None = None  # the one that ran out


class Server(ABC):
    variable_prefix: ClassVar[str]  # of the variables that configure it, which would change what is tried
    command: list[str]  # has it listen on LOOPBACK, on a port of its own choice
    env: dict[str, str]

    @abstractmethod
    def port_in(self, log: str) -> int | None:
        """Its port, once it listens."""

    @abstractmethod
    def is_ready(self, port: int) -> bool:
        """Whether the model is loaded."""

    @abstractmethod
    def fill_context(self, port: int) -> None:
        """Has it read a prompt that fills each sequence's context, and answer. Raises RequestFailed."""

    @abstractmethod
    def free_at_start(self, log: str) -> dict[int, int]:
        """The bytes that it found free on each card, with CUDA started and nothing loaded."""

    @abstractmethod
    def fault_in(self, log: str) -> Failure | None:
        """A lack of GPU memory, or a part of the plan that it left out, even if it found a way to go on."""

    @abstractmethod
    def last_words(self, log: str) -> str:
        """Why it ended."""
