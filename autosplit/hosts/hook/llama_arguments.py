"""Reading llama-server's command line and variables, and writing a plan into its command line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autosplit.common.split_words import AUTO, word_in
from autosplit.hosts.hook.llama_flags import BY_NAME, BY_SPELLING, FREE
from autosplit.hosts.hook.session import Unplanned

UNKNOWN = "UNKNOWN"
ON, OFF = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")
OVERRIDES = ("OVERRIDE_TENSOR", "CPU_MOE", "N_CPU_MOE", "N_CPU_FFN")
DRAFT_SOURCES, PROJECTOR_SOURCES = {"SPEC_DRAFT_MODEL", "SPEC_DRAFT_HF_REPO"}, {"MMPROJ", "MMPROJ_URL"}
_FLAG = re.compile(r"--?[a-zA-Z]")


class Argument(NamedTuple):
    name: str  # a key of `llama_flags`, FREE or UNKNOWN
    value: str  # "1" or "0" for a switch
    words: tuple[str, ...]  # as it was written: its flag, variable or key comes first

    @property
    def is_keyword(self) -> bool:
        """Whether its value is one of ours, which llama.cpp cannot read."""
        return self.name in ("TENSOR_SPLIT", "N_CPU_MOE") and word_in(self.value) is not None


class Given(dict[str, str]):
    """The last value of each setting that may matter. `arguments` has them all, in the order that llama.cpp reads."""

    def __init__(self, arguments: Iterable[Argument]) -> None:
        self.arguments = list(arguments)
        super().__init__({each.name: each.value for each in self.arguments if each.name not in (FREE, UNKNOWN)})

    def all_of(self, *names: str) -> list[Argument]:
        return [argument for argument in self.arguments if argument.name in names]

    def is_on(self, name: str) -> bool:
        return self.get(name) == "1"

    def number(self, name: str, default: int) -> int:
        return whole_number(name, self.get(name, str(default)))

    @property
    def spec_types(self) -> list[str]:
        """Every --spec-type adds to the list. One that has `none` in it adds nothing."""
        lists = [argument.value.split(",") for argument in self.all_of("SPEC_TYPE")]
        types = [kind for kinds in lists if "none" not in kinds for kind in kinds]
        return [*types, "ngram-mod"] if self.is_on("SPEC_DEFAULT") else types

    @property
    def downloads_projector(self) -> bool:
        """With -hf, the server takes the repository's projector without being asked."""
        return "HF_REPO" in self and self.get("MMPROJ_AUTO") != "0" and not self.keys() & PROJECTOR_SOURCES


def whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"[-+]?\d{1,10}", text.strip(), re.ASCII):
        raise Unplanned(f"{BY_NAME[name].on[0]} takes a whole number, not {text!r}")
    return int(text)


def argument_of(name: str, value: str) -> Argument:
    return Argument(name, value, (BY_NAME[name].on[-1], value))


def words_of(arguments: Iterable[Argument]) -> list[str]:
    return [word for argument in arguments for word in argument.words]


def in_words(words: Sequence[str]) -> Iterator[Argument]:
    position = 0
    while position < len(words):
        argument = _first_argument(words[position : position + 3])
        yield argument
        position += len(argument.words)


def _first_argument(words: Sequence[str]) -> Argument:
    spelling, equals, attached = words[0].partition("=")
    spelling, following = spelling.replace("_", "-"), "".join(words[1:2])
    if (flag := BY_SPELLING.get(spelling)) is None:
        has_value = _FLAG.match(spelling) and not equals and following and not _FLAG.match(following)
        return Argument(UNKNOWN, following, tuple(words[:2])) if has_value else Argument(UNKNOWN, "1", (words[0],))
    if not flag.values:
        return Argument(flag.name, "0" if spelling in flag.off else "1", (words[0],))
    if equals:
        return Argument(flag.name, attached, (words[0],))
    if flag.name == "FLASH_ATTN" and following not in (*ON, *OFF, AUTO, "-1"):  # older builds took no value
        return Argument(flag.name, "on", (words[0],))
    return Argument(flag.name, following, tuple(words[: 1 + flag.values]))


def in_variables(variables: Mapping[str, str]) -> Iterator[Argument]:
    for name, flag in BY_NAME.items():
        if flag.variable is None:
            continue
        negation, value = flag.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_"), variables.get(flag.variable, "")
        if flag.off and negation in variables:  # whatever its value
            yield Argument(name, "0", (negation,))
        elif flag.values and value:
            yield Argument(name, value, (flag.variable, value))
        elif value in ON or (flag.off and value in OFF):
            yield Argument(name, "1" if value in ON else "0", (flag.variable,))


def additions(given: Given, flags: Sequence[str]) -> list[Argument]:
    """The plan's flags, less those for which the user's own stay.

    Among those are the files of a draft and a projector, which the server may have its own way to download.
    """
    theirs = {"SPEC_DRAFT_N_MAX"}  # the plan's number may be that of an n-gram type, which has a flag of its own
    if "BATCH" in given:
        theirs.add("BATCH")
    if given.keys() & DRAFT_SOURCES:
        theirs |= DRAFT_SOURCES
    if given.keys() & PROJECTOR_SOURCES or given.downloads_projector:
        theirs |= PROJECTOR_SOURCES
    planned = [each for each in in_words(flags) if each.name not in theirs]
    if "-kvu" not in flags and any(each.value == "1" for each in given.all_of("KV_UNIFIED")):
        planned += in_words(["-no-kvu"])  # a variable or config.ini may be what turns it on
    return [each for each in planned if not (each.name == "SPEC_TYPE" and each.value in given.spec_types)]


def with_plan(own: Iterable[Argument], added: Sequence[Argument]) -> list[Argument]:
    """The user's arguments, with `additions` in place of those that say the same. --spec-type only adds."""
    replaced = {*OVERRIDES, "KV_UNIFIED", *(argument.name for argument in added)} - {"SPEC_TYPE"}
    return [*(argument for argument in own if argument.name not in replaced), *added]
