"""Where a model's weights are: on this machine, on the hub, or nowhere, as with a snapshot."""

from __future__ import annotations

from pathlib import PurePath, PurePosixPath
from urllib.parse import quote

from autosplit.profiler.sources.headers import Headers


def repository(headers: Headers) -> str | None:
    """The owner/name from which they have to be downloaded, if they do."""
    return "/".join(headers.source.split("/")[:2]) if headers.revision and not headers.path else None


def address(headers: Headers) -> str:
    """Of the first file of a GGUF model on the hub."""
    revision, file = quote(headers.revision or "", safe=""), quote(first_file(headers))
    return f"https://huggingface.co/{repository(headers)}/resolve/{revision}/{file}"


def first_file(headers: Headers) -> str:
    return next(iter(headers.files))


def local_path(headers: Headers, notes: list[str], what: str = "model") -> PurePath:
    """The folder, or a GGUF model's first file. If that is not here it is a placeholder, which adds to `notes`."""
    is_gguf = first_file(headers).lower().endswith(".gguf")
    if headers.path:
        return (headers.path / first_file(headers) if is_gguf else headers.path).absolute()
    placeholder = PurePosixPath("path/to", f"{what}.gguf" if is_gguf else what)
    notes.append(
        f"The {what}'s weights are not on this machine. "
        f"Put the place of their {'file' if is_gguf else 'folder'} where {placeholder} stands."
    )
    return placeholder


def not_like_a_flag(name: str) -> str:
    """A file's name as a flag's value, where argparse would stop at a leading dash."""
    return f"./{name}" if name.startswith("-") else name
