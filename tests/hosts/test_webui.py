"""The hook in the small web UI, on described cards. tests/real_loaders/test_hosts.py has the loaders behind it."""

import pytest

import autosplit
from tests.hosts.driver import CARDS, start

pytestmark = pytest.mark.slow  # each test starts the host, and a planner for each load

V2 = ["--assume", "exllamav2=0.3.2,torch=2.6", *CARDS]


def planned(models, name, **options):
    options = {"context": 8192, "assume": V2[1], "gpus": "2x3090", "platform": "linux"} | options
    return autosplit.plan(models / f"{name}.json", **options).split


def webui(models, *flags, steps=(), run=V2, **settings):
    return start("webui", ["--model-dir", models, "--loader", "ExLlamav2", *flags], steps, run=run, **settings)


def test_the_founding_command(models):
    flags = ["--model", "guanaco.json", "--loader", "ExLlama", "--gpu-split", "auto"]
    session = webui(models, *flags, run=CARDS, era=2023)
    assert (session.status, session.loads) == (
        0,
        [{"load": "guanaco.json", "split": "15.7,24", "context": 2048, "torch": False}],
    )
    assert "Log-probabilities" in session.log


def test_auto_survives_other_models_numbers_and_an_idle_unload(models):
    steps = [
        ["api", "72b.json", {"gpu_split": "24,24"}],
        ["idle"],
        ["api", "72b.json", {"ctx_size": 32768, "cache_type": "q4"}],
    ]
    config = {"70b": {"gpu_split": "1,1"}}  # which the host would prefer to this spelling of the flag
    session = webui(models, "--model", "70b.json", "--gpu-split=AUTO", steps=steps, config=config)
    assert session.splits == [
        planned(models, "70b"),
        "24,24",
        "24,24",
        planned(models, "72b", context="32k", cache="q4"),
    ]
    assert "your split 24,24 is left as it is" in session.log and "--gpu-split auto" in session.log


def test_a_profile_for_an_hf_variant_serves_either_loader(models):
    options = {"context": 8192, "assume": V2[1], "gpus": "2x3090", "platform": "linux", "reserve": "2GB,0"}
    autosplit.save_profile("p", plan := autosplit.plan(models / "70b.json", loader="ExLlamav2_HF", **options))
    for loader in ("ExLlamav2_HF", "ExLlamav2"):
        session = webui(models, "--model", "70b.json", "--loader", loader, "--gpu-split", "profile:p")
        assert session.splits == [plan.split] and "the loader is" not in session.log


def test_the_webuis_own_switch_turns_sdpa_off_on_a_mix_of_generations(models):
    def is_off(gpus):
        session = webui(models, "--model", "70b.json", "--gpu-split=auto", run=[*V2, "--gpus", gpus])
        assert session.splits
        return bool(session.steps("no_sdpa"))

    assert is_off("A6000,P40") and not is_off("A6000,3090")


def test_the_page_keeps_the_word_and_shows_remedies(models):
    steps = [["pick", "70b.json"], ["click"], ["pick", "72b.json"], ["type", {"ctx_size": 65536}], ["click"]]
    steps += [["eval", "shared.args.ctx_size"]]
    session = webui(models, "--gpu-split", "auto", steps=steps, config={"70b": {"gpu_split": "20,24"}})
    assert [step["result"] for step in session.steps("pick")] == ["20,24", "auto"]
    refused = session.steps("click")[1]
    assert "- Shorten the context to" in refused["result"] and "Traceback" not in refused["result"]
    assert (refused["loaded"], session.splits, session.steps("eval")[0]["result"]) == ("70b.json", ["20,24"], 8192)


def test_the_word_can_come_from_the_box_the_yaml_or_a_profile(models):
    options = {"context": 8192, "assume": V2[1], "gpus": "2x3090", "platform": "linux", "reserve": "1.5GB,0"}
    saved = autosplit.plan(models / "70b.json", **options)
    autosplit.save_profile("my 70b", saved)
    steps = [["pick", "70b.json"], ["type", {"gpu_split": " Profile:my 70b "}], ["click"], ["api", "72b.json"]]
    steps += [["api", "70b.json", {"gpu_split": "profile:gone"}]]
    session = webui(models, steps=steps, config={"72b": {"gpu_split": "auto"}})
    assert session.splits == [saved.split, planned(models, "72b")] and saved.split != planned(models, "70b")
    assert session.steps("api")[1] == {
        "step": "api",
        "result": [400, Containing("no profile named 'gone'")],
        "loaded": "72b.json",
    }


