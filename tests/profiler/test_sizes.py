"""Sizes and shapes, from tensors alone."""

import json
from dataclasses import replace

import pytest

from autosplit import AutosplitError
from autosplit.loaders import LOADERS, build_loader
from autosplit.loaders.contract.settings import Target
from autosplit.profiler import read_model
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.from_safetensors import build_model
from autosplit.profiler.model.layers import MixerKind
from autosplit.profiler.sources.safetensors import Tensor
from autosplit.profiler.sources.snapshot import write_snapshot
from support.checkpoints import GUANACO, gguf_files, headers_of, write_folder, write_snapshot_of

KIB = 1024


def profile(recipe, **config):
    return build_model(headers_of(recipe, **config))


def edited(recipe, *, drop=(), add=None, **config):
    headers = headers_of(recipe, **config)
    tensors = {k: t for k, t in headers.files["model.safetensors"].items() if not any(word in k for word in drop)}
    tensors |= {name: Tensor("F16", (64, 256), 32768) for name in add or ()}
    return replace(headers, files={"model.safetensors": tensors})


@pytest.mark.parametrize(
    ("recipe", "label"),
    [
        ("tiny fp16", "FP16"),
        ("tiny gptq --bits 3 --group-size -1", "GPTQ 3-bit"),
        ("tiny gptq --legacy --unlabelled", "GPTQ 4-bit"),
        ("tiny gptq --bits 8 --zero-bias", "GPTQ 8-bit"),
        ("tiny awq --unlabelled", "AWQ 4-bit"),
        ("tiny exl2 --bits 5 --unlabelled --stale-index --shard-gb 0.0005", "EXL2 4.9"),
        ("tiny exl3 --bits 4 --stock-rates --shard-gb 0.0005", "EXL3 4.1"),
    ],
)
def test_a_folder_is_accounted_for_to_the_byte(recipe, label, folder):
    checkpoint = read_model(folder(recipe))
    stored = 0
    for file in folder(recipe).glob("*.safetensors"):
        data = file.read_bytes()
        stored += len(data) - 8 - int.from_bytes(data[:8], "little")
    outside = (checkpoint.embedding, checkpoint.norm, checkpoint.head)
    assert sum(part.nbytes for part in (*checkpoint.layers, *outside)) == stored
    assert checkpoint.format_label.startswith(label)
    shapes = {(matrix.role, matrix.inputs, matrix.outputs) for matrix in checkpoint.matrices()}
    assert {("k", 256, 128), ("up", 256, 512), ("down", 512, 256)} <= shapes


@pytest.mark.parametrize(
    ("recipe", "layers", "cache_per_token", "tied"),
    [
        (GUANACO, 80, 2560 * KIB, False),
        ("yi-34b-200k exl2 --bits 3.0", 60, 240 * KIB, False),
        ("mixtral-8x7b awq", 32, 128 * KIB, False),
        ("qwen3-32b exl3", 64, 256 * KIB, False),  # head_dim is not hidden / heads
        ("gemma-2-27b gptq", 46, 368 * KIB, True),
        ("opt-6.7b fp16", 32, 512 * KIB, True),
        ("dolly-v2-12b gptq", 36, 720 * KIB, False),  # one fused matrix for queries, keys and values
        ("bigcode gptq", 10, 5 * KIB, True),
        ("gemma3 fp16", 18, 72 * KIB, True),
    ],
)
def test_families(recipe, layers, cache_per_token, tied):
    checkpoint = profile(recipe)
    assert (len(checkpoint.layers), checkpoint.cache_bytes_per_token) == (layers, cache_per_token)
    assert (checkpoint.head is None) == tied


def test_a_vision_tower_is_not_counted_as_layers():
    checkpoint = profile("gemma3 fp16")
    assert sum(module.nbytes for module in checkpoint.others) == 839_632_608
    assert (checkpoint.dimensions.heads, checkpoint.dimensions.head_dim) == (8, 256)


def test_a_prediction_layer_beyond_the_last_is_left_out():
    checkpoint = profile("tiny exl3", num_hidden_layers=3)
    assert len(checkpoint.layers) == 3
    assert {module.name.split(".")[2] for module in checkpoint.others} == {"3"}


def test_an_early_config():
    missing = dict.fromkeys(["max_position_embeddings", "num_key_value_heads", "tie_word_embeddings", "torch_dtype"])
    checkpoint = profile("llama-7b gptq", architectures=["LLaMAForCausalLM"], max_sequence_length=2048, **missing)
    assert (checkpoint.dimensions.max_context, checkpoint.dimensions.kv_heads) == (2048, 32)


def test_tensors_outrank_a_label():
    assert profile("tiny fp16", quantization_config={"quant_method": "gptq", "bits": 4}).format == "unquantized"


