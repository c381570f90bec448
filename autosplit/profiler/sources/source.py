"""Choosing and reading a model's files, wherever they are kept."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from autosplit.common.errors import AutosplitError, Unsupported
from autosplit.common.files import LARGEST_JSON, parse_json, too_large
from autosplit.common.progress import Progress
from autosplit.common.text import listed, one_line
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import MOST_TENSORS, Tensor, read_header, too_many_tensors

_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-)(\d{1,5})(\.safetensors|\.gguf)", re.ASCII | re.IGNORECASE)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# Safetensors files that are often in a model's folder without being part of the model.
_NON_MODEL_PREFIXES = ("adapter_model", "cal_data", "hidden_states", "input_states", "consolidated", "._")
_READERS = 8  # threads
_PROBLEMS_SHOWN = 5
Header = TypeVar("Header")
Item = TypeVar("Item")
Result = TypeVar("Result")

_MODELOPT_FILE = "hf_quant_config.json"  # where ModelOpt kept its settings up to 0.29


class NoWeights(AutosplitError):
    """A folder or a revision has no weights that we read. Its folders or other branches may."""

    folders: Sequence[str] = ()  # those with safetensors files, for a revision on the hub


class Source(Protocol):
    label: str  # how messages name the place
    sizes: dict[str, int]  # of its files, by their paths within it
    remote: bool  # a remote source's files are read in parallel

    def read(self, name: str, offset: int, length: int) -> bytes: ...

    def where_else(self) -> str:
        """Return a sentence that suggests other places to look for the weights, or "" if there are none."""
        ...


def read_checkpoint(source: Source, name: str, only: str | None, progress: Progress | None) -> Headers:
    """The model in the source's safetensors files, or in the set of them that the file `only` belongs to."""
    chosen = sets = weight_sets(source)
    if only:
        chosen = [next((shards for shards in sets if only in shards), [only])]
    other_weights = tuple(shards[0] for shards in sets if shards not in chosen)
    files = read_weights(source, chosen, progress)
    return Headers(name, read_config(source), files, other_weights=other_weights)


def read_config(source: Source) -> dict[str, Any]:
    if "config.json" not in source.sizes:
        raise AutosplitError(f"{source.label} has no config.json. Download it with the weights.{source.where_else()}")
    config = _read_json(source, "config.json")
    if not config.get("quantization_config") and _MODELOPT_FILE in source.sizes:
        settings = _read_json(source, _MODELOPT_FILE).get("quantization")
        config["quantization_config"] = {**(settings if isinstance(settings, dict) else {}), "quant_method": "modelopt"}
    return config


def has_safetensors(source: Source) -> bool:
    return any(name.lower().endswith(".safetensors") for name in source.sizes)


def weight_sets(source: Source) -> list[list[str]]:
    """Group the safetensors files into sets, so that the shards of one checkpoint are together."""
    names = sorted(name for name in source.sizes if name.lower().endswith(".safetensors"))
    sets: dict[str, list[str]] = {}
    model_files = [name for name in names if not name.startswith(_NON_MODEL_PREFIXES)]
    for name in model_files or names:
        match = _SHARD.fullmatch(name)
        sets.setdefault(f"{match[1]}/{match[4]}" if match else name, []).append(name)
    if not sets:
        raise explain_no_weights(source.label, source.sizes, source.where_else())
    return list(sets.values())


def read_weights(source: Source, sets: list[list[str]], progress: Progress | None) -> dict[str, dict[str, Tensor]]:
    names = [name for shards in sets for name in shards]
    missing = [name for shards in sets for name in missing_shards(shards)]
    if missing and len(sets) == 1:
        raise missing_files(source, missing)
    files = read_all(source, names, progress, read_header, len)
    if len(sets) > 1:
        _reject_mixed_quantizations(source, sets, files)
        missing = missing or _missing_from_index(source, names)
    if missing:
        raise missing_files(source, missing)
    return files


def explain_no_weights(label: str, names: Iterable[str], where_else: str = "") -> AutosplitError:
    names = sorted(names)
    if pickles := [name for name in names if name.lower().endswith(_PICKLES) and name != "training_args.bin"]:
        return Unsupported(
            f"{label} has its weights only as pickles ({listed(pickles, most=4)}). Opening a pickle can run code, "
            f"so autosplit never does. Download a .safetensors version of the model, or convert it.{where_else}"
        )
    if partial := [name for name in names if re.search(r"\.(safetensors|gguf)\.", name) and not name.endswith(".json")]:
        return AutosplitError(f"{label} has only unfinished downloads ({listed(partial, most=4)}). Finish them first.")
    return NoWeights(
        f"{label} has no .safetensors or .gguf files.{where_else or ' Point at the model with its weights.'}"
    )


