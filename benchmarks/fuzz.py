"""Coverage-guided fuzzing of one parser, and of the plan that is made from what it reads. Linux only.

    .venv/bin/python -m benchmarks.fuzz TARGET SECONDS

TARGET is a function of support/fuzzing.py: safetensors_header, gguf_header, config, size, split or log.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["autosplit"], exclude=["autosplit.memory.allocator", "autosplit.solver"]):
    from support import fuzzing

if __name__ == "__main__":
    target, corpus = getattr(fuzzing, sys.argv[1]), Path(tempfile.mkdtemp(prefix="fuzz-"))
    for number, sample in enumerate(fuzzing.samples()[target]):
        (corpus / str(number)).write_bytes(sample)
    limits = [f"-max_total_time={int(sys.argv[2])}", "-timeout=20", "-rss_limit_mb=1024", "-verbosity=0"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", "-print_final_stats=1", *limits], target)
    atheris.Fuzz()
