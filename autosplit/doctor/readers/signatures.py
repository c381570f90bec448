"""Errors that name their own cause."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from autosplit.doctor.clue import LIKELY, SURE, Clue, Stage, Verdict
from autosplit.doctor.evidence import Setting
from autosplit.doctor.log_text import Log, shortened


class Signature(NamedTuple):
    cause: str
    pattern: str  # for a squeezed log (log_text.py)
    summary: str
    fix: str | None = None  # None for the usual one. {context} is the program's name for that setting
    stage: Stage = "load"


_FILES = (
    Signature(
        "bad-download",
        r"header_?toolarge|invalidloadkey,'v'|versionhttps://git-lfs"
        r"|invalidmagic(?:characters|number)?:?'?(?:vers|73726576|<)",
        "The file is not the weights. Most often it is a Git LFS pointer, or an error page.",
    ),
    Signature(
        "bad-download",
        r"metadataincompletebuffer|incompletemetadata|filenotfullycovered|header_?toosmall|invalidheaderlength"
        r"|dataisnotwithinthefilebounds|unexpectedlyreachedendoffile|failedfindingcentraldirectory|failedtoreadmagic"
        r"|i/oerrorreadingtensor|errorreadingfile|extendspastendoffile|:thedownloadwascutoff|exceedsremainingfilesize"
        r"|failedtoreadtensordata|exceedsfilesize",
        "A weights file is shorter than its header says: the download was cut off.",
    ),
    Signature(
        "bad-download",
        r"(?:invalid|illegal)split(?:file|count)|failedtoloadggufsplit|incompletemodel:\d|corruptedmodel:\d",
        "The GGUF is in several parts, and they are missing, renamed or joined by hand.",
        "Download all the parts, keep their names (-00001-of-0000N.gguf), and load the first. To get one file, use "
        "`llama-gguf-split --merge`: cat and copy /b do not join them.",
    ),
    Signature(
        "bad-download",
        r"whiledeserializingheader(?!:(?:header_?too|metadatainc|incompletemeta|invalidheaderlength))"
        r"|invalidheaderdeserialization|invalidmagic(?:characters|number)(?!:?'?(?:vers|73726576|<))|invalidfilemagic"
        r"|nosuchfileordirectory:.{0,200}?\.safetensors|digestmismatch|tensor'.{1,80}?'hasinvaliddata",
        "A weights file is damaged or missing.",
    ),
)
_SPLITS = (
    Signature(
        "split",
        r"insufficientspaceindeviceallocation|modeltoolargefordeviceallocation",
        "The split's numbers add up to less than the loader counts for the weights.",
    ),
    Signature(
        "split",
        r"toomanyentriesingpu_split",
        "The split has more numbers than there are cards. Decimals take a point.",
    ),
    Signature(
        "split",
        r"invaliddeviceordinal|invalidvalueformain_gpu|invaliddevice:cuda\d|inputconfigs,butsystemonlyhas"
        r"|invaliddeviceid|duplicategpudetected|localrank\d{1,3}isoutofbounds",
        "The program was told to use a card that it cannot see.",
        "Give the split one number for each visible card, and count the cards from 0. Decimals take a point. "
        "`autosplit gpus` lists the cards, and CUDA_VISIBLE_DEVICES or a container may hide some.",
    ),
    Signature(
        "split",
        r"couldnotconvertstringtofloat:'(?:auto|profile:|\[?[\d.]{1,9}(?:gi?b|;)|\[\d)",
        "The loader takes only plain numbers and commas for a split. `auto` needs `autosplit run`.",
    ),
    Signature(
        "split",
        r"wouldexceedper_process_memory_fraction",
        "The process was capped below the card's size, which is what an ExLlamaV3 split does.",
    ),
    Signature(
        "split",
        r"divisiblebytensorparallelsize|largerthanthenumberofavailablegpus|numberofrequiredgpusexceeds"
        r"|doesnotmatch(?:pp_size|num_hidden_layers)",
        "vLLM cannot divide the model among the cards in the way that was asked for.",
    ),
)
_CONTEXTS = (
    Signature(
        "context",
        r"temp_statebufferistoosmall|exceedscachesize(?!limit)|exceedstheavailablecontextsize|contextsizehasbeenexceeded"
        r"|longerthanthemaximummodellength|model'smaximumcontextlengthis|tryingtokeepthefirst\d|exceedcontextwindowof"
        r"|n_keep:\d{1,9}>=n_ctx|inputlengthexceedsthecontextlength|jobrequires\d{1,9}pages",
        "The prompt is longer than the context, or the buffers, that the model was loaded with.",
        "Send a shorter prompt, or load the model with a larger {context} if the memory allows.",
        "run",
    ),
    Signature(
        "context",
        r"greaterthanthederivedmax_model_len",
        "The context that was asked for is longer than the model's own.",
        "Lower {context} to the model's own, or configure its RoPE scaling.",
    ),
    Signature(
        "context",
        r"outofmemory(?:occurredwhen|while)warmingup|exceedsavailablemambacacheblocks",
        "The weights loaded, and there is no room for as many sequences as vLLM was told to serve at once.",
        "Lower --max-num-seqs.",
    ),
)
_CARDS = (
    Signature(
        "vram",
        r"pooledallocatorgotinternalerror|(?:tvm|mlc|relax).{0,600}?cuda:outofmemory"
        r"|cuda:outofmemory.{0,600}?(?:tvm|mlc)|insufficientgpumemoryerror",
        "TVM ran out of memory on the card: the weights, its scratch buffers and the cache do not fit. "
        "`autosplit offload mlc MODEL` finds settings that do.",
    ),
    Signature(
        "vram",
        r"somemodulesaredispatchedonthecpuorthedisk|foundmodulesoncpu/disk|tryingtooffloadthewholemodeltothedisk",
        "The automatic device map found no room on the cards for some of the weights.",
    ),
    Signature(
        "vram",
        r"memorylayoutcannotbeallocated|failedto(?:allocate|commit)memoryformodel|unabletoloadfullmodelongpu"
        r"|modelrequires[\d.]{1,9}[gm]ibbutonly",
        "Ollama found no way to fit the layers that it was to put on the cards.",
    ),
    Signature(
        "vram",
        r"noavailablememoryforthecacheblocks|toserveevenasingletoken",
        "The weights and a trial prompt took all the memory that vLLM may use, and left none for a cache.",
    ),
    Signature("vram", r"failedtoloadmodel-notenoughgpumemory", "vLLM found no room on the cards for the weights."),
    Signature(
        "peer-copy",
        r"io_page_fault|dmar:\[dma(?:read|write)|peermappingresourcesexhausted|peeraccessisnotsupported"
        r"|failedtopeerwithdevice",
        "Direct copies between the cards fail, which an IOMMU often causes.",
        stage="run",
    ),
    Signature("busy-gpu", r"cuda-capabledevice(?:s|\(s\))(?:is/)?arebusy", "The card is held by another process."),
    Signature(
        "busy-gpu",
        r"errorinmemoryprofiling",
        "Another process took or freed memory on the card while vLLM was measuring it.",
        "Start the programs that share the card one after the other, or give each a card of its own.",
    ),
)
_SYSTEM_RAM = (
    Signature(
        "pinned-memory",
        r"(?<!vulkan:)failedtoallocatepinned|cudahost(?:register|alloc).{0,60}?(?:failed|outofmemory)"
        r"|couldnotpage-lock|failedtocudahostalloc",
        "Pinned system RAM was refused. The card is not full.",
    ),
    Signature(
        "host-memory",
        r"defaultcpuallocator:(?:can.?tallocate|notenough)|pagingfileistoosmall|(?:os|win)error1455|std::bad_alloc"
        r"|(?<!bytes\):)cannotallocatememory|mem_buffer!=null|_malloc:insufficientmemory|runtime:outofmemory"
        r"|notenoughmemoryresourcesareavailable|erroroutofhostmemory|errorloadingmodel:badallocation"
        r"|ncclwarnfailedtomalloc",
        "System RAM, or Windows' page file, ran out. The cards did not.",
    ),
    Signature(
        "host-memory",
        r'outofmemory:kill|oom-?kill(?!ed"?:false|-?disable)|exit(?:ed)?(?:with)?(?:code|status)[:=]?(?:137|-9)(?!\d)'
        r"|signal:killed|noderunninglowonmemory",
        "The process was killed, which Linux does when system RAM runs out.",
    ),
    Signature(
        "host-memory",
        r"requiresmoresystemmemory|modelrequesttoolargeforsystem|modelistoolargeforsystemmemory",
        "Ollama refused the model: the part that stays off the cards needs more system RAM than is available.",
    ),
    Signature(
        "host-memory",
        r"(?:stopped|aborted)duetoinsufficientsystemresources|notenoughresourcesto(?:load|run)(?:the)?model",
        "LM Studio refused the load: by its own estimate, the model and its context need more memory than is free.",
        "Unload other models, lower Context Length, or use a smaller quantization. If the estimate is wrong, relax "
        "the model loading guardrails in the settings.",
    ),
    Signature(
        "host-memory",
        r"errorwhile(?:creating|attachingto)sharedmemorysegment|insufficientspacein/dev/shm"
        r"|failedtoextend/dev/shm",
        "The processes of the cards talk through /dev/shm, which is too small.",
        "Start the container with --ipc=host, or with --shm-size 8g.",
    ),
)
_OTHER_ERRORS = (
    Signature(
        "unknown",
        r"unknownmodelarchitecture|unknownpre-tokenizertype|unknownprojectortype|hasinvalidggmltype"
        r"|wrongnumberoftensors;|missingtensor'",
        "The program cannot read this model file. Usually the model is newer than the program.",
        "Update the program. If it is up to date, get a GGUF that was made for it.",
    ),
    Signature(
        "unknown",
        r"nokernelimageisavailable|driverversionisinsufficient|compiledwithanunsupportedtoolchain"
        r"|error:invaliddevicefunction",
        "This build of the program does not suit the card or its driver.",
        "Update the driver, or install a build for this card's compute capability.",
    ),
    Signature(
        "unknown",
        r"failedtoinitializecuda:(?!outofmemory|cudadriverversion)",
        "CUDA did not start, so the program has no cards and runs on the CPU.",
        "`autosplit doctor` checks the driver. A container needs --gpus all, and CUDA_VISIBLE_DEVICES may hide cards.",
    ),
    Signature(
        "unknown",
        r"unhandled(?:cuda|system)error|watchdogcaughtcollectiveoperationtimeout",
        "NCCL failed, and did not say why. A full card can be the reason.",
        "Run it again with NCCL_DEBUG=INFO, and give that log. If it hangs, try NCCL_P2P_DISABLE=1.",
    ),
)
SIGNATURES = (*_FILES, *_SPLITS, *_CONTEXTS, *_CARDS, *_SYSTEM_RAM, *_OTHER_ERRORS)
# These need the edges of words or of lines, so they are for a line's own text.
_MEMORY_ERROR = re.compile(r"\b(?:_Array)?MemoryError\b")
_KILLED = re.compile(r"(?:.{0,80}?: line \d{1,9}: +\d{1,9} +)?Killed\b|(?:zsh: |\[\d\] +\d{1,9} )killed ")
_KILLS_ITSELF = r"gotfatalsignalfromworker"  # as vLLM does after any error in a worker


def read(log: Log, setting: Setting) -> Iterator[Clue]:
    context = setting.program.context if setting.program else "context"
    for cause, pattern, summary, fix, stage in SIGNATURES:
        verdict = Verdict(SURE, cause, summary, fix and fix.format(context=context))
        for match in log.latest(pattern):
            yield Clue(verdict, match.start(), (log.quote_lines(*match.span()),), stage)
    kills_itself = log.find_last(_KILLS_ITSELF)
    for line in log.lines:
        if _MEMORY_ERROR.search(line.text):
            verdict = Verdict(SURE, "host-memory", "System RAM ran out. The cards did not.")
        elif line.level != "lower" and _KILLED.match(line.text):
            if kills_itself and kills_itself.start() < line.start:
                continue
            verdict = Verdict(LIKELY, "host-memory", "Linux killed the process, which it does when the RAM runs out.")
        else:
            continue
        yield Clue(verdict, line.start, (shortened(line.text),))
