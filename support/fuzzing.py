"""What any bytes may do to the parsers that we wrote: give a sound result, or an AutosplitError.

tests/test_bad_input.py tries a few hundred seeded inputs, and benchmarks/fuzz.py as many as it has time for.
"""

import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from autosplit import AutosplitError
from autosplit.api.inspection import sizes_of_model
from autosplit.api.presenting import present
from autosplit.api.request import read_request
from autosplit.api.solving import solve
from autosplit.common.files import parse_json
from autosplit.common.units import parse_count, parse_size
from autosplit.doctor.causes import diagnose
from autosplit.doctor.evidence import Setting
from autosplit.doctor.log_text import Log, decode
from autosplit.loaders.llama_cpp import parse_shares
from autosplit.loaders.split_text import parse_max_memory, parse_split
from autosplit.profiler.model import describe_model
from autosplit.profiler.sources import gguf, safetensors
from autosplit.profiler.sources.headers import Headers
from support.checkpoints import headers_of, write_folder
from support.checkpoints.gguf_files import TINY, write_gguf

SIZE = 2**40  # of the file that a header is said to start
FORMATS = ("gptq", "exl2", "exl3", "fp16")


def _plan(headers):
    checkpoint = describe_model(headers)
    json.dumps(sizes_of_model(checkpoint), allow_nan=False)
    plan = present(solve(read_request(checkpoint, {"gpus": "2x3090", "platform": "linux", "context": 256})))
    assert all(gpu.weights_bytes >= 0 and gpu.cache_bytes >= 0 for gpu in plan.gpus)


def _reader(data):
    return lambda offset, length: data[offset : offset + length]


def safetensors_header(data):
    data = len(data).to_bytes(8, "little") + data
    with suppress(AutosplitError):
        _plan(Headers("m", _headers(3).config, {"m": safetensors.read_header("m", SIZE, _reader(data))}))


def gguf_header(data):
    with suppress(AutosplitError):
        header = gguf.read_header("m", SIZE, _reader(data))
        _plan(Headers("m", {"general.architecture": None} | header.settings, {"m": header.tensors}))


def config(data):
    with suppress(AutosplitError):
        _plan(replace(_headers(len(data) % len(FORMATS)), config=parse_json(data, "config.json", "")))


@cache
def _headers(position):
    return headers_of(f"tiny {FORMATS[position]}")


def size(data):
    for parse in (parse_size, parse_count):
        with suppress(AutosplitError):
            number = parse(data.decode(errors="replace"), "--x")
            assert type(number) is int and number >= 0


def split(data):
    for parse in (parse_split, parse_max_memory, parse_shares):
        with suppress(AutosplitError):
            numbers, text, _ = parse(data.decode(errors="replace"), 3)
            assert 0 < len(numbers) <= 3 and all(0 <= float(word) < float("inf") for word in text.split(","))


def log(data):
    with suppress(AutosplitError):
        read = Log(decode(data, "log"))
        assert all(finding.summary and finding.fix for finding in diagnose(read, Setting.read(read)))


@cache
def samples():
    """Healthy inputs to start from, for each target."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [next(write_folder(f"tiny {form}", Path(scratch, form)).glob("*.safetensors")) for form in FORMATS]
        headers = [data[8 : 8 + int.from_bytes(data[:8], "little")] for data in map(Path.read_bytes, files)]
        models = (TINY, replace(TINY, experts=4, active=2), replace(TINY, architecture="gemma3", window=64))
        ggufs = [write_gguf(replace(each, layers=2), Path(scratch, "m.gguf")).read_bytes()[:3000] for each in models]
    return {
        safetensors_header: headers,
        gguf_header: ggufs,
        config: [json.dumps(_headers(position).config).encode() for position in range(len(FORMATS))],
        size: [b"1.5GB", b"500 MiB", b"32k", b"200,000"],
        split: [b"17.2,24", b"[17 GB; 24,5]", b"{0: '24000MB', 'cpu': '9GiB'}", b"3/1"],
        log: [file.read_bytes() for file in sorted((Path(__file__).parent.parent / "tests/doctor/logs").glob("*.log"))],
    }
