"""All that the command prints, for a few cases. `python -m support.record` compares hundreds between checkouts."""

import pytest

from support.record import snapshot_file, transcript

MACHINE = "--gpus 4090,3060 --platform linux"
COMMANDS = {
    "exllama": ("llama-33b gptq", "plan {} --loader exllama --context 8k --json"),
    "exllamav2": ("qwen3-32b exl2", "plan {} --context 16k --cache q8 --strategy spread"),
    "exllamav2-miss": ("qwen3-32b exl2", "check {} --gpu-split 24,12 --context 64k --flash-attn"),
    "exllamav3": ("recurrent exl3", "plan {} --batch 2 --strategy spread --reserve 1GB --reserve-last 2GB --json"),
    "exllamav3-program": ("ring exl3", "plan {} --context 8k --print python"),
    "llama.cpp": ("qwen3-30b-a3b gguf", "plan {} --cpu-moe 4 --print flags"),
    "llama.cpp-miss": ("llama-3-70b gguf", "plan {} --context 8k"),
    "transformers": ("llama-13b fp16", "plan {} --context 2k"),
    "autogptq": ("llama-13b gptq", "check {} --loader autogptq --max-memory 1GiB,1GiB"),
    "gptqmodel": ("qwen3-32b awq", "plan {} --context 4k --platform wsl2 --print python"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_output_is_as_recorded(name, cli, matches_record, tmp_path, monkeypatch):
    recipe, command = COMMANDS[name]
    file, write = snapshot_file(recipe)
    write(tmp_path / file)
    monkeypatch.chdir(tmp_path)
    verb, *words = command.format(file).split()
    words = [verb, *MACHINE.split(), *words]
    result = cli(*words)
    matches_record(f"output/{name}.txt", transcript(words, result.status, result.out, result.err))
