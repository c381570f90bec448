"""The GGUF files that we write are ones that the real llama.cpp takes."""

import re

import pytest

from support.checkpoints.gguf_files import MODELS, write_gguf
from support.rig import llama_cpp

pytestmark = [pytest.mark.rig, pytest.mark.thorough]


@pytest.mark.parametrize("name", MODELS)
def test_a_named_model_loads_with_every_tensor_used(name, tmp_path):
    model = MODELS[name]
    report = llama_cpp.measure(write_gguf(model, tmp_path / "m.gguf"), ["-c", "4096"], 2)
    assert report.ok, report.log[-2000:]
    assert any(report.mib("compute"))
    # Only a server that drafts with the MTP layers loads them.
    predicting = tuple(f"blk.{model.layers + index}." for index in range(model.predicting))
    unused = re.findall(r"unused tensor (\S+)", report.log)
    assert [tensor for tensor in unused if not tensor.startswith(predicting)] == []
