"""llama-server, as `verify` starts it and talks to it."""

from __future__ import annotations

import http.client
import json
import re
import secrets
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from autosplit.adapters.server import LOOPBACK, Failure, RequestFailed, Server
from autosplit.common.units import MIB

_ANSWER_TOKENS = 2  # the second comes from a pass with one token, which takes other kernels
_SPARE_TOKENS = 2  # a request that reaches the very end of the context is refused or cut
_HEALTH_SECONDS = 10
_LISTENING = re.compile(rf"listening on http://{re.escape(LOOPBACK)}:([1-9]\d*)\s")
_FREE = re.compile(r"using device CUDA(\d+) .* - (\d+) MiB free")
_FAILED_BUFFER = re.compile(r"allocating [\d.]+ MiB on device (\d+): cudaMalloc failed.*")
_FAILED_CALL = re.compile(r"(CUDA error: (?:out of memory|.*allocation failed))\s+.*current device: (\d+)")
_DROPPED_DRAFT = re.compile(r"failed to initialize speculative decoding.*")
_ERROR = re.compile(r"^[\d.]+ E (.+)|(GGML_ASSERT.+|\berror\b.+)", re.MULTILINE)


class LlamaServer(Server):
    variable_prefix = "LLAMA_ARG_"

    def __init__(self, program: Sequence[str], arguments: Sequence[str]) -> None:
        self.command = [*program, *arguments, "--host", LOOPBACK, "--port", "0", "-v"]
        self._key = secrets.token_hex(16)  # keeps out other users of this machine, and pages in a browser
        # Without GGML_NO_BACKTRACE, a failed assertion starts a debugger.
        self.env = {"LLAMA_API_KEY": self._key, "GGML_NO_BACKTRACE": "1"}

    def port_in(self, log: str) -> int | None:
        match = _LISTENING.search(log)
        return int(match[1]) if match else None

    def is_ready(self, port: int) -> bool:
        try:
            self._request(port, "/health", timeout=_HEALTH_SECONDS)
        except RequestFailed:
            return False
        return True

    def fill_context(self, port: int) -> None:
        try:
            properties = self._request(port, "/props")
            length = properties["default_generation_settings"]["n_ctx"] - _ANSWER_TOKENS - _SPARE_TOKENS
            token = self._request(port, "/tokenize", {"content": "a"})["tokens"][-1]
            request = {
                "prompt": [[token] * length] * properties["total_slots"],
                "n_predict": _ANSWER_TOKENS,
                "logit_bias": [[token, 100]],  # or the answer could end early, or be no valid text
                "response_fields": ["tokens_evaluated"],
            }
            answer = self._request(port, "/completion", request)
            read = min(each["tokens_evaluated"] for each in (answer if isinstance(answer, list) else [answer]))
        except (LookupError, TypeError, ValueError):
            raise RequestFailed("it does not answer as llama-server does") from None
        if read < length:
            raise RequestFailed(f"it read only {read:,} of {length:,} tokens")

    def free_at_start(self, log: str) -> dict[int, int]:
        """A draft's load prints them again, so the first count."""
        return {int(card): int(size) * MIB for card, size in reversed(_FREE.findall(log))}

    def fault_in(self, log: str) -> Failure | None:
        if call := _FAILED_CALL.search(log):
            return Failure(call[1], True, int(call[2]))
        if buffer := _FAILED_BUFFER.search(log):
            return Failure(buffer[0].strip(), True, int(buffer[1]))
        if draft := _DROPPED_DRAFT.search(log):
            return Failure(draft[0].strip())
        return None

    def last_words(self, log: str) -> str:
        if error := _ERROR.search(log):
            return (error[1] or error[2]).strip()
        return log.strip().rpartition("\n")[2] or "the process ended without a message"

    def _request(self, port: int, path: str, body: object = None, timeout: float | None = None) -> Any:
        """With http.client, which uses no proxy and follows no redirect."""
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=timeout)) as connection:
                connection.request(method, path, text, headers)
                response = connection.getresponse()
                content = response.read().decode(errors="replace")
                if response.status != http.client.OK:
                    raise RequestFailed(f"{path} gave {response.status}: {content}")
                return json.loads(content)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise RequestFailed(f"{path} failed: {error}") from None
