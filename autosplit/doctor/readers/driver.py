"""Out-of-memory errors from CUDA itself, cuBLAS and NCCL. They give no sizes, so the call that failed has to tell."""

from __future__ import annotations

import re
from collections.abc import Iterator

from autosplit.doctor.clue import LIKELY, PLAUSIBLE, POSSIBLE, SURE, Clue, Stage, Verdict
from autosplit.doctor.evidence import Setting, Traceback
from autosplit.doctor.fixes import fix_for
from autosplit.doctor.log_text import Log
from autosplit.doctor.readers.companions import companion_at
from autosplit.doctor.readers.pytorch import clues_at, from_phase
from autosplit.doctor.timeline import Timeline

_OUT_OF_MEMORY = (
    r"(?:cuda|rocm|hip)error:(?:outofmemory|theresourceallocationfailed)|cublas_status_alloc_failed"
    r"|(?:error|exception):cudaoutofmemory(?!\.?triedto)|cudaerror2at.{0,80}?outofmemory"
    r"|tritonerror\[cuda\]:outofmemory|(?:gpuassert|cuda_error|cudaerror):?_?out_?of_?memory"
)
_NCCL_OUT_OF_MEMORY = r"cudafailure\d{0,3}'outofmemory'|failedtocuda(?:calloc|malloc)(?:async)?\d{1,15}bytes"
_ABORT = r"(?:\.cu:\d{1,5}|hasterminated):(?:cuda|rocm)error"
_LONGEST_REPORT = 450  # ggml follows its error with the function, the source file's path and the call
_PINNED = Verdict(SURE, "pinned-memory", "Pinned system RAM was refused. The words say CUDA, but the card is not full.")
_NO_START = Verdict(LIKELY, "busy-gpu", "CUDA could not even start on the card, so something else probably holds it.")
_NO_TEMPORARIES = Verdict(PLAUSIBLE, "context", "The model loaded, and left no room for a prompt's temporaries.")
_NO_ADDRESSES = Verdict(
    SURE,
    "host-memory",
    "CUDA could not reserve addresses for its pool. That is a limit on the process, and the card need not be full.",
    "Lift the limit on virtual memory (`ulimit -v unlimited`), or use a build with GGML_CUDA_NO_VMM=ON.",
)


def read(log: Log, setting: Setting, timeline: Timeline) -> Iterator[Clue]:
    for match in log.latest(_OUT_OF_MEMORY):
        if verdict := _from_ggml_call(log, match, setting):
            if verdict is _NO_TEMPORARIES:
                verdict = companion_at(log, timeline, setting, *match.span(), is_weights=False) or verdict
            stage: Stage = "run" if verdict is _NO_TEMPORARIES else "load"
            function = log.find(r"infunction", match.end(), match.end() + 40)
            stop = function.end() + 1 if function else match.end()  # with the first letter, for the whole name
            yield Clue(verdict, match.start(), (log.quote(match.start(), stop),), stage)
        else:
            trace = Traceback.before(log, match.start())
            yield from clues_at(log, *match.span(), trace, _from_traceback(trace, match, setting))
    for match in log.latest(_ABORT):
        if not log.find(r"(?:cuda|rocm)error:", match.start() - 2000, match.end() + 2000):
            in_pool = log.find(r"ggml_cuda_pool\w{0,9}(?:::|5)alloc", match.end(), match.end() + 3000)  # its backtrace
            verdict = _NO_TEMPORARIES if in_pool else _lost_reason(setting)
            yield Clue(verdict, match.start(), (log.quote_lines(*match.span()),), "run")
    for match in log.latest(_NCCL_OUT_OF_MEMORY):
        yield Clue(_from_nccl(log, match), match.start(), (log.quote_lines(*match.span()),))


def _from_ggml_call(log: Log, match: re.Match[str], setting: Setting) -> Verdict | None:
    def names(call: str) -> bool:
        return log.find(call, match.end(), match.end() + _LONGEST_REPORT) is not None

    if names(r"cudamallochost|cudahostalloc|cudahostregister"):
        return _PINNED
    if names(r"cumemaddressreserve"):
        return _NO_ADDRESSES
    if names(r"infunction(?:ggml_backend_cuda_(?:device_)?get_(?:device_)?memory|ggml_cuda_(?:set_device|init))"):
        return _NO_START
    if names(r"cumemcreate|currentdevice:|infunctionalloc|ggml_cuda_pool"):
        return _NO_TEMPORARIES
    # A buffer that does not fit has a message of its own, so what is left is a temporary.
    # Under WSL2 and in the builds of 2023, it can also be pinned memory.
    if setting.program and setting.program.runs_gguf and not setting.wsl and not match[0].startswith("cudaerror2at"):
        return _NO_START if names("cudamemgetinfo") else _NO_TEMPORARIES
    return None


def _lost_reason(setting: Setting) -> Verdict:
    """llama.cpp logs from another thread, and often aborts before that has written the error."""
    summary = (
        "The program aborted on a CUDA error, and the line with the reason is missing. This is how it ends when a "
        "prompt's temporaries do not fit, but also on other errors."
    )
    return Verdict(POSSIBLE, "unknown", summary, f"Leave more room on the card, to see: {fix_for('context', setting)}")


def _from_traceback(trace: Traceback, match: re.Match[str], setting: Setting) -> Iterator[Verdict]:
    from_driver = match[0].startswith("cudaerror")
    if trace.phase == "pinning":
        yield _PINNED
    elif from_driver and trace.phase != "starting" and setting.wsl:
        summary = "Under WSL2 this message with no figures usually means pinned system RAM."
        yield Verdict(PLAUSIBLE, "pinned-memory", summary)
    elif from_driver and trace.phase in ("starting", "loading"):
        yield _NO_START
    elif trace.phase:
        yield from from_phase(trace, setting, None, None)
    else:
        summary = (
            "Memory ran out. With no figures and no traceback, it can be the card, pinned system RAM or another "
            "program."
        )
        yield Verdict(POSSIBLE, "unknown", summary)


def _from_nccl(log: Log, match: re.Match[str]) -> Verdict:
    if log.find(r"failedtocudahostalloc", match.end(), match.end() + _LONGEST_REPORT):
        return _PINNED
    # vLLM connects its cards before it loads anything. NCCL's line may come before the traceback or after it.
    if log.find(r"ininit_(?:device|worker_distributed)", match.start() - 5000, match.end() + 5000):
        return Verdict(LIKELY, "busy-gpu", "NCCL found no room before any weights loaded, so something holds the card.")
    return Verdict(PLAUSIBLE, "context", "The model and its cache left no room on a card for NCCL's buffers.")
