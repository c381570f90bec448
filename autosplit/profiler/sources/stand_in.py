"""A stand-in for a GGUF model: one sparse file with its settings and its list of tensors, and zeros for weights."""

from __future__ import annotations

import errno
import struct
import sys
from pathlib import Path
from typing import BinaryIO

from autosplit.common.units import MIB, round_up
from autosplit.profiler.sources.gguf import TYPES, encoded, encoded_text
from autosplit.profiler.sources.headers import Headers

_VERSION, _ALIGNMENT = 3, 32
_TEST_HOLE = 16 * MIB
_FSCTL_SET_SPARSE = 0x900C4


def write_stand_in(headers: Headers, vocabulary: int, path: Path) -> None:
    """It has no tokenizer, only the vocabulary's size. Raises OSError where files cannot be sparse."""
    settings = {key: encoded(value) for key, value in headers.config.items()} | dict(headers.encoded_settings)
    settings["tokenizer.ggml.model"] = encoded("none")
    settings[f"{headers.config['general.architecture']}.vocab_size"] = encoded(vocabulary)
    entries = [encoded_text(key) + value for key, value in settings.items() if value]
    tensors = {name: tensor for file in headers.files.values() for name, tensor in file.items()}
    parts, offset = [b"GGUF", struct.pack("<IQQ", _VERSION, len(tensors), len(entries)), *entries], 0
    for name, (dtype, shape, nbytes) in tensors.items():
        layout = f"<I{len(shape)}QIQ"
        parts += [encoded_text(name), struct.pack(layout, len(shape), *reversed(shape), TYPES[dtype].number, offset)]
        offset += round_up(nbytes, _ALIGNMENT)
    with path.open("wb") as file:
        start = round_up(file.write(b"".join(parts)), _ALIGNMENT)
        _make_sparse(file, path)
        _extend(file, start + offset)


def _make_sparse(file: BinaryIO, path: Path) -> None:
    """NTFS has to be told. Elsewhere a small hole shows whether a large one would fill the disk."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt
        from ctypes import wintypes

        handle, unused = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(wintypes.DWORD())
        is_sparse = ctypes.windll.kernel32.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, unused, None)
    else:
        _extend(file, file.tell() + _TEST_HOLE)
        status = path.stat()
        is_sparse = 512 * status.st_blocks < status.st_size
    if not is_sparse:
        raise OSError(errno.ENOTSUP, "its file system has no sparse files")


def _extend(file: BinaryIO, size: int) -> None:
    """On Windows `truncate` would write all the zeros."""
    file.seek(size)
    file.write(b"\0")
    file.flush()
