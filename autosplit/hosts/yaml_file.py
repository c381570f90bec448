"""Changing a few keys of a user's YAML file, and nothing else in it."""

from __future__ import annotations

import copy
import difflib
import io
import re
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from autosplit.common.errors import AutosplitError
from autosplit.common.files import unreadable, write_atomically

_BOM = "\ufeff"
_COMMENT = re.compile(r"(?:^|[ \t]+)#.*", re.MULTILINE)
_LARGEST = 16 * 2**20
_FIX = "It was left as it is. Correct it and try again."


@dataclass(frozen=True)
class YamlFile:
    path: Path
    old: str | None  # None if there is no such file yet
    new: str

    @staticmethod
    def read(path: Path) -> YamlFile:
        try:
            if path.stat().st_size > _LARGEST:
                raise AutosplitError(f"{path} is too large for a settings file. {_FIX}")
            text = path.read_bytes().decode()
        except FileNotFoundError:
            return YamlFile(path, None, "")
        except OSError as error:
            raise unreadable(path, error) from None
        except UnicodeDecodeError:
            raise AutosplitError(f"{path} is not UTF-8, which its host needs too. Save it as UTF-8.") from None
        return YamlFile(path, text, text)

    @property
    def content(self) -> dict[Any, Any]:
        try:
            content = YAML(typ="safe", pure=True).load(self._plain)
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
            where = f"line {mark.line + 1}: " if mark else ""
            raise AutosplitError(f"{self.path} is not valid YAML ({where}{problem}). {_FIX}") from None
        if not isinstance(content, dict | None):
            raise AutosplitError(f"{self.path} should hold keys with settings under them. {_FIX}")
        return content or {}

    def section(self, key: object) -> dict[str, Any]:
        if not isinstance(values := self.content.get(key) or {}, dict):
            raise AutosplitError(f"In {self.path}, {key} should have settings under it. {_FIX}")
        return values

    def with_values(self, key: str, values: Mapping[str, Any]) -> YamlFile:
        """Return the file with `values` set in the section `key`.

        The least invasive edit is tried first. An edit is accepted only if it keeps every comment and parses to the
        wanted content, because YAML anchors can spread a change to other sections.
        """
        wanted = self.content | {key: self.section(key) | dict(values)}
        if wanted == self.content:
            return self
        edits = [self._by_lines if key in self.content else self._appended, self._rewritten]
        for edit in edits:
            text = edit(key, values)
            if "\r\n" in self.new:
                text = text.replace("\n", "\r\n")
            if self.new.startswith(_BOM):
                text = _BOM + text
            changed = replace(self, new=text)
            lost_comments = _comments(self._plain) - _comments(changed._plain)
            try:
                if changed.content == wanted and not lost_comments:
                    return changed
            except AutosplitError:
                continue
        raise AutosplitError(
            f"{key} cannot be changed in {self.path} without losing or changing something else. Edit it by hand."
        )

    @property
    def changed(self) -> bool:
        return self.new != (self.old or "")

    def diff(self) -> str:
        old, new = (text.lstrip(_BOM).splitlines() for text in (self.old or "", self.new))
        return "\n".join(difflib.unified_diff(old, new, str(self.path), str(self.path), lineterm=""))

    def write(self) -> Path | None:
        """Write the file, and return the path of its backup. An earlier backup is never overwritten."""
        target, backup = self.path.resolve(), None
        try:
            if self.old is not None:
                names = (self.path.with_name(f"{self.path.name}.bak{number or ''}") for number in count())
                backup = next(name for name in names if not name.exists())
                shutil.copy2(target, backup)
            write_atomically(target, self.new)
            if backup:
                shutil.copymode(backup, target)
        except OSError as error:
            raise AutosplitError(f"Cannot back up {self.path}: {error.strerror}. Check its folder.") from None
        return backup

    @property
    def _plain(self) -> str:
        return self.new.removeprefix(_BOM).replace("\r\n", "\n")

    def _appended(self, key: str, values: Mapping[str, Any]) -> str:
        text = self._plain
        if text and not text.endswith("\n"):
            text += "\n"
        return text + _dumped(_editor(), {key: dict(values)})

    def _by_lines(self, key: str, values: Mapping[str, Any]) -> str:
        """Edit a section that has one key on each line, and leave all other lines as they are."""
        lines, old = self._plain.removesuffix("\n").split("\n"), self.section(key)
        document = _editor().load(self._plain)
        first = document.lc.key(key)[0]
        places = getattr(getattr(document[key], "lc", None), "data", None) or {}  # each key's line and column
        indent = next((place[1] for place in places.values()), 2)
        changed = {name: value for name, value in values.items() if name not in old or old[name] != value}

        def line_of(name: str) -> str:
            return " " * indent + _dumped(_editor(), {name: values[name]}).rstrip()

        def end_of(start: int, column: int) -> int:
            """Return the index after the last line of the entry whose key is at line `start` and `column`."""
            end = start + 1
            for number in range(end, len(lines)):
                text = lines[number].lstrip()
                if text and not text.startswith("#"):
                    depth = len(lines[number]) - len(text)
                    if text.startswith("- "):  # a list's dashes may be in the same column as its key
                        depth += 1
                    if depth <= column:
                        break
                    end = number + 1
            return end

        end = end_of(first, 0)
        lines[end:end] = [line_of(name) for name in changed if name not in places]
        for name in sorted(changed.keys() & places.keys(), key=lambda name: -places[name][0]):
            start = places[name][0]
            own, *below = (_COMMENT.search(line) for line in lines[start : end_of(start, indent)])
            kept = [" " * indent + comment[0].lstrip() for comment in below if comment]
            lines[start : start + 1 + len(below)] = [line_of(name) + (own[0] if own else ""), *kept]
        return "\n".join([*lines, ""])

    def _rewritten(self, key: str, values: Mapping[str, Any]) -> str:
        editor = _editor()
        document = editor.load(self._plain) or {}
        if not document.get(key):
            document[key] = {}
        elif sum(each is document[key] for each in document.values()) > 1:
            document[key] = copy.deepcopy(document[key])
        for name, value in values.items():
            if document[key].get(name) != value:
                document[key][name] = value
        return _dumped(editor, document)


def _comments(text: str) -> Counter[str]:
    return Counter(comment.strip() for comment in _COMMENT.findall(text))


def _editor() -> YAML:
    editor = YAML()
    editor.preserve_quotes, editor.width = True, 4096
    return editor


def _dumped(editor: YAML, document: Any) -> str:
    editor.dump(document, text := io.StringIO())
    return text.getvalue()
