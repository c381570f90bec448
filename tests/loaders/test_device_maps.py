"""Device maps, and what becomes of a max_memory."""

import pytest

import autosplit
from autosplit.adapters.recipe import map_lines
from autosplit.api.request import read_request
from autosplit.loaders.hf import cost
from autosplit.loaders.split_text import parse_max_memory
from autosplit.memory.allocator import PAGE
from support.costs import cost_of

CARDS = {"gpus": "2x3090", "platform": "linux", "context": 512}


@pytest.mark.parametrize(
    ("given", "gib", "warning"),
    [
        ("24000MB,24000MB", [22.352, 22.352], "decimal"),
        ("24gb 24GB", [2.794, 22.352], "bits"),
        ("17GiB, 24000MiB", [17, 23.438], None),
        ("17.2,24", [17.2, 24], None),
        ("24G,24G", [24, 24], "would fail"),
        ('{0: "17GiB", 1: "24GiB", "cpu": "99GiB"}', [17, 24], "CPU"),
        ({1: 2**30}, [0, 1], None),
    ],
)
def test_sizes_mean_what_they_do_to_accelerate(given, gib, warning):
    split = parse_max_memory(given, 2)
    assert split.numbers == pytest.approx(gib, abs=0.001)
    assert warning in split.warnings[0] if warning else not split.warnings


def test_a_max_memory_for_a_card_that_is_not_there():
    with pytest.raises(autosplit.AutosplitError, match="device 2"):
        parse_max_memory({0: "1GiB", 2: "1GiB"}, 2)


def test_a_spill_to_the_cpu_never_fits(snapshot):
    verdict = autosplit.check(snapshot("llama-7b gptq"), "1gb,24gb", loader="autogptq", **CARDS)
    assert not verdict.fits and "CPU or the disk" in verdict.problem


def test_a_remedy_with_flags_fits_even_where_no_max_memory_gives_the_plan(snapshot):
    model, options = snapshot("llama-13b@18 fp16"), {"gpus": "12GB,8GB", "platform": "linux", "loader": "transformers"}
    verdict = autosplit.check(model, "12,8", context=8192, **options)
    assert not verdict.fits and "autosplit plan" in verdict.remedies[0].description
    (flags,) = [remedy.flags for remedy in verdict.remedies if remedy.flags]
    assert autosplit.check(model, "12,8", context=flags[1], **options).fits
    assert "rebalanced" in autosplit.plan(model, context=8192, **options).warnings[0]


@pytest.mark.parametrize(
    ("recipe", "assume", "first", "last"),
    [
        ("tiny fp16", None, ["model.embed_tokens", "model.rotary_emb"], ["model.norm", "lm_head"]),
        ("tiny fp16", "transformers=4.38.2", ["model.embed_tokens"], ["model.norm", "lm_head"]),
        ("tiny_tied fp16", None, ["model.embed_tokens", "model.rotary_emb", "lm_head"], ["model.norm"]),
    ],
)
def test_the_map_names_every_module_and_keeps_a_tied_head_with_the_embeddings(recipe, assume, first, last, snapshot):
    plan = autosplit.plan(snapshot(recipe), assume=assume, strategy="spread", **CARDS)
    ends = {name: card for name, card in plan.device_map.items() if ".layers." not in name}
    assert plan.loader == "transformers" and ends == dict.fromkeys(first, 0) | dict.fromkeys(last, 1)
    assert len(plan.device_map) == len(ends) + 4 and plan.load_kwargs["device_map"] == plan.device_map
    names = {}
    exec("\n".join(map_lines(plan.device_map)), names)
    assert list(names["device_map"].items()) == list(plan.device_map.items())


def test_an_old_release_gathers_the_cache_on_the_first_card(snapshot):
    options = CARDS | {"loader": "autogptq", "strategy": "spread", "assume": "transformers=4.30.2,auto-gptq=0.2.2"}
    plan = autosplit.plan(snapshot("llama-7b@8 gptq"), **options)
    assert [gpu.cache_bytes for gpu in plan.gpus] == [8 * 4 * 4096 * 512, 0]


