"""Finding and describing projectors, and choosing among a repository's files as llama.cpp does."""

import pytest

from autosplit.common.errors import AutosplitError, Unsupported
from autosplit.loaders.llama_cpp.projector.cost import largest_image, projector_cost
from autosplit.profiler.model.projector import describe_projector
from autosplit.profiler.sources import hub, read_headers
from autosplit.profiler.sources.folder import Folder
from autosplit.profiler.sources.quants import llama_cpp_choice, projectors_for
from support.checkpoints.gguf_files import TINY, write_gguf
from support.checkpoints.gguf_projectors import PROJECTORS, write_projector


def read(model):
    return read_headers(model, None, None)


def described(name, folder, width=2816, **changes):
    return describe_projector(read(write_projector(name, folder / "mmproj.gguf", width, **changes)))


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("m-Q8_0 m-UD-Q4_K_M m-Q4_K_M", None, "m-Q4_K_M"),
        ("m-Q2_K m-Q8_0", None, "m-Q8_0"),
        ("m-Q6_K m-Q2_K imatrix", None, "m-Q2_K"),
        ("dflash-m-Q8_0 eagle3-m-Q8_0 mmproj-Q8_0 mtp-m-Q8_0 z-Q8_0", "q8_0", "z-Q8_0"),
        ("m-BF16 m-F16", "F16", "m-F16"),
        ("m-Q4_K_M-imat", "Q4_K_M", "m-Q4_K_M-imat"),
        ("Q5_K/m-Q5_K-00002-of-00002 Q5_K/m-Q5_K-00001-of-00002", "Q5_K", "Q5_K/m-Q5_K-00001-of-00002"),
        ("m-Q4_K_M", "Q4_K", None),
        ("mmproj-F16", None, None),
    ],
)
def test_the_file_that_llama_cpp_downloads(names, tag, chosen):
    files = ["README.md", *(f"{name}.gguf" for name in names.split())]
    assert llama_cpp_choice(sorted(files), tag) == (chosen and f"{chosen}.gguf")


def test_drafts_are_no_quants_but_can_be_named(tmp_path):
    draft = write_gguf(TINY, tmp_path / "mtp-m-Q8_0.gguf")
    assert read(tmp_path).name == "mtp-m-Q8_0"
    write_gguf(TINY, tmp_path / "m-Q8_0.gguf")
    assert read(tmp_path).name == "m-Q8_0"
    assert read(draft).name == "mtp-m-Q8_0"


def test_the_nearest_folder_and_then_the_nearest_bits_come_first():
    names = ["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-Q8_0.gguf", "a/mmproj-F32.gguf"]
    found = projectors_for("a/m-Q4_K_M.gguf", [*names, "b/mmproj-Q4_0.gguf"])
    assert found == names[::-1]


def test_a_folder_of_many_models_prefers_the_same_name(tmp_path):
    names = ["mmproj-Gemma-3-12B-F32.gguf", "mmproj-F16.gguf", "mmproj-gemma-3-4b-Q8_0.gguf"]
    for name in names:
        (tmp_path / name).touch()  # they are not read
    model = write_gguf(TINY, tmp_path / "gemma-3-12b-it-Q4_K_M.gguf")
    assert read(model).projectors == tuple(str(tmp_path / name) for name in names)


def test_only_a_quants_folder_looks_one_up(tmp_path):
    projector = write_projector("gemma-3", tmp_path / "mmproj-F16.gguf", 256)
    assert read(write_gguf(TINY, tmp_path / "UD-Q4_K_XL" / "m.gguf")).projectors == (str(projector),)
    assert read(write_gguf(TINY, tmp_path / "other" / "m.gguf")).projectors == ()


def test_a_hub_models_projector_can_be_read_again(tmp_path, monkeypatch):
    write_gguf(TINY, tmp_path / "m-Q4_K_M.gguf")
    write_projector("gemma-3", tmp_path / "mmproj-F16.gguf", 256)
    repository = Folder(tmp_path)
    repository.revision = "main"
    monkeypatch.setattr(hub, "Repository", lambda repo, revision: repository)
    (name,) = read("some/model").projectors
    assert name == "some/model/mmproj-F16.gguf"
    assert describe_projector(read(name)).kinds == ("gemma3",)


@pytest.mark.parametrize("name", PROJECTORS)
def test_every_kind_is_described_and_sized(name, tmp_path):
    spec = described(name, tmp_path)
    assert spec.has_width(2816) and not spec.has_width(5376)
    assert spec.kinds == tuple(filter(None, (PROJECTORS[name].kind, PROJECTORS[name].audio)))
    cost = projector_cost(spec, (8, 6), flash=True, ubatch=512)
    assert cost.weights >= (tmp_path / "mmproj.gguf").stat().st_size - 2**20
    assert cost.persistent and not cost.temporary


@pytest.mark.parametrize(
    ("name", "width", "most", "words"),
    [
        ("qwen3.5", 5120, None, "4,096 tokens (2048 x 2048 pixels)"),
        ("qwen3.5", 5120, 1024, "1,024 tokens (1024 x 1024 pixels)"),
        ("gemma-3", 5376, 64, "256 tokens (896 x 896 pixels)"),
        ("gemma-4", 2816, None, "512 tokens (about 1056 x 1056 pixels)"),
        ("gemma-4-e4b", 2560, None, "1,120 tokens (about 1584 x 1584 pixels)"),
        ("mistral-small", 5120, 9000, "3,025 tokens (1540 x 1540 pixels)"),
    ],
)
def test_the_largest_image(name, width, most, words, tmp_path):
    assert largest_image(described(name, tmp_path, width), ubatch=512, image_max_tokens=most) == words


def test_other_files_are_refused(tmp_path):
    with pytest.raises(AutosplitError, match="is not a projector"):
        describe_projector(read(write_gguf(TINY, tmp_path / "m.gguf")))
    with pytest.raises(Unsupported, match="of type internvl"):
        projector_cost(described("gemma-3", tmp_path, kind="internvl"), (8, 6), flash=True, ubatch=512)
