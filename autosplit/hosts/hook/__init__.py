"""What runs inside the host. Only the standard library may be used: hosts pin old releases of our dependencies.

sitecustomize.py makes autosplit importable only while it imports this package. So code that runs in the host must
import autosplit's modules at the top of the file, never inside a function.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from autosplit.hosts.environment import launch_in, remove_hook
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
        watcher.attach_to(host)
    elif not (host or host_in(Path()) or script.name in _INSTALLERS):
        remove_hook(os.environ)


class _Watcher:
    """An import hook that recognises the host by its first import.

    It patches each of the host's modules right after it is executed, before another module can import a name from it.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches: Patches | None = None

    def attach_to(self, host: str) -> None:
        remove_hook(os.environ)
        self._patches = _HOSTS[host](self._session).patches()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._patches is None and path and name.startswith(_PACKAGES):
            package_folder = Path(next(iter(path)))
            if host := host_in(package_folder.parent):
                self.attach_to(host)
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
