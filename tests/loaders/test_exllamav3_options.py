"""--mtp and --cpu-moe with ExLlamaV3."""

import pytest

import autosplit

EXPERTS = "qwen35_experts@12 exl3"
SMALL = {"gpus": "4GB,4GB", "platform": "linux", "context": 8192, "ram": "64GB"}


@pytest.mark.slow
def test_the_prediction_head_goes_with_the_first_layer_and_adds_its_cache(snapshot):
    model, options = snapshot("qwen35@8 exl3"), {"gpus": "12GB,12GB", "platform": "linux", "context": 8192}
    alone, drafting = autosplit.plan(model, **options), autosplit.plan(model, mtp=True, **options)
    assert drafting.mtp and "--mtp" in drafting.flags and drafting.cache_kwargs["max_history"] == 4
    assert drafting.cache_bytes_per_token == alone.cache_bytes_per_token + 4 * 1024
    assert [gpu.contents for gpu in drafting.gpus if "MTP" in gpu.contents] == ["0-7, head, MTP"]


@pytest.mark.slow
def test_the_first_number_has_room_for_the_whole_prediction_head(snapshot):
    model, options = snapshot("glm5@4 exl3"), {"gpus": "24GB,24GB", "platform": "linux", "context": 8192, "mtp": True}
    assert float(autosplit.plan(model, strategy="spread", **options).split.split(",")[0]) > 3.4  # GiB of its experts
    assert not autosplit.check(model, "2,24", **options).fits
    assert autosplit.check(model, "2,24", **options | {"mtp": False}).fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("tiny exl3", {"mtp": True}, "has no prediction layers"),
        ("nemotron_nano@2 exl3", {"mtp": True, "assume": "exllamav3=1.4.2"}, r"before release 1\.6\.5"),
        (f"{EXPERTS} --codebook mcg", {"cpu_moe": 2}, "mul1 codebook"),
        ("many_experts exl3", {"cpu_moe": 2, "assume": "exllamav3=0.0.30"}, r"release 1\.4\.2 or later"),
        (EXPERTS, {"gpu_layers": 2}, "Use --cpu-moe"),
    ],
)
def test_what_cannot_be_planned_is_said(recipe, options, words, snapshot):
    with pytest.raises(autosplit.AutosplitError, match=words):
        autosplit.plan(snapshot(recipe), **SMALL | options)


def test_a_draft_beside_mtp_is_refused(snapshot):
    with pytest.raises(autosplit.AutosplitError, match="either a second model or MTP"):
        autosplit.plan(snapshot("qwen35@8 exl3"), mtp=True, draft=snapshot("tiny exl3"), **SMALL)


@pytest.mark.slow
def test_auto_is_the_least_that_fits_and_is_what_a_miss_offers(snapshot):
    model = snapshot(EXPERTS)
    chosen = autosplit.plan(model, cpu_moe="auto", **SMALL)
    assert chosen.flags[chosen.flags.index("--moe_cpu_offload") + 1] == str(chosen.cpu_moe)
    assert autosplit.check(model, chosen.split, cpu_moe=chosen.cpu_moe, **SMALL).fits
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(model, cpu_moe=chosen.cpu_moe - 1, **SMALL)
    assert ("--cpu-moe", str(chosen.cpu_moe)) in [remedy.flags for remedy in miss.value.plan.remedies]


@pytest.mark.slow
def test_the_number_counts_only_layers_with_experts(snapshot):
    assert autosplit.plan(snapshot("nemotron_nano@7 exl3"), cpu_moe="all", **SMALL).cpu_moe == 3


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["auto", 12])
def test_experts_have_to_fit_in_ram_because_the_loader_copies_them(layers, snapshot):
    with pytest.raises(autosplit.DoesNotFit, match="System RAM is short") as miss:
        autosplit.plan(snapshot(EXPERTS), cpu_moe=layers, **SMALL | {"ram": "1.2GB"})
    assert not any("from disk" in remedy.description for remedy in miss.value.plan.remedies)


@pytest.mark.slow
def test_a_profile_keeps_both_options(snapshot):
    saved = autosplit.plan(snapshot(EXPERTS), cpu_moe="auto", mtp=True, **SMALL)
    autosplit.save_profile("offloaded", saved)
    again = autosplit.plan(profile="offloaded", gpus=SMALL["gpus"], platform="linux", ram="64GB")
    assert (again.split, again.cpu_moe, again.mtp) == (saved.split, saved.cpu_moe, True)
