"""llama.cpp's INI files: its config.ini, and a router's presets. The rules are those of its common/preset.cpp."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from autosplit.hosts.hook.llama_arguments import OFF, ON, UNKNOWN, Argument, in_variables
from autosplit.hosts.hook.llama_flags import BY_NAME, BY_SPELLING, FREE, FREE_VARIABLES
from autosplit.hosts.hook.session import Unplanned

EVERY_MODEL, UNNAMED = "*", "default"  # the second is the section of the keys above the first heading
Sections = dict[str, dict[str, str]]

_HEADING = re.compile(r"\[[ \t]*([^]]+)\][ \t]*(?:[;#].*)?")
_ENTRY = re.compile(r"([a-zA-Z_][a-zA-Z0-9_.-]*)[ \t]*=([^;#]*)(?:[;#].*)?")
_NOTHING = re.compile(r"[ \t]*(?:[;#].*)?")
_FLAGS = {spelling.lstrip("-"): flag for spelling, flag in BY_SPELLING.items()}
_FLAGS |= {flag.variable: flag for flag in BY_NAME.values() if flag.variable}
_FREE_KEYS = {"version", "load-on-startup", "stop-timeout", "dedup-cache-models", *FREE_VARIABLES.split()}


def read_ini(path: Path) -> Sections:
    """Raises Unplanned for a file that llama.cpp cannot read either."""
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise Unplanned(f"Cannot read {path}: {error.strerror}. Check its name and permissions") from None
    except UnicodeDecodeError:
        raise Unplanned(f"llama.cpp cannot read {path}, which is not in UTF-8. Save it as UTF-8") from None
    if text.startswith("\ufeff"):
        raise Unplanned(f"llama.cpp cannot read {path}, which has a byte order mark. Save it as UTF-8 without BOM")
    sections: Sections = {}
    name = UNNAMED
    for number, line in enumerate(text.split("\n"), 1):
        if heading := _HEADING.fullmatch(line):
            name = heading[1]
            sections[name] = {}  # a repeated heading starts afresh
        elif entry := _ENTRY.fullmatch(line):
            sections.setdefault(name, {})[entry[1]] = entry[2].strip(" \t")
        elif not _NOTHING.fullmatch(line):
            raise Unplanned(
                f"llama.cpp cannot read line {number} of {path}. Write `key = value` or `[name]`, with no indent"
            )
    return sections


def ini_text(sections: Sections) -> str:
    """Raises Unplanned for a name or a value that llama.cpp would read back as something else."""
    lines = []
    for name, entries in sections.items():
        if re.search(r"^[ \t]|[]\r\n]", name):
            raise Unplanned(f"A preset file cannot hold the name {name!r}")
        lines.append(f"[{name}]")
        for key, value in entries.items():
            if re.search(r"^[ \t]|[;#\r\n\ud800-\udfff]|[ \t]$", value):
                raise Unplanned(f"A preset file cannot hold {key} = {value!r}")
            lines.append(f"{key} = {value}")
        lines.append("")
    return "\n".join(lines)


def name_of(key: str) -> str:
    if key in _FLAGS:
        return _FLAGS[key].name
    return FREE if key.removeprefix("LLAMA_ARG_") in _FREE_KEYS else UNKNOWN


def entries_of(arguments: Iterable[Argument]) -> dict[str, str]:
    """Arguments that matter to a plan as a section's entries."""
    return {BY_NAME[argument.name].on[-1].lstrip("-"): argument.value for argument in arguments}


def in_section(entries: Mapping[str, str], *, is_config: bool = False) -> list[Argument]:
    """One argument for each setting. llama.cpp applies them in the alphabetical order of their first spellings."""
    found = {}
    for key, value in sorted(entries.items()):
        name = name_of(key)
        flag = BY_NAME.get(name)
        if flag is None or flag.values:
            found[flag.on[0] if flag else key] = Argument(name, value, (key, value))
            continue
        if key in (spelling.lstrip("-") for spelling in flag.off):
            is_on = value not in ON
        elif is_config:  # there, a switch that has no negative form is on whatever its value
            is_on = value in ON or not flag.off
        else:
            is_on = value not in OFF
        found[flag.on[0]] = Argument(name, "1" if is_on else "0", (key,))
    return [found[spelling] for spelling in sorted(found)]


def inherited(variables: Mapping[str, str]) -> list[Argument]:
    """What the server reads before its command line: the system's config.ini, the user's, and then the variables."""
    arguments = []
    for path in filter(os.path.exists, _config_files(variables)):
        sections = read_ini(path)
        for name in (EVERY_MODEL, UNNAMED):
            arguments += in_section(sections.get(name, {}), is_config=True)
        if keyword := next((each for each in arguments if each.is_keyword), None):
            entry = " = ".join(keyword.words)
            raise Unplanned(f"llama.cpp cannot read `{entry}` in {path}. Move it to the command line")
    return [*arguments, *in_variables(variables)]


def _config_files(variables: Mapping[str, str]) -> Iterator[Path]:
    if sys.platform == "win32":
        folders = [variables.get("PROGRAMDATA"), variables.get("APPDATA")]
    else:
        folders = ["/etc", variables.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]  # noqa: PTH111 - never raises
    return (Path(folder, "llama.cpp", "config.ini") for folder in folders if folder)
