"""What every adapter does, and the parts that are the same for all."""

from __future__ import annotations

import importlib.util
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from autosplit.adapters import cuda
from autosplit.adapters.recipe import Recipe
from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress

log = logging.getLogger("autosplit")


class Adapter(ABC):
    """The methods that import the loader need `require` to have passed."""

    package: ClassVar[str]  # as it is imported
    in_python: ClassVar[bool] = True
    config_class: ClassVar[str] = ""
    install_command: ClassVar[str]
    tokenizer_files: ClassVar[tuple[str, ...]]

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.draft = type(self)(draft) if (draft := recipe.draft_recipe) else None

    def is_installed(self) -> bool:
        """Without importing it, which can start CUDA before the plan's variables are set."""
        spec = importlib.util.find_spec(self.package)
        return bool(spec and spec.origin)

    def config_values(self) -> dict[str, Any]:
        """Every attribute of the loader's config that the split depends on."""
        return {}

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

    def load_vision(self) -> Any:
        """The tower, where it is a model of its own."""
        return None

    def load_all(self, progress: Progress | None) -> dict[str, Any]:
        """In the order that the hosts use. The keys are those of `Loaded`."""
        models = {"vision_model": self.load_vision() if self.recipe.vision else None}
        for prefix, adapter in (("draft_", self.draft), ("", self)):
            if adapter:
                model = models[f"{prefix}model"] = adapter.load_model(progress)
                models[f"{prefix}cache"] = adapter.make_cache(model)
        return models

    def fill_context(self, model: Any, cache: Any) -> Iterator[str]:
        """Yields the name of each phase before it begins."""
        torch = cuda.torch()
        tokens = torch.ones((self.cache_kwargs()["batch_size"], self.recipe.context), dtype=torch.long)
        yield "reading a full prompt"
        if self.recipe.context > 1:
            model.forward(tokens[:, :-1], cache, preprocess_only=True)
        yield "generating a token"
        model.forward(tokens[:, -1:], cache)

    def start_cuda(self) -> None:
        cuda.apply_environment(self.recipe)

    def fix_peer_copies(self) -> None:  # noqa: B027 - most loaders have a variable or a setting for it
        """Where that is done for the whole process, before a load."""

    def hand_over(self) -> None:
        """The load succeeded, so the model's life is now up to the caller."""
        if self.draft:
            self.draft.hand_over()

    def discard(self) -> None:
        """Give back all that a failed load took. The caller must have dropped the exception and the model."""
        if self.draft:
            self.draft.discard()
        cuda.release_memory()

    @staticmethod  # noqa: B027 - most loaders keep nothing
    def forget_models() -> None:
        """Undo what the loader keeps for the whole process. None of its models may be in use."""

    def require(self) -> None:
        if not self.is_installed():
            raise AutosplitError(f"{self.recipe.loader} is not installed in this Python. Run: {self.install_command}")

    def configure(self, config: Any) -> None:
        if not any(kind.__name__ == self.config_class for kind in type(config).__mro__):
            raise AutosplitError(
                f"This plan is for {self.recipe.loader} and needs an {self.config_class}, not "
                f"{type(config).__name__}. A split holds for one loader: plan again with loader= set to yours."
            )
        self.start_cuda()
        values = self.config_values()
        for name, value in values.items():
            setattr(config, name, value)
        if values:
            log.info("Set on the loader's config: %s", ", ".join(f"{name}={value}" for name, value in values.items()))

    def finish(self, model: Any) -> None:
        found = self.placement(model)
        if found not in self.recipe.placements:
            changed = [
                f" config.{name} is {getattr(model.config, name, None)!r}, not {value!r}."
                for name, value in self.config_values().items()
                if getattr(model.config, name, None) != value and name != "gpu_peer_fix"
            ]
            planned = per_card(self.recipe.placements[0])
            raise AutosplitError(
                f"The loader placed the model's blocks {per_card(found)}, and the plan {planned}."
                f"{''.join(changed)} Call plan.configure(config) last before building the model, and load with "
                "plan.load_kwargs. If you did, this release of the loader places differently."
            )

    def has_tokenizer(self) -> bool:
        return any((self.recipe.path / name).is_file() for name in self.tokenizer_files)

    def snippet(self) -> str:
        """Values go in as Python literals, so no path can become code."""
        lines = []
        if self.recipe.env:
            lines += ["import os", "", "# Before the loader is imported, and before CUDA starts."]
            lines += [*(f"os.environ[{name!a}] = {value!a}" for name, value in self.recipe.env.items()), ""]
        return "\n".join([*lines, *self.snippet_lines(tokenizer=self.has_tokenizer() or not self.recipe.folder)])

    def _config_lines(self, prefix: str = "") -> Iterator[str]:
        return (f"{prefix}config.{name} = {value!a}" for name, value in self.config_values().items())


def call_text(function: str, *arguments: str, **keywords: Any) -> str:
    return f"{function}({', '.join([*arguments, *(f'{name}={value!a}' for name, value in keywords.items())])})"


def per_card(placement: list[int] | list[int | None]) -> str:
    return " + ".join(f"{count} on GPU {card}" for card, count in Counter(placement).items())
