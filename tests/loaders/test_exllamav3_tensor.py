"""--tensor-parallel with ExLlamaV3. Whether its plans fit is for tests/real_loaders/ to judge."""

import ast

import pytest

import autosplit

CARDS = {"gpus": "24GB,12GB", "platform": "linux", "overhead": "300MB", "tensor_parallel": True}
QWEN = "qwen3-32b exl3 --bits 4"


@pytest.mark.slow
def test_the_cards_sizes_are_a_bad_split_where_ours_fits(snapshot):
    """On the rig, `24,12` runs out of memory on the second card at this context, and the loader's own choice runs."""
    plan = autosplit.plan(snapshot(QWEN), context=73728, **CARDS)
    assert plan.tensor_parallel and "--tensor_parallel" in plan.flags and plan.load_kwargs["tensor_p"]
    assert autosplit.check(snapshot(QWEN), plan.split, context=73728, **CARDS).fits
    naive = autosplit.check(snapshot(QWEN), "24,12", context=73728, **CARDS)
    assert [gpu.headroom_bytes < 0 for gpu in naive.gpus] == [False, True]
    assert any("--gpu-split" in remedy.flags for remedy in naive.remedies)


@pytest.mark.slow
def test_numbers_that_are_too_small_act_as_proportions(snapshot):
    first, second = autosplit.check(snapshot(QWEN), "2,1", context=8192, **CARDS).gpus
    assert first.share == pytest.approx(2 / 3, abs=0.05) and first.share + second.share == pytest.approx(1)
    with pytest.raises(autosplit.AutosplitError, match="too small to give any card a share"):
        autosplit.check(snapshot(QWEN), "0.000000000001,0.000000000001", **CARDS)


@pytest.mark.slow
def test_every_card_but_the_first_holds_a_second_context(snapshot):
    def peaks(overhead):
        options = CARDS | {"gpus": "3x24GB", "overhead": overhead}
        return [gpu.peak_bytes >> 20 for gpu in autosplit.check(snapshot(QWEN), "0,20,20", **options).gpus]

    assert [more - less for more, less in zip(peaks("400MB"), peaks("300MB"), strict=True)] == [0, 100, 200]


@pytest.mark.slow
def test_a_card_without_room_for_a_pass_is_left_out(snapshot):
    plan = autosplit.plan(snapshot(QWEN), context=65536, **CARDS | {"gpus": "24GB,1GB,12GB"})
    assert [bool(gpu.share) for gpu in plan.gpus] == [True, False, True]


@pytest.mark.slow
def test_the_snippet_can_be_imported_by_the_workers(snapshot):
    last = ast.parse(autosplit.plan(snapshot(QWEN), **CARDS).to_python()).body[-1]
    assert ast.unparse(last.test) == "__name__ == '__main__'" and "tensor_p=True" in ast.unparse(last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("recurrent_experts exl3", {}, "ExLlamaV3 cannot run .* no such mode for Qwen3Next"),
        ("muse_glimmer@4 exl3", {}, "no such mode for MuseGlimmer"),
        ("qwen35_experts@4 exl3", {"cpu_moe": 2}, "no experts in system RAM"),
        ("latent exl3", {}, "autosplit cannot plan .* latent attention"),
        ("nemotron_nano@7 exl3", {}, "autosplit cannot plan .* recurrent"),
        ("qwen4@4 exl3", {}, "several residual streams"),
        ("tiny exl3", {"assume": "exllamav3=1.5.0"}, r"this is 1\.5"),
    ],
)
def test_what_cannot_be_planned_is_said(recipe, options, words, snapshot):
    with pytest.raises(autosplit.Unsupported, match=f"{words}.*Leave --tensor-parallel out"):
        autosplit.plan(snapshot(recipe), **CARDS | options)
