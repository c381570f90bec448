"""Errors that name their own cause: the cause, a pattern for a squeezed log (log_text.py), and a summary."""

SIGNATURES = (
    (
        "bad-download",
        r"header_?toolarge|invalidloadkey,'v'|versionhttps://git-lfs|invalidmagic(?:characters|number)?:?'?(?:vers|73726576)",
        "The file is not the weights. Most often it is a Git LFS pointer, or an error page.",
    ),
    (
        "bad-download",
        r"metadataincompletebuffer|incompletemetadata|filenotfullycovered|header_?toosmall|invalidheaderlength"
        r"|dataisnotwithinthefilebounds|unexpectedlyreachedendoffile|failedfindingcentraldirectory|failedtoreadmagic"
        r"|i/oerrorreadingtensor|errorreadingfile|extendspastendoffile|:thedownloadwascutoff",
        "A weights file is shorter than its header says: the download was cut off.",
    ),
    (
        "bad-download",
        r"whiledeserializingheader|invalidheaderdeserialization|failedtoloadggufsplit|invalidmagic(?:characters|number)|nosuchfileordirectory:.{0,200}?\.safetensors",
        "A weights file is damaged or missing.",
    ),
    (
        "split",
        r"insufficientspaceindeviceallocation|modeltoolargefordeviceallocation",
        "The split's numbers add up to less than the loader counts for the weights.",
    ),
    ("split", r"toomanyentriesingpu_split", "The split has more numbers than there are cards. Decimals take a point."),
    (
        "split",
        r"couldnotconvertstringtofloat:'(?:auto|profile:|\[?[\d.]+(?:gi?b|;)|\[\d)",
        "The loader takes only plain numbers and commas for a split. `auto` needs `autosplit run`.",
    ),
    (
        "context",
        r"temp_statebufferistoosmall|exceedscachesize|exceedstheavailablecontextsize",
        "The prompt is longer than the context, or the buffers, that the model was loaded with.",
    ),
    (
        "pinned-memory",
        r"failedtoallocatepinned|cudahost(?:register|alloc).{0,60}?(?:failed|outofmemory)",
        "Pinned host memory was refused. The card is not full.",
    ),
    (
        "host-memory",
        r"defaultcpuallocator:(?:can.?tallocate|notenough)|pagingfileistoosmall|(?:os|win)error1455|std::bad_alloc"
        r"|(?<!bytes\):)cannotallocatememory|outofmemory:kill|oom-?kill|failedtoallocatecpubuffer"
        r"|exit(?:ed)?(?:with)?(?:code|status):?137",
        "The host's RAM, or Windows' page file, ran out. The cards did not.",
    ),
    (
        "vram",
        r"pooledallocatorgotinternalerror|(?:tvm|mlc|relax).{0,600}?cuda:outofmemory|cuda:outofmemory.{0,600}?(?:tvm|mlc)|insufficientgpumemoryerror",
        "TVM ran out of memory on the card: the weights, its scratch buffers and the cache do not fit. "
        "`autosplit offload mlc MODEL` finds settings that do.",
    ),
    (
        "vram",
        r"somemodulesaredispatchedonthecpuorthedisk|foundmodulesoncpu/disk|tryingtooffloadthewholemodeltothedisk",
        "The automatic device map found no room on the cards for some of the weights.",
    ),
    (
        "peer-copy",
        r"io_page_fault|dmar:\[dma(?:read|write)|peermappingresourcesexhausted|peeraccessisnotsupported",
        "Direct copies between the cards fail, which an IOMMU often causes.",
    ),
    ("busy-gpu", r"cuda-capabledevice(?:s|\(s\))(?:is/)?arebusy", "The card is held by another process."),
)
