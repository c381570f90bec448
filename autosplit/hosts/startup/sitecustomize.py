"""`autosplit run` puts this folder on PYTHONPATH, so every Python between it and the host runs this file.

It must not fail, whatever the Python, and the interpreter's own sitecustomize has to run all the same.
"""

import importlib
import os
import sys
from importlib.util import module_from_spec
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def _install() -> None:
    """Import the hook without autosplit's dependencies, then remove autosplit from sys.modules.

    That leaves the name free, in case the host has its own copy of autosplit.
    """
    package = sys.modules["autosplit"] = type(sys)("autosplit")
    package.__path__ = [str(_HERE.parent.parent)]
    try:
        hook = importlib.import_module("autosplit.hosts.hook")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "autosplit"]:
            del sys.modules[name]
    hook.install()


def _run_shadowed_sitecustomize() -> None:
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
try:
    if "AUTOSPLIT_RUN" in os.environ and sys.hexversion >= 0x030A0000:
        _install()
    elif "AUTOSPLIT_RUN" in os.environ:
        sys.stderr.write("autosplit: this Python is older than 3.10, so `auto` will not work in it.\n")
finally:
    _run_shadowed_sitecustomize()
