"""What runs inside the host. Only the standard library may be used: hosts pin old releases of our dependencies.

sitecustomize.py lends the package for one import, so every module of ours has to be imported at the top.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from autosplit.hosts.environment import launch_in, take_hook_out
from autosplit.hosts.hook.session import Patches, Session
from autosplit.hosts.hook.tabby import Tabby
from autosplit.hosts.hook.webui import WebUI
from autosplit.hosts.recognition import TABBY, WEBUI, host_in

_HOSTS: dict[str, type[WebUI] | type[Tabby]] = {WEBUI: WebUI, TABBY: Tabby}
_PACKAGES = ("modules.", "common.")
_MAIN_SCRIPTS = ("server.py", "main.py", "start.py")
_INSTALLERS = ("one_click.py", "webui.py")  # they start the web UI in another process


def install() -> None:
    watcher = _Watcher(Session(launch_in(os.environ)))
    sys.meta_path.insert(0, watcher)
    script = Path(sys.argv[0])
    host = host_in(script.parent)
    if host and script.name in _MAIN_SCRIPTS:
        watcher.claim(host)
    elif not (host or host_in(Path()) or script.name in _INSTALLERS):
        take_hook_out(os.environ)


class _Watcher:
    """Recognises the host by its first import, and patches each of its modules before any other can copy a name."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches: Patches | None = None

    def claim(self, host: str) -> None:
        take_hook_out(os.environ)
        self._patches = _HOSTS[host](self._session).patches()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (
            self._patches is None
            and path
            and name.startswith(_PACKAGES)
            and (host := host_in(Path(next(iter(path))).parent))
        ):
            self.claim(host)
        if (patch := (self._patches or {}).get(name)) is None:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                try:
                    patch(module)
                except AttributeError as error:
                    self._session.say_once(f"This release of the host is not recognised ({error}), so `auto` may fail.")

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