def test_an_unknown_packing_takes_its_name_from_the_nested_config():
    headers = edited("tiny fp16", text_config={"quantization_config": {"quant_method": "fp8"}})
    tensors = headers.files["model.safetensors"]
    tensors |= {k: Tensor("F8_E4M3", t.shape, t.nbytes // 2) for k, t in tensors.items() if "_proj" in k}
    checkpoint = build_model(headers)
    assert (checkpoint.format, checkpoint.bits_per_weight) == ("fp8", None)


SCHEMES = {
    "latent": (MixerKind.LATENT, {"drop": ["k_proj", "v_proj"], "kv_lora_rank": 512}),
    "latent by its tensors": (
        MixerKind.LATENT,
        {"add": [f"model.layers.{i}.self_attn.kv_b_proj.weight" for i in range(4)]},
    ),
    "linear": (
        MixerKind.RECURRENT,
        {
            "drop": ["0.self_attn"],
            "add": ["model.layers.0.linear_attn.out_proj.weight"],
            "layer_types": ["linear_attention", *["full_attention"] * 3],
        },
    ),
    "none": (MixerKind.NONE, {"drop": ["1.self_attn"], "block_configs": [{}] * 4, "num_key_value_heads": None}),
    "unheard of": (MixerKind.UNKNOWN, {"layer_types": ["telepathic_attention"] * 4}),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_other_attention_is_inspected_but_refused_by_name(name, tmp_path, cli):
    scheme, changes = SCHEMES[name]
    write_snapshot(edited("tiny exl2", **changes), tmp_path / "model.json")
    inspected = cli("inspect", tmp_path / "model.json", "--json").json
    assert inspected["unsized_attention"] == [scheme.value]
    assert inspected["cache_bytes_per_token"] == (3 * 512 if scheme is MixerKind.NONE else None)
    assert cli("inspect", tmp_path / "model.json").status == 0
    refused = cli("plan", tmp_path / "model.json", "--gpus", "3090")
    assert refused.status == 2 and scheme.value in refused.err


@pytest.mark.parametrize(
    ("drop", "named"),
    [
        (["layers.1.", "layers.2."], "layers 1-2 of 4"),
        (["layers.3.mlp.up"], "model.layers.3.mlp.up_proj"),
        (["layers.0.self_attn"], "model.layers.0.self_attn.k_proj"),
        (["2.mlp.down_proj.scales"], "model.layers.2.mlp.down_proj.scales"),
        (["lm_head"], "lm_head"),
        (["embed_tokens"], "embeddings"),
    ],
)
def test_missing_tensors_are_named(drop, named):
    with pytest.raises(AutosplitError, match="incomplete") as error:
        build_model(edited("tiny gptq", drop=drop))
    assert named in str(error.value)


@pytest.mark.parametrize("value", ["four", -4, 2.5, [4], True, 1e999])
def test_a_bad_number_in_the_config_is_named(value):
    with pytest.raises(AutosplitError, match="num_hidden_layers"):
        profile("tiny fp16", num_hidden_layers=value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows(encoding, tmp_path):
    config = write_folder("tiny gptq", tmp_path / "m", author="Zoë") / "config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2, ensure_ascii=False)
    config.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_model(config.parent).headers.config["author"] == "Zoë"


def test_a_snapshot_equals_its_folder_without_the_authors_path(tmp_path, cli):
    model = write_folder("tiny exl2 --shard-gb 0.0005", tmp_path / "m", _name_or_path="/home/someone/secret")
    original = cli("inspect", model, "--json", "--save", tmp_path / "s.json").json
    assert cli("inspect", tmp_path / "s.json", "--json").json == original
    assert "secret" not in (tmp_path / "s.json").read_text()


def test_saving_never_replaces_another_kind_of_file(tmp_path, cli):
    config = write_folder("tiny gptq", tmp_path / "m") / "config.json"
    before = config.read_bytes()
    assert cli("inspect", config.parent, "--save", config).status == 2
    assert config.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 2}, "Upgrade autosplit"),
        ({"files": {"a": {"b": [1]}}}, "damaged"),
        ({"kind": 1}, "not a model"),
    ],
)
def test_a_bad_snapshot(change, message, tmp_path):
    path = write_snapshot_of("tiny fp16", tmp_path / "s.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(AutosplitError, match=message):
        read_model(path)


def test_a_config_without_heads():
    with pytest.raises(AutosplitError, match="num_attention_heads"):
        profile("tiny gptq", num_attention_heads=None, num_key_value_heads=None)


GEMMA_3_FULL_LAYERS = [5, 11, 17]


@pytest.mark.parametrize(
    ("recipe", "config", "full_layers"),
    [
        ("gemma3 exl2", {}, GEMMA_3_FULL_LAYERS),
        ("gemma3 exl2", {"sliding_window_pattern": 9}, [8, 17]),
        ("gemma3 exl2", {"layer_types": ["full_attention"] + ["sliding_attention"] * 17}, [0]),
        ("gemma-2-27b@4 exl2", {}, [1, 3]),
        ("tiny exl2", {"sliding_window": 64}, []),
        ("tiny exl2", {"sliding_window": 64, "use_sliding_window": False}, [0, 1, 2, 3]),
        ("tiny exl2", {"sliding_window": 64, "sliding_window_pattern": "LLLG"}, [3]),
    ],
)
def test_which_layers_slide(recipe, config, full_layers):
    model = build_model(headers_of(recipe, **config))
    assert [layer.index for layer in model.layers if not layer.window] == full_layers


def test_every_loader_slides_the_same_layers_of_gemma_3():
    """ExLlamaV2's model.py, transformers' Gemma3TextConfig and llama.cpp all take every sixth layer as full."""

    def built(name, headers):
        return build_loader(LOADERS[name], describe_model(headers), Target())

    v2_modules = built("exllamav2", headers_of("gemma3 exl2"))._weights.modules
    gguf = built("llama.cpp", gguf_files.headers_of(gguf_files.model_named("gemma-3-12b", layers=18)))
    for slides in (
        [module.sublayers[0].windowed for module in v2_modules[:-1:2]],
        [layer.attention.window for layer in built("transformers", headers_of("gemma3 fp16"))._model.layers],
        [layer.window for layer in gguf.model.layers],
    ):
        assert [index for index, each in enumerate(slides) if not each] == GEMMA_3_FULL_LAYERS
