"""Placement rules, against results that the loaders' own code gave for a 65B at group size 128."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import autosplit
from autosplit.loaders import LOADERS, build_loader
from autosplit.loaders.contract.encoding import Landing, Room
from autosplit.loaders.contract.info import SplitKind
from autosplit.loaders.contract.layout import Device, Shard
from autosplit.loaders.contract.settings import Settings, Target
from autosplit.loaders.software import PACKAGES
from autosplit.options import OPTIONS
from autosplit.profiler.model import describe_model
from support.checkpoints import gguf_files, headers_of


@cache
def loader(name, recipe=None):
    if name == "llama.cpp":
        headers = gguf_files.headers_of(gguf_files.model_named("llama-3-70b", kv_heads=64))
    else:
        headers = headers_of(recipe or ("llama-65b exl3" if name == "exllamav3" else "llama-65b gptq --act-order"))
    return build_loader(LOADERS[name], describe_model(headers), Target())


def encoding(loader, settings):
    return loader.encoding(loader.settings(settings, {}))


@pytest.mark.parametrize(("first", "layers"), [(17.2, 43), (13.31, 33), (13.32, 34), (18.8, 47), (18.81, 48)])
def test_exllama(first, layers):
    assert encoding(loader("exllama"), Settings(2048)).decode([first, 24], [])[0] == Landing((layers, 81))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "first", "settings", "blocks"),
    [
        ("llama-65b", 17.2, Settings(2048, flash_attn=True), 42 + 42),
        ("llama-65b", 17.2, Settings(2048, flash_attn=False), 40 + 39),
        ("llama-65b", 17.2, Settings(2048, batch=4, flash_attn=True), 41 + 40),
        ("llama-2-70b", 20, Settings(2048, flash_attn=True), 47 + 46),
        ("llama-2-70b", 20, Settings(32768, flash_attn=True), 45 + 45),
        ("llama-2-70b", 20, Settings(131072, flash_attn=True), 38 + 37),
    ],
)
def test_exllamav2(recipe, first, settings, blocks):
    rule = encoding(loader("exllamav2", f"{recipe} gptq --act-order"), settings)
    assert rule.decode([first, 30], []) == [Landing((blocks, 161))]


@pytest.mark.parametrize("name", ["exllama", "exllamav2", "transformers", "autogptq", "llama.cpp"])
@examples(max_examples=40)
@given(data=st.data(), context=st.integers(16, 200_000), flash_attn=st.booleans())
def test_every_placement_survives_being_printed(name, data, context, flash_attn):
    end = len(loader(name).blocks)
    placement = (*sorted(data.draw(st.lists(st.integers(0, end), max_size=5))), end)
    rule = encoding(loader(name), Settings(context, flash_attn=flash_attn))
    split = rule.encode(placement, [Room(24 * 2**30)] * len(placement))
    numbers = [float(number) for number in split.split(",")]
    takes_map = LOADERS[name].split.kind is SplitKind.DEVICE_MAP
    assert (rule.sequential(numbers) if takes_map else rule.decode(numbers, [])[0]) == Landing(placement)


@given(stops=st.lists(st.integers(1, 80), max_size=3), pages=st.sampled_from([8, 16, 128]))
@examples(max_examples=15)
def test_a_trial_can_always_land_where_it_was_asked_to(stops, pages):
    placement = (*sorted(stops), 81)
    rule, rooms = encoding(loader("exllamav3"), Settings(256 * pages)), [Room(24 * 2**30)] * len(placement)
    landings = rule.decode([float(number) for number in rule.encode(placement, rooms).split(",")], rooms)
    assert landings[0]._replace(leftovers=()) == Landing(placement) and not any(
        landing.shortfall for landing in landings
    )


@pytest.mark.parametrize("name", [name for name, info in LOADERS.items() if not info.fills_cards])
def test_the_contract(name):
    each, info = loader(name), LOADERS[name]
    settings, end = each.settings(Settings(4096, chunk=info.default_chunk), {}), len(each.blocks)
    takes_map = info.split.kind is SplitKind.DEVICE_MAP

    def cost(start, stop, settings=settings):
        return each.cost_models(settings)[0].cost(Device(0), (Shard(range(start, stop)),))

    assert each.info is info and info.package in PACKAGES and info.options <= OPTIONS.keys()
    assert [block.layer for block in each.blocks if block.has_cache] == list(range(80))
    assert each.blocks[-1].kind == "head" and all(bool(block.modules) == takes_map for block in each.blocks)
    assert takes_map or "17.2,24" in each.launch(settings, "17.2,24").flags
    whole, first, second = cost(0, end), cost(0, 30), cost(30, end)
    assert (whole.weights, whole.cache) == (first.weights + second.weights, 4096 * 2560 * 1024)
    assert whole.working < first.working + second.working and min(*whole, *first, *second) >= 0
    estimate = each.cost_models(settings)[0].estimate(range(end))
    assert estimate == pytest.approx(whole.total, rel=0.25 if takes_map else 0.05)
    sizes = [cost(0, end, replace(settings, cache=cache)).cache for cache in info.caches.names]
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    ("recipe", "name", "words"),
    [
        ("tiny exl2", "exllama", "reads only GPTQ weights. Use --loader exllamav2"),
        ("mixtral-11bx2 gptq", "exllama", "built like Llama's"),
        ("tiny_tied gptq", "exllama", "lm_head"),
        ("tiny awq", "exllamav2", "Use --loader gptqmodel, transformers or vllm."),
        ("tiny exl3", "autogptq", "Use --loader exllamav3."),
        ("tiny gptq", "exllamav3", "Use --loader exllamav2, exllama, gptqmodel, autogptq, transformers or vllm."),
        ("tiny gptq --bits 3", "exllamav2", "only at 4 bits, and this is 3-bit. Use --loader autogptq."),
        ("opt-6.7b gptq", "exllamav2", "OPTForCausalLM"),
        ("phi3 gptq", "exllamav2", "fused matrix"),
        ("mixtral-11bx2 gptq", "transformers", "leave the experts unquantized"),
        ("llama-3.1-8b gptq", "autogptq", "rope_scaling"),
        ("latent fp16", "transformers", "latent attention (MLA), which autosplit cannot size for it"),
        ("ring fp16", "transformers", "attention with sinks"),
        ("tiny gptq", "gptqmodel_hf", "Did you mean gptqmodel?"),
        ("tiny gptq", "exlama", "Did you mean exllama?"),
    ],
)
def test_what_a_loader_cannot_load_is_refused(recipe, name, words, snapshot):
    with pytest.raises(autosplit.AutosplitError) as error:
        autosplit.plan(snapshot(recipe), gpus="3090", loader=name)
    assert words in str(error.value)


@pytest.mark.parametrize(("lost", "words"), [("lm_head", "no lm_head"), ("gate_proj", "cannot find the MLP")])
def test_a_llama_needs_its_head_and_its_gates(lost, words):
    headers = headers_of("tiny exl2", tie_word_embeddings=None)
    kept = {name: tensor for name, tensor in headers.files["model.safetensors"].items() if lost not in name}
    with pytest.raises(autosplit.AutosplitError, match=words):
        build_loader(
            LOADERS["exllamav2"], describe_model(replace(headers, files={"model.safetensors": kept})), Target()
        )
