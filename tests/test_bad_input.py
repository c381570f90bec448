"""Damaged input is read or refused, and input past a limit is refused within little memory and time."""

import json
import os
import random
import re
import struct
import subprocess
import sys

import pytest

from support import fuzzing
from support.checkpoints import write_folder

TARGETS = [fuzzing.safetensors_header, fuzzing.gguf_header, fuzzing.config, fuzzing.size, fuzzing.split, fuzzing.log]
ODD_VALUES = [b"0", b"1", b"-1", b"3", b"1e999", b"4294967295", b"null", b"true", b"[]", b"{}", b'"7"', b"0.5"]


def damaged(data, draw):
    """Half the time a number is replaced, which gets past the syntax."""
    spans = [match.span() for match in re.finditer(rb'(?<=[ :\[,])\d+|(?<=: )"\w+"', data)]
    if spans and draw.random() < 0.5:
        start, stop = draw.choice(spans)
        return data[:start] + draw.choice(ODD_VALUES) + data[stop:]
    at = draw.randrange(len(data) + 1)
    byte = draw.choice([b"\0", b"\1", b"\xff", draw.randbytes(1)])
    rest = data[at + 1 :] if draw.random() < 0.9 else data[at:]  # mostly it replaces a byte
    return data[:at] + byte + rest


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_damaged_input_is_read_or_refused(target):
    for seed in range(int(os.environ.get("FUZZ_CASES", 100))):
        draw = random.Random(seed)
        target(damaged(draw.choice(fuzzing.samples()[target]), draw))


def header(text):
    return len(text).to_bytes(8, "little") + text


EMPTY_TENSOR = b'"t%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
PAST_A_LIMIT = {
    "header size": ("model.safetensors", lambda: (2**27).to_bytes(8, "little") + b"{", "not a safetensors file"),
    "header values": (
        "model.safetensors",
        lambda: header(b'{"a":[' + b"[]," * 6_000_000 + b"0]}"),
        "10,000,000 values",
    ),
    "header nesting": ("model.safetensors", lambda: header(b'{"a":' + b"[" * 100_000), "damaged header"),
    "tensors": (
        "model.safetensors",
        lambda: header(b"{" + b",".join(EMPTY_TENSOR % index for index in range(1_000_001)) + b"}"),
        "1,000,000 tensors",
    ),
    "config values": ("config.json", lambda: b'{"a":[' + b"{}," * 6_000_000 + b"0]}", "10,000,000 values"),
    "config nesting": ("config.json", lambda: b'{"a":' * 40 + b"0" + b"}" * 40, "nested over 32 deep"),
    "gguf tensors": ("m.gguf", lambda: b"GGUF" + struct.pack("<IQQ", 3, 1_000_001, 0), "damaged header"),
    "gguf texts": ("m.gguf", lambda: b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**40), "damaged header"),
}


def capped(*args):
    """In 300 MiB and 10 seconds of the processor's own time."""
    limits = "import resource as r; r.setrlimit(r.RLIMIT_AS, (300 << 20,) * 2); r.setrlimit(r.RLIMIT_CPU, (10, 10))"
    command = [sys.executable, "-c", f"{limits}; from autosplit.cli import main; main()", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


needs_limits = pytest.mark.skipif(sys.platform != "linux", reason="needs setrlimit")


@pytest.mark.slow
@needs_limits
@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_model_past_a_limit(limit, tmp_path):
    name, content, words = PAST_A_LIMIT[limit]
    (file := write_folder("tiny fp16", tmp_path) / name).write_bytes(content())
    assert words in capped("plan", file, "--gpus", "3090")


@pytest.mark.slow
@needs_limits
def test_other_input_past_a_limit(tmp_path):
    model = write_folder("tiny fp16", tmp_path)
    assert "64" in capped("plan", model, "--gpus", "999x3090")
    (machine := tmp_path / "cards.json").write_text(json.dumps({"schema_version": 1, "gpus": [{"name": "3090"}] * 65}))
    assert "64" in capped("plan", model, "--gpus", machine)
    assert "over 8 MiB" in capped("doctor", "/dev/zero")
    os.truncate(model / "config.json", 2**40)
    assert "over 128 MiB" in capped("plan", model, "--gpus", "3090")
