"""`autosplit offload`. tests/real_loaders/test_flexgen.py runs the one engine that PyPI has."""

import json

import pytest

from autosplit.common.units import GIB
from autosplit.offload.flexgen import _on_gpu

MIXTRAL = ["mixtral-offloading", "mistralai/Mixtral-8x7B-Instruct-v0.1"]


@pytest.fixture
def offload(cli):
    def run(*words):
        """Every remedy with flags is tried."""
        result = cli("offload", *words, "--platform", "linux", "--json")
        assert result.status == (not result.json["fits"]) and bool(result.json["remedies"]) != result.json["fits"]
        for remedy in filter(lambda remedy: remedy["flags"], result.json["remedies"]):
            assert cli("offload", *words, "--platform", "linux", *remedy["flags"]).status == 0
        assert max(map(len, cli("offload", *words).out.splitlines())) <= 80
        return result.json

    return run


@pytest.mark.slow
def test_flexgen_gives_the_sizes_that_it_prints_and_its_threads(offload, snapshot):
    result = offload("flexgen", "facebook/opt-6.7b", "--gpus", "3090")
    assert [round(result["sizes"][name] / GIB, 3) for name in ("model", "cache", "hidden state")] == [
        12.386,
        1.062,
        0.017,
    ]
    assert (result["settings"]["percent"], result["pinned_bytes"]) == ([100, 0, 100, 0, 100, 0], 8 * GIB)
    assert offload("FlexGen", snapshot("opt-6.7b fp16"), "--gpus", "3090") == result
    capped = offload("flexgen", "opt-6.7b", "--gpus", "3090", "--pinned-limit", "2GB")
    assert not capped["fits"] and capped["remedies"][0]["flags"] == ["--copy-threads", "0"]


def test_flexgen_moves_whole_tensors():
    h = 4096
    layer = [[*[(h, h), (h,)] * 4, (h,), (h,)], [(4 * h, h), (4 * h,), (h, 4 * h), (h,), (h,), (h,)]]

    def share(percent):
        placed = [shape for part in layer for shape, there in zip(part, _on_gpu(part, percent), strict=True) if there]
        return round(sum(shape[0] * shape[1] for shape in placed if len(shape) > 1) / (12 * h * h) * 100)

    assert [share(percent) for percent in (10, 20, 30, 50, 60, 70, 80, 90)] == [0, 8, 42, 50, 50, 58, 92, 100]


def test_flexgen_unpins_before_it_gives_up(offload):
    result = offload("flexgen", "opt-30b", "--gpus", "3090", "--pinned-limit", "12GB")
    assert result["fits"] and not result["settings"]["pin_weight"] and 8 * GIB < result["pinned_bytes"] < 12 * GIB


def test_mixtral_offloading_pins_more_the_more_it_offloads(offload):
    chosen = offload(*MIXTRAL, "--gpus", "3060")
    assert chosen["settings"] == {"offload_per_layer": 5, "main_size": 96, "offload_size": 160, "buffer_size": 4}
    capped = [offload(*MIXTRAL, "--gpus", "3060", "--pinned-limit", "2GB", "--offload-per-layer", k) for k in range(8)]
    assert not any(each["fits"] for each in capped)
    assert [each["pinned_bytes"] / GIB for each in capped] == [0.25 + 2 * k for k in range(8)]
    assert "pins more" in str(offload(*MIXTRAL, "--gpus", "3060", "--pinned-limit", "2GB")["remedies"])


def test_mixtral_offloading_reads_an_expert_from_its_own_checkpoint(offload, tmp_path):
    header = json.dumps({"w1.W_q": {"dtype": "U8", "shape": [3 * 2**20], "data_offsets": [0, 3 * 2**20]}}).encode()
    (tmp_path / "e.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3 * 2**20))
    index = {"weight_map": {"model.layers.0.block_sparse_moe.experts.0.w1.W_q": "e.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert offload("mixtral-offloading", tmp_path, "--gpus", "3090")["pinned_bytes"] == 4 * 4 * 2**20


def test_mlc_dolly_on_8_gb(offload, snapshot):
    words = ["mlc", snapshot("dolly-v2-12b fp16"), "--gpus", "8GB"]
    reported, offered = offload(*words, "--quantization", "q3f32"), offload(*words)
    assert not reported["fits"] and reported["remedies"][0]["flags"] == ["--quantization", "q3f16_1"]
    assert offered["settings"]["quantization"] == "q3f16_1" and offered["settings"]["context_window_size"] >= 1024
    assert [round(each["sizes"]["weights"] / GIB, 2) for each in (reported, offered)] == [5.51, 4.96]
    assert "estimate" in offered["assumptions"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["flexgem", "opt-6.7b"], "Did you mean flexgen?"),
        (["flexgen", "facebook/opt-350m"], "none of them"),
        (["flexgen", "opt-6.7b", "--percent", "50 20 100 0 100 0"], "nothing on disk"),
        (["flexgen", "opt-6.7b", "--quantization", "q4f16_1"], "is not for flexgen"),
        (["flexgen", "opt-6.7b", "--prompt-len", "4k"], "2,048 positions"),
        ([*MIXTRAL, "--offload-per-layer", "8"], "0 to 7"),
    ],
)
def test_bad_input(words, message, cli):
    result = cli("offload", *words, "--gpus", "3090")
    assert result.status == 2 and message in result.err
