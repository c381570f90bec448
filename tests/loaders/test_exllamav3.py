"""What ExLlamaV3 keeps for each kind of layer, and what differs between its releases."""

import pytest

import autosplit
from autosplit.api.request import read_request
from support.checkpoints import write_snapshot_of

MIB = 2**20


def plan(model, **options):
    return autosplit.plan(model, **{"gpus": "48GB", "platform": "linux", "context": 8192} | options)


@pytest.mark.parametrize(
    ("typed", "cache", "bits", "flag"),
    [
        ("Q4", "q4", (4, 4), "4"),
        ("q8_q4", "q8_q4", (8, 4), "8,4"),
        ("6, 3", "q6_q3", (6, 3), "6,3"),
        ("2", "q2", (2, 2), "2"),
    ],
)
def test_keys_and_values_have_widths_of_their_own(typed, cache, bits, flag, snapshot):
    result = plan(snapshot("llama-3.1-8b exl3"), cache=typed)
    assert (result.cache, result.cache_bytes_per_token) == (cache, 32 * 1024 * (sum(bits) + 1) // 8)
    assert result.flags[result.flags.index("--cache_quant") + 1] == flag


@pytest.mark.parametrize("typed", ["fp8", "q9", "q1", "q4_q4_q4"])
def test_other_caches_are_refused(typed, snapshot):
    with pytest.raises(autosplit.AutosplitError, match="q2 to q8"):
        plan(snapshot("tiny exl3"), cache=typed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "per_token", "per_sequence"),
    [
        ("ring", 6 * 4 * 512, 6 * 4 * 512 * 768),
        ("gemma4", 3 * 4 * 1024, 15 * 4 * 2048 * 1536),
        ("gemma-2-27b", 46 * 4 * 2048, 0),  # a window, but no ring
        ("latent", 14 * 2 * (512 + 64), 0),
        ("recurrent", 4 * 4 * 1024, 12 * (2 * MIB + 2 * 8192 * 5)),
        ("laguna@4", 4 * 1024, 3 * 4 * 1024 * 1024),
        ("nemotron_nano@6", 4 * 256, 3 * (4 * MIB + 2 * 6144 * 5)),
        ("qwen4@4", 4 * 512 + 2 * 128 + 64, 3 * (3 * MIB + 2 * 10240 * 5) + 2 * 10240 * 9),
        ("deci", 3 * 4 * (512 + 512 + 256), 0),
    ],
)
def test_the_cache_of_each_kind_of_attention(name, per_token, per_sequence, snapshot):
    result = plan(snapshot(f"{name} exl3"), batch=2)
    assert result.cache_bytes_per_token == per_token
    assert result.gpus[0].cache_bytes == 2 * (8192 * per_token + per_sequence)
    assert any("max_batch_size=2" in warning for warning in result.warnings) == bool(per_sequence)


def test_the_cache_is_made_of_pages_and_holds_a_chunk(snapshot):
    result = plan(snapshot("tiny exl3"), context=1000)
    assert (result.context, result.cache_tokens, result.load_kwargs["max_chunk_size"]) == (1000, 1024, 1024)
    assert result.cache_kwargs == {"max_num_tokens": 1024}
    assert plan(snapshot("llama-3.1-8b exl3"), gpus="6GB", context=None).context % 256 == 0


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        ("Lfm2ForCausalLM", "short convolutions"),
        ("GlmMoeDsaForCausalLM", "an indexer that several layers share"),
        ("NewForCausalLM", "NewForCausalLM"),
    ],
)
def test_what_the_rig_cannot_run_is_refused_by_name(architecture, words, tmp_path):
    with pytest.raises(autosplit.AutosplitError, match=words):
        plan(write_snapshot_of("tiny exl3", tmp_path / "model.json", architectures=[architecture]))


def test_an_old_release_refuses_what_was_only_run_on_a_new_one(snapshot):
    with pytest.raises(autosplit.AutosplitError, match=r"only from release 1\.4\.2"):
        plan(snapshot("recurrent exl3"), assume="exllamav3=0.0.30")


