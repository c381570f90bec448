"""What every adapter does, and the parts that are the same for all."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from autosplit.adapters import cuda
from autosplit.adapters.recipe import Recipe
from autosplit.errors import AutosplitError
from autosplit.progress import Progress

log = logging.getLogger("autosplit")


class Adapter(ABC):
    """The methods that import the loader need `require` to have passed."""

    config_class: ClassVar[str]
    install_command: ClassVar[str]
    tokenizer_files: ClassVar[tuple[str, ...]]

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def is_installed(self) -> bool:
        """Without importing it, which can start CUDA before the plan's variables are set."""

    @abstractmethod
    def config_values(self) -> dict[str, Any]:
        """Every attribute of the loader's config that the split depends on."""

    @abstractmethod
    def cache_kwargs(self) -> dict[str, Any]: ...

    def load_kwargs(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def load_model(self, progress: Progress | None) -> Any:
        """A configured, loaded and checked model."""

    @abstractmethod
    def make_cache(self, model: Any) -> Any: ...

    @abstractmethod
    def make_tokenizer(self, model: Any) -> Any: ...

    @abstractmethod
    def placement(self, model: Any) -> list[int | None]:
        """The card of every block."""

    @abstractmethod
    def snippet_lines(self, *, tokenizer: bool) -> Iterator[str]: ...

    def hand_over(self) -> None:  # noqa: B027 - not every adapter holds on to anything
        """The load succeeded, so the model's life is now up to the caller."""

    def discard(self) -> None:
        """Give back all that a failed load took. The caller must have dropped the exception and the model."""
        cuda.release_memory()

    def require(self) -> None:
        if not self.is_installed():
            raise AutosplitError(f"{self.recipe.loader} is not installed in this Python. Run: {self.install_command}")

    def configure(self, config: Any) -> None:
        if not any(kind.__name__ == self.config_class for kind in type(config).__mro__):
            raise AutosplitError(
                f"This plan is for {self.recipe.loader} and needs an {self.config_class}, not "
                f"{type(config).__name__}. A split holds for one loader: plan again with loader= set to yours."
            )
        cuda.apply_environment(self.recipe)
        values = self.config_values()
        for name, value in values.items():
            setattr(config, name, value)
        log.info("Set on the loader's config: %s", ", ".join(f"{name}={value}" for name, value in values.items()))

    def finish(self, model: Any) -> None:
        found = self.placement(model)
        if found not in self.recipe.placements:
            changed = [
                f" config.{name} is {getattr(model.config, name, None)!r}, not {value!r}."
                for name, value in self.config_values().items()
                if getattr(model.config, name, None) != value and name != "gpu_peer_fix"
            ]
            planned = _per_card(self.recipe.placements[0])
            raise AutosplitError(
                f"The loader placed the model's blocks {_per_card(found)}, and the plan {planned}."
                f"{''.join(changed)} Call plan.configure(config) last before building the model, and load with "
                "plan.load_kwargs. If you did, this release of the loader places differently."
            )

    def has_tokenizer(self) -> bool:
        return any((self.recipe.path / name).is_file() for name in self.tokenizer_files)

    def snippet(self) -> str:
        """Values go in as Python literals, so no path can become code."""
        lines = []
        if self.recipe.env:
            lines += ["import os", "", "# Before CUDA starts: this fixes the order of the cards."]
            lines += [*(f"os.environ[{name!a}] = {value!a}" for name, value in self.recipe.env.items()), ""]
        return "\n".join([*lines, *self.snippet_lines(tokenizer=self.has_tokenizer() or not self.recipe.folder)])

    def _config_lines(self) -> Iterator[str]:
        return (f"config.{name} = {value!a}" for name, value in self.config_values().items())


def call_text(function: str, *arguments: str, **keywords: Any) -> str:
    return f"{function}({', '.join([*arguments, *(f'{name}={value!a}' for name, value in keywords.items())])})"


def _per_card(placement: list[int] | list[int | None]) -> str:
    return " + ".join(f"{count} on GPU {card}" for card, count in Counter(placement).items())
