import pytest

from support.checkpoints import GUANACO, write_folder, write_snapshot_of
from support.checkpoints.gguf_files import snapshot_of

RECIPES = {
    "70b": "llama-3.3-70b exl2 --bits 4.5",
    "72b": "qwen2.5-72b exl2 --bits 4.25",
    "32b-v3": "qwen3-32b@16 exl3",
    "8b-v3": "llama-3.1-8b exl3",
    "plain": "llama-3.1-8b@4 fp16",
    "ring": "ring exl3",
    "eager": "gemma-2-27b@4 gptq",
    "guanaco": GUANACO,
    "70b-gptq": "llama-2-70b@40 gptq",
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Snapshots stand in for the folders."""
    folder = tmp_path_factory.mktemp("models")
    for name, recipe in RECIPES.items():
        write_snapshot_of(recipe, folder / f"{name}.json")
    for name in ("llama-3-70b", "qwen3-30b-a3b", "gemma-3-12b"):
        snapshot_of(name, folder / f"{name}.json")
    write_folder("tiny exl3", folder / "draft")
    return folder
