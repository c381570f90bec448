"""What every host of `plan --for` has to say: what it loads, what it refuses, and how it spells a plan."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from autosplit.api.hosted import Hosted
from autosplit.api.request import Request
from autosplit.api.result import Plan
from autosplit.common.errors import Unsupported
from autosplit.common.shell import ANY_SHELL, CMD, POWERSHELL, command_lines, is_for_windows, posix_word, variable_lines
from autosplit.common.text import listed
from autosplit.loaders import LOADERS, loader_named
from autosplit.loaders.software import Software
from autosplit.options import Options
from autosplit.profiler.model.spec import ModelSpec

_NO_FOLDING = 2**20  # as a line width
_HOSTS_FOR_FORMAT = {
    "gguf": "llama-server, koboldcpp, llama-cpp-python or webui",
    "exl3": "tabbyapi or webui",
    "exl2": "webui",
    "gptq": "webui or vllm",
    "unquantized": "tabbyapi, webui or vllm",
}


@dataclass
class Spelling:
    """One plan in a host's words. The command is `program`, `model` and `flags`, in that order."""

    platform: str
    program: list[str]
    flags: list[str]
    env: dict[str, str]
    model: list[str] = field(default_factory=list)
    downloads: list[list[str]] = field(default_factory=list)  # commands that have to run first
    model_notes: list[str] = field(default_factory=list)  # on placeholders in `model`
    warnings: list[str] = field(default_factory=list)
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)  # of its config file, if it has one
    python: str = ""  # a program that loads the model, if the host is a library too
    is_linux_only: bool = False

    def commands(self) -> dict[str, str]:
        """The text to paste, under the same keys as in `command_lines`."""
        commands = [*self.downloads, [*self.program, *self.model, *self.flags]]
        if self.is_linux_only or not is_for_windows(self.platform):
            *downloads, start = (" ".join(map(posix_word, words)) for words in commands)
            variables = [f"{name}={posix_word(value)}" for name, value in self.env.items()]
            return {ANY_SHELL: "\n".join([*downloads, " ".join([*variables, start])])}
        lines = [variable_lines(name, value, self.platform) for name, value in self.env.items()]
        lines += [command_lines(words, self.platform) for words in commands]
        texts = {shell: "\n".join(each.get(shell) or each[ANY_SHELL] for each in lines) for shell in (CMD, POWERSHELL)}
        return {ANY_SHELL: texts[CMD]} if texts[CMD] == texts[POWERSHELL] else texts

    def config(self) -> str:
        """YAML in ASCII with escapes, so that a path survives any terminal's encoding."""
        from ruamel.yaml import YAML

        from autosplit.hosts.tabby_values import with_lists_in_brackets

        writer, text = YAML(), io.StringIO()
        writer.width, writer.allow_unicode = _NO_FOLDING, False
        writer.dump({name: with_lists_in_brackets(values) for name, values in self.sections.items()}, text)
        return text.getvalue().rstrip("\n")


class Host(ABC):
    name: ClassVar[str]  # for --for
    title: ClassVar[str]
    loaders: ClassVar[tuple[str, ...]]  # those that it has, the preferred first
    is_loaders_own: ClassVar[bool] = False  # so the plan's own flags are for it
    split_separator: ClassVar[str] = ","  # between the numbers on its command line
    longest_context: ClassVar[int | None] = None  # that its flags take

    def for_model(self, model: ModelSpec, options: Options, software: Software) -> tuple[Options, Hosted | None]:
        """The options and the settings to plan with. Raises for what this host cannot do."""
        options = {**options, "loader": self._loader_for(model, options.get("loader"), software)}
        if refusal := next(self.refusals(options), None):
            raise Unsupported(refusal)
        return self.with_own_settings(model, options, software)

    def refusals(self, options: Options) -> Iterator[str]:
        """A message for each option that it cannot be given. The loader is among the options."""
        return iter(())

    def with_own_settings(
        self, model: ModelSpec, options: Options, software: Software
    ) -> tuple[Options, Hosted | None]:
        return options, None

    def check(self, request: Request) -> None:  # noqa: B027 - most hosts have nothing to check
        """Raises for cards or a model that it cannot be planned for."""

    @abstractmethod
    def spell(self, plan: Plan) -> Spelling:
        """For a plan that fits. Raises if its words cannot hold all of it."""

    def reworded(self, warning: str) -> str | None:
        """One of the plan's warnings, as it holds for this host. None leaves it out."""
        return warning

    def wrong_loader(self, loader: str) -> str:
        titles = listed((LOADERS[name].title for name in self.loaders), last="or")
        return f"autosplit spells only plans of {titles} for {self.title}, and not of {loader}. Leave --loader out."

    def wrong_format(self, model: ModelSpec) -> str:
        others = _HOSTS_FOR_FORMAT.get(model.format)
        fix = f"Use --for {others}" if others else "Plan it without --for"
        return f"{self.title} cannot load {model.name} ({model.format_label}). {fix}."

    def _loader_for(self, model: ModelSpec, named: str | None, software: Software) -> str:
        able = [LOADERS[name] for name in self.loaders if model.format in LOADERS[name].formats]
        if not able:
            raise Unsupported(self.wrong_format(model))
        if named is None:
            return next((info for info in able if software.release(info.package)), able[0]).name
        if loader_named(named).name not in self.loaders:
            raise Unsupported(self.wrong_loader(loader_named(named).title))
        return named


def hosted_with(software: Software, settings: Mapping[str, Any], draft: Mapping[str, Any] | None = None) -> Hosted:
    return Hosted(software, False, settings, {"draft": draft or {}}, has_settings=False)


def variables_of(plan: Plan) -> dict[str, str]:
    """The plan's, and the user's settings for PyTorch's allocator, with which it was made."""
    software = plan._origin.software
    if software.allocator and software.allocator_variable and loader_named(plan.loader).uses_torch:
        return {software.allocator_variable: software.allocator, **plan.env}
    return dict(plan.env)