def _read_json(source: Source, name: str) -> dict[str, Any]:
    where, fix = f"{name} in {source.label}", "Correct it, or download it again."
    if source.sizes[name] > LARGEST_JSON:
        raise too_large(where, fix)
    return parse_json(source.read(name, 0, source.sizes[name]), where, fix)


def read_all(
    source: Source,
    names: list[str],
    progress: Progress | None,
    parse: Callable[[str, int, Callable[[int, int], bytes]], Header],
    count: Callable[[Header], int],
) -> dict[str, Header]:
    """Parse the header of every file, and report all the bad ones in one error.

    `count` returns the number of tensors in a header.
    """

    def read(name: str) -> Header | AutosplitError:
        try:
            return parse(one_line(name), source.sizes[name], lambda offset, length: source.read(name, offset, length))
        except AutosplitError as error:
            return error

    def collect(results: Iterable[Header | AutosplitError]) -> dict[str, Header]:
        files, problems, tensors = {}, [], 0
        for done, (name, result) in enumerate(zip(names, results, strict=True), 1):
            if isinstance(result, AutosplitError):
                problems.append(str(result))
            elif (tensors := tensors + count(result)) > MOST_TENSORS:
                raise too_many_tensors(source.label)
            else:
                files[name] = result
            if progress:
                progress(done, len(names))
        problems = list(dict.fromkeys(problems))
        hidden = len(problems) - _PROBLEMS_SHOWN
        if hidden > 1:
            problems[_PROBLEMS_SHOWN:] = [f"{hidden} more files have faults too."]
        if problems:
            raise AutosplitError("\n".join(problems))
        return files

    if not source.remote:
        return collect(map(read, names))
    if progress:
        progress(0, len(names))
    return collect(in_parallel(read, names))


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in threads, in order. Unlike an executor's threads, these do not block Ctrl-C if a request stalls."""
    from multiprocessing.pool import ThreadPool

    with ThreadPool(_READERS) as pool:
        yield from pool.imap(function, items)


def missing_shards(shards: list[str]) -> list[str]:
    matches = [match for name in shards if (match := _SHARD.fullmatch(name))]
    if not matches:
        return []
    stem, digits, of, count, suffix = matches[0].groups()
    present = {int(match[2]) for match in matches}
    expected = range(int(count)) if 0 in present else range(1, int(count) + 1)
    return [f"{stem}{index:0{len(digits)}}{of}{count}{suffix}" for index in expected if index not in present]


def _missing_from_index(source: Source, names: list[str]) -> list[str]:
    """Use the index to find missing shards whose names are not numbered.

    An index that names none of the files is ignored, because EXL2 copies the index of the unquantized model.
    """
    index = "model.safetensors.index.json"
    weight_map = _read_json(source, index).get("weight_map") if index in source.sizes else None
    wanted = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    return sorted(wanted - set(source.sizes)) if wanted & set(names) else []


def missing_files(source: Source, names: list[str]) -> AutosplitError:
    them = "them" if len(names) > 1 else "it"
    return AutosplitError(f"{source.label} is missing {listed(names)}. Download {them} into the same folder.")


def _reject_mixed_quantizations(
    source: Source, sets: list[list[str]], files: Mapping[str, Mapping[str, Tensor]]
) -> None:
    """Raise if two sets of files hold a tensor of the same name."""
    first_set_with: dict[str, int] = {}
    conflicting: set[int] = set()
    for position, shards in enumerate(sets):
        for name in shards:
            for key in files[name]:
                if first_set_with.setdefault(key, position) != position:
                    conflicting |= {first_set_with[key], position}
    if conflicting:
        names = listed(
            sets[i][0] + (" (with its other shards)" if len(sets[i]) > 1 else "") for i in sorted(conflicting)
        )
        raise AutosplitError(
            f"{source.label} holds more than one quantization of the model: {names}. A loader would mix them. "
            "Move all but one to another folder, or name the file that you mean."
        )
