"""A model on the Hugging Face Hub, read by range requests."""

from __future__ import annotations

import glob
import http.client
import json
import time
import urllib.error
import urllib.request
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, get_token

from autosplit.common.errors import AutosplitError
from autosplit.common.files import LARGEST_JSON
from autosplit.common.progress import Progress
from autosplit.common.text import listed
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.quants import TAG, SeveralQuants, matching, projectors_for, quants_in
from autosplit.profiler.sources.source import has_safetensors, in_parallel, read_config, read_weights, weight_sets

TIMEOUT_SECONDS = 20
RETRY_PAUSES = (0.5, 2.0)
_SLOWEST_BYTES_PER_SECOND = 4000
_MOST_FOLDERS = 64
_OFFLINE_FIX = "To plan offline, give a downloaded folder or a snapshot from `autosplit inspect --save`."


class _StripTokenOnRedirect(urllib.request.HTTPRedirectHandler):
    """Weights are served from a CDN, which must not see the user's token."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **kwargs: Any) -> urllib.request.Request | None:
        redirected = super().redirect_request(req, *args, **kwargs)
        if redirected and urlsplit(redirected.full_url)[:2] != urlsplit(req.full_url)[:2]:
            redirected.remove_header("Authorization")
        return redirected


class Repository:
    """A hub repository. It uses urllib, because huggingface_hub's client and exceptions change between releases."""

    remote = True

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision or "main"
        self.label = f"{repo} ({self.revision})"
        if constants.HF_HUB_OFFLINE:
            raise AutosplitError(f"{repo} is not a local path, and HF_HUB_OFFLINE forbids the hub. {_OFFLINE_FIX}")
        self._opener = urllib.request.build_opener(_StripTokenOnRedirect)
        self._token = get_token()
        self._failure: AutosplitError | None = None  # once set, later requests fail at once instead of timing out
        self._ref = quote(self.revision, safe="")
        self.sizes, folders = self._list("")
        if not has_safetensors(self):  # a large GGUF quant is often in a folder of its own
            for sizes, _ in in_parallel(self._list, folders[:_MOST_FOLDERS]):
                self.sizes |= {name: size for name, size in sizes.items() if name.lower().endswith(".gguf")}

    def _list(self, folder: str) -> tuple[dict[str, int], list[str]]:
        try:
            entries = self._api(f"tree/{self._ref}/{quote(folder)}".rstrip("/"))
            sizes = {str(entry["path"]): int(entry["size"]) for entry in entries if entry["type"] == "file"}
            return sizes, [str(entry["path"]) for entry in entries if entry["type"] == "directory"]
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
            raise AutosplitError(f"The hub's file list for {self.repo} is not readable. Check HF_ENDPOINT.") from None

    def read(self, name: str, offset: int, length: int) -> bytes:
        if not length:
            return b""
        return self._get(f"{self.repo}/resolve/{self._ref}/{quote(name)}", (offset, length))

    def where_else(self) -> str:
        branches = [name for name in self._branches() if name != self.revision]
        if not branches:
            return ""
        return (
            f" Its other branches are {listed(branches, most=30)}. "
            f"EXL2 repositories keep each bitrate on a branch: choose one, as in --revision {branches[0]}."
        )

    def _branches(self) -> list[str]:
        try:
            return sorted(str(branch["name"]) for branch in self._api("refs", explain=False)["branches"])
        except (AutosplitError, KeyError, TypeError, ValueError):
            return []

    def _api(self, path: str, *, explain: bool = True) -> Any:
        return json.loads(self._get(f"api/models/{self.repo}/{path}", None, explain=explain))

    def _get(self, path: str, span: tuple[int, int] | None, *, explain: bool = True) -> bytes:
        headers = {"User-Agent": "autosplit"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        if span:
            headers["Range"] = f"bytes={span[0]}-{sum(span) - 1}"
        pauses = iter(RETRY_PAUSES)
        while not self._failure:
            try:
                request = urllib.request.Request(f"{constants.ENDPOINT}/{path}", headers=headers)
                with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    return _body(response, span)
            except urllib.error.HTTPError as error:
                error.close()
                failure = self._explain_http_error(error, explain)
                retryable = affects_all_files = error.code == 429 or error.code >= 500
            except (OSError, ValueError, http.client.HTTPException) as error:
                reason = getattr(error, "reason", error)
                failure = AutosplitError(
                    f"{self.repo} is not a local path, and the hub cannot be reached ({reason}). "
                    f"Check the connection if you are not offline. {_OFFLINE_FIX}"
                )
                retryable = isinstance(reason, ConnectionResetError | http.client.IncompleteRead)
                affects_all_files = True
            if not retryable or (pause := next(pauses, None)) is None:
                if affects_all_files:
                    self._failure = failure
                raise failure
            time.sleep(pause)
        raise self._failure

    def _explain_http_error(self, error: urllib.error.HTTPError, explain: bool) -> AutosplitError:
        code = error.headers.get("X-Error-Code", "")
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if code == "GatedRepo":
            message = f"{self.repo} is gated. Accept its terms at https://huggingface.co/{self.repo}, then {log_in}."
        elif code == "RevisionNotFound" or (error.code == 404 and not code and self.revision != "main"):
            others = self.where_else() if explain else ""
            message = f"{self.repo} has no branch, tag or commit {self.revision!r}.{others or ' Check --revision.'}"
        elif error.code in (401, 404):
            message = (
                f"{self.repo} was not found, either as a local path or on the hub. "
                f"Check the spelling; for a private repository, {log_in}."
            )
        elif error.code == 403:
            message = f"The hub denies access to {self.repo} (HTTP 403). Check the name, then {log_in}."
        elif error.code == 429:
            message = f"The hub is limiting requests (HTTP 429). Wait a minute, or {log_in}."
        else:
            message = f"The hub answered HTTP {error.code} for {self.repo}. Try again later."
        return AutosplitError(message)


def _body(response: http.client.HTTPResponse, span: tuple[int, int] | None) -> bytes:
    if span is None:
        return _read_in_time(response, LARGEST_JSON)
    offset, length = span
    # A server that ignores ranges sends the whole file. Headers come first, so we hang up after them.
    skip = offset if response.status != 206 else 0
    data = _read_in_time(response, skip + length)[skip:]
    if len(data) < length:
        raise http.client.IncompleteRead(data, length - len(data))
    return data


def _read_in_time(response: http.client.HTTPResponse, most: int) -> bytes:
    """Read up to `most` bytes at a minimum speed. The socket's timeout alone would let a trickle go on for ever."""
    data, started = bytearray(), time.monotonic()
    while len(data) < most and (piece := response.read1(min(most - len(data), 2**20))):
        data += piece
        if time.monotonic() - started > TIMEOUT_SECONDS + len(data) / _SLOWEST_BYTES_PER_SECOND:
            raise TimeoutError("timed out")
    if len(data) < most and response.length:
        raise http.client.IncompleteRead(bytes(data), response.length)
    return bytes(data)


def read_hub(repo: str, revision: str | None, progress: Progress | None, quant: str | None = None) -> Headers:
    """`quant` is a GGUF file, its folder or its tag."""
    source = Repository(repo, revision)

    def add_origin(first: str, headers: Headers) -> Headers:
        projectors = tuple(f"{repo}/{name}" for name in projectors_for(first, source.sizes))
        return replace(headers, source=f"{repo}/{first}", revision=source.revision, projectors=projectors)

    quants = []
    if quant or not has_safetensors(source):
        quants = quants_in(source, add_origin, include_all=quant in source.sizes)
    chosen = list(matching(quants, quant)) if quant else quants
    if len(chosen) == 1:
        return chosen[0].read(progress)
    if chosen:
        first = chosen[0]
        unique_tags = (found[0] for found in TAG.finditer(first.name) if list(matching(quants, found[0])) == [first])
        tag = next(unique_tags, None)
        raise SeveralQuants(source.label, chosen, f"{repo}:{tag}" if tag else f"{repo}/{first.files[0]}")
    if quant and quants:
        raise AutosplitError(f"{repo} has no {quant}. It has {listed((each.name for each in quants), most=30)}.")
    if quant and TAG.fullmatch(quant) and not revision:  # no GGUF file has this tag, so try it as a branch name
        return read_hub(repo, quant, progress)
    if quant:
        raise AutosplitError(f"{source.label} has no GGUF model {quant}. Check the name, or give only {repo}.")
    sets = weight_sets(source)
    config = read_config(source)
    name = repo.partition("/")[2] + (f" ({revision})" if revision and revision != "main" else "")
    return Headers(name, config, read_weights(source, sets, progress), source=repo, revision=source.revision)


def download(headers: Headers) -> Path:
    """Download the weights, JSON files and tokenizer into the hub's usual cache. Code and pickles are left out."""
    from huggingface_hub import snapshot_download

    wanted, ignored = [*map(glob.escape, headers.files)], None
    repo = "/".join(headers.source.split("/")[:2])
    if repo == headers.source:  # a GGUF model's source goes on with its file, which may be in a folder and is complete
        wanted, ignored = [*wanted, "*.json", "tokenizer.model"], "*/*"
    try:
        folder = snapshot_download(repo, revision=headers.revision, allow_patterns=wanted, ignore_patterns=ignored)
    except Exception as error:  # huggingface_hub's exception classes differ between releases
        raise AutosplitError(f"Downloading {headers.source} failed: {error}\nTry again; it will resume.") from None
    return Path(folder)