@pytest.mark.parametrize(
    ("options", "backend"),
    [({}, "gptq_marlin"), ({"platform": "windows"}, "gptq_exllama_v2"), ({"gpus": "P40"}, "gptq_exllama_v2")],
)
def test_gptqmodel_is_held_to_the_kernel_that_was_planned(options, backend, snapshot):
    assert (
        autosplit.plan(snapshot("tiny gptq"), loader="gptqmodel", **CARDS | options).load_kwargs["backend"] == backend
    )


def test_expandable_segments_are_asked_for_only_where_they_work(snapshot, monkeypatch):
    def plan(**more):
        return autosplit.plan(snapshot("llama-3.1-8b@8 fp16"), **CARDS | {"gpus": "12GB"} | more)

    usual = plan()
    assert usual.env == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert not plan(platform="wsl2").env and not plan(assume="torch=2.0").env
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert plan().memory_max_context > usual.memory_max_context


def test_a_profile_keeps_the_map_rather_than_the_closest_max_memory(snapshot):
    options = {"gpus": "12GB,6GB", "platform": "linux"}
    plan = autosplit.plan(snapshot("llama-13b@18 fp16"), context=2048, **options)
    autosplit.save_profile("map", plan)
    assert autosplit.plan(profile="map", **options).device_map == plan.device_map
    verdict = autosplit.check(profile="map", **options)
    assert verdict.fits and verdict.device_map == plan.device_map


@pytest.mark.parametrize("split", [None, "24"])
def test_expandable_segments_are_offered_only_where_they_are_enough(split, snapshot, monkeypatch):
    model, options = snapshot("yi-34b-200k@9 gptq"), {"gpus": "10GB", "platform": "linux", "loader": "transformers"}

    def offered(context):
        try:
            miss = autosplit.check(model, split, context=context, **options) if split else None
            miss = miss or autosplit.plan(model, context=context, **options)
        except autosplit.DoesNotFit as error:
            miss = error.plan
        assert not miss.fits
        return any("expandable_segments" in remedy.description for remedy in miss.remedies)

    with monkeypatch.context() as patch:
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        longest = autosplit.plan(model, **options).context
    assert offered(longest) and not offered(longest + 512)


def test_a_card_with_only_the_head_does_not_run_the_norm(snapshot):
    options = CARDS | {"loader": "transformers", "context": 16384}
    request = read_request(snapshot("qwen2.5-72b@4 fp16"), options)
    loader = request.loader
    assert loader.blocks[-1].modules == ("lm_head",)
    assert cost_of(request, 16384, 5, 6).working < 16384 * 8192 * 2  # the hidden state alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "gpus", "least"),
    [
        ("qwen3-32b gptq", "3x12GB", 14_848),
        ("gemma-2-27b gptq", "11GB,11GB,6GB", 2944),
        ("gemma-2-27b gptq", "6GB,24GB,8GB", 5120),
    ],
)
def test_the_longest_context_can_be_asked_for(recipe, gpus, least, snapshot):
    model, options = snapshot(recipe), {"loader": "transformers", "gpus": gpus, "platform": "linux"}
    longest = autosplit.plan(model, **options).context
    assert longest >= least
    for context in (longest, longest - 8):
        assert autosplit.plan(model, context=context, **options).memory_max_context == longest


@pytest.mark.parametrize(
    ("recipe", "loader"),
    [("llama-13b@40 fp16", "transformers"), ("qwen3-32b awq", "gptqmodel"), ("gemma-2-27b gptq", "transformers")],
)
def test_expandable_segments_waste_no_more_than_is_assumed_where_their_replay_is_skipped(recipe, loader, snapshot):
    request = read_request(snapshot(recipe), CARDS | {"loader": loader})
    replays, run = request.loader._replays, range(len(request.loader.blocks))
    runtime = request.loader._conditions(request.settings).runtime((8, 6))
    weights = replays.weights.load(run, 0, False, None).memory.held
    for context in (1000, 5000, 21000):
        trace = replays._make_trace(runtime, replays.share_of(run), context)
        in_pages = replays._need_with_expandable_segments(trace, run, 0) + 2 * PAGE
        assert in_pages < weights + trace.peak_live + cost._MOST_IN_PAGES