class Containing(str):
    def __eq__(self, other):
        return str(self) in other


def test_a_miss_at_start_up_exits_with_remedies_that_work(models):
    flags = ["--model", "70b.json", "--gpu-split", "auto", "--ctx-size", 65536]
    session = webui(models, *flags)
    assert (session.status, session.loads) == (1, []) and "Traceback" not in session.log
    remedy = next(line for line in session.log.splitlines() if "--cache_type q4" in line)
    assert webui(models, *flags, *remedy.rpartition(": ")[2].split()).status == 0


def test_fit_context_holds_for_one_load(models):
    steps = [["eval", "shared.settings['truncation_length']"], ["api", "72b.json", {"cache_type": "q4"}]]
    flags = ["--model", "70b.json", "--gpu-split", "auto", "--ctx-size", 40960]
    session = webui(models, *flags, steps=steps, run=["--fit-context", *V2])
    first, second = (load["context"] for load in session.loads)
    assert 8192 < first == session.steps("eval")[0]["result"] < second == 40960
    assert f"uses a context of {first:,}" in session.log


def test_what_is_not_planned_is_said_once_and_left_to_the_host(models):
    others = [{"loader": "TensorRT_LLM"}] * 2 + [{"loader": "ExLlamav2", "enable_tp": True}]
    session = webui(models, "--gpu-split", "auto", steps=[["api", "70b.json", args] for args in others])
    assert session.splits == [None] * 3
    assert [session.log.count(word) for word in ("TensorRT_LLM", "enable_tp")] == [1, 1]


def test_the_hf_variants_have_their_own_costs(models):
    def longest(*flags):
        flags = ["--model", "70b.json", "--gpu-split", "auto", "--ctx-size", 40960, *flags]
        return webui(models, *flags, run=["--fit-context", *V2]).loads[0]["context"]

    assert longest("--loader", "ExLlamav2_HF", "--cfg-cache") < 0.7 * longest()


def test_a_reload_that_was_refused_is_tried_again(models):
    steps = [["eval", "setattr(shared.args, 'ctx_size', 99999)"], ["idle"]]
    steps += [["eval", "setattr(shared.args, 'ctx_size', 8192)"], ["retry"]]
    session = webui(models, "--model", "70b.json", "--gpu-split", "auto", steps=steps)
    assert [session.steps(name)[0]["loaded"] for name in ("idle", "retry")] == [None, "70b.json"]


def test_the_2023_page_keeps_the_working_models_name(models):
    flags = ["--model", "guanaco.json", "--loader", "ExLlama", "--gpu-split", "auto"]
    steps = [["pick", "70b-gptq.json"], ["type", {"max_seq_len": 999999}], ["click"]]
    assert webui(models, *flags, steps=steps, run=CARDS, era=2023).steps("click")[0]["loaded"] == "guanaco.json"


def test_auto_from_one_models_yaml_outlives_the_apis_reset(models):
    steps = [["api", "32b-v3.json"], ["api", "32b-v3.json", {"gpu_split": "atuo"}]]
    config = {"8b": {"gpu_split": "auto"}}
    session = webui(models, "--model", "8b-v3.json", "--loader", "ExLlamav3", steps=steps, era=2026, config=config)
    assert session.splits == ["24,0"] * 2 and "Did you mean auto?" in session.log


def test_transformers_shortens_only_a_context_that_nobody_chose(models):
    steps = [["api", "plain.json", args] for args in ({}, {"ctx_size": 100000}, {"cpu_memory": 64})]
    settings = {"run": ["--gpus", "6GB", "--platform", "linux"], "config": {"plain": {"ctx_size": 131072}}}
    session = webui(models, "--loader", "transformers", "--gpu-split", "auto", steps=steps, **settings)
    assert [step["result"][0] for step in session.steps("api")] == [200, 400, 200]
    assert 2048 <= session.loads[0]["context"] < 32768 and session.splits[1] is None


def test_bf16_leaves_less_context_where_attention_is_unfused(models):
    def longest(*flags):
        flags = ["--loader", "transformers", "--model", "eager.json", "--gpu-split", "auto", *flags]
        return webui(models, *flags, run=["--fit-context", *CARDS]).loads[0]["context"]

    assert longest("--ctx-size", 32768, "--bf16") < longest("--ctx-size", 32768)