def test_a_number_includes_the_draft_only_in_old_releases(snapshot):
    def last_number_needed(release):
        options = {
            "gpus": "48GB",
            "context": 32768,
            "draft": snapshot("qwen3_draft exl3"),
            "assume": f"exllamav3={release}",
        }
        request = read_request(snapshot("llama-3.1-8b exl3"), options)
        return next(n for n in range(8, 16) if request.planner.judge(request.settings_at(32768), str(n)).fits)

    assert last_number_needed("1.4.1") - last_number_needed("1.6.5") == 4  # its weights and 3.5 GiB of cache


@pytest.mark.slow
def test_a_number_stays_below_the_room_in_which_the_next_layer_would_leave_slabs(snapshot):
    model, options = snapshot("many_experts exl3 --bits 7"), {"gpus": "6GB,6GB,6GB", "platform": "linux"}

    def first_card(split, release="1.6.5"):
        return autosplit.check(model, split, context=8192, assume=f"exllamav3={release}", **options).gpus[0]

    undone, left, always_left = first_card("2.57,6,6"), first_card("2.7,6,6"), first_card("2.57,6,6", "1.5.1")
    assert undone.layers == left.layers == always_left.layers
    assert min(left.peak_bytes, always_left.peak_bytes) > undone.peak_bytes + 128 * MIB
    request = read_request(model, options)
    planned = request.planner.judge(request.settings_at(8192), (undone.layers, 10, 17))
    assert first_card(planned.split).peak_bytes == undone.peak_bytes


@pytest.mark.slow
def test_a_card_is_held_back_by_one_layer_where_its_last_two_need_the_same(snapshot):
    model, draft = (snapshot(f"{name} exl3 --bits 4.0") for name in ("llama-3.3-70b", "llama-3.1-8b"))
    machine = {"gpus": "12GB,12GB,8GB,24GB", "platform": "windows", "assume": "exllamav3=1.6.5"}
    plan = autosplit.plan(model, draft=draft, context=8960, **machine)
    assert plan.max_context >= 10_240


def test_a_card_with_a_single_block_can_be_held_back(snapshot):
    model = snapshot("mixtral-11bx2@18 exl3 --bits 2.96 --seed 12")
    options = {"gpus": "2348MiB,2810MiB,2147MiB,2625MiB", "platform": "linux", "overhead": "300MiB", "chunk": 1024}
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.plan(model, context=65536, **options)


@pytest.mark.parametrize(
    ("release", "states"), [("1.4.2", 5 * 4), ("1.6.0", 5 * 4), ("1.6.1", 2 * 4), ("1.7.4", 2 * 2)]
)
def test_how_many_states_a_release_keeps_to_undo_four_guesses(release, states, snapshot):
    def cache(**more):
        return plan(snapshot("qwen35@4 exl3"), assume=f"exllamav3={release}", **more).gpus[0].cache_bytes

    in_states = cache(mtp=True) - 2 * 8192 * 4 * 1024  # beside the model's one layer of attention, and the head's
    assert in_states // (3 * 48 * 128 * 128) == states


def test_the_margin_variable_is_followed_offered_and_passed_on(snapshot, monkeypatch):
    model, machine = snapshot("llama-3.1-8b exl3"), {"gpus": "8GB", "assume": "exllamav3=1.6.5"}
    longest = plan(model, context=None, **machine).context
    with pytest.raises(autosplit.DoesNotFit, match="EXL3_AUTOSPLIT_MARGIN_MB=0"):
        plan(model, context=longest + 256, **machine)
    monkeypatch.setenv("EXL3_AUTOSPLIT_MARGIN_MB", "0")
    assert plan(model, context=longest + 256, **machine).env["EXL3_AUTOSPLIT_MARGIN_MB"] == "0"
    monkeypatch.setenv("EXL3_AUTOSPLIT_MARGIN_MB", "512")
    assert plan(model, context=None, **machine).context == longest - 256 * MIB // (32 * 4096)
