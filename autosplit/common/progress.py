"""Progress reports, and a bar to show them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Progress = Callable[[int, int], None]  # steps done, and how many there are


@contextmanager
def progress_bar(title: str) -> Iterator[Progress | None]:
    """A bar on standard error from the first report until the last. None if that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with ExitStack() as stack:
        bars: list[Any] = []

        def report(done: int, total: int) -> None:
            if not bars:
                from rich import console, progress

                columns = (title, progress.BarColumn(), progress.MofNCompleteColumn())
                bars.append(progress.Progress(*columns, console=console.Console(stderr=True), transient=True))
                stack.enter_context(bars[0]).add_task("", total=total)
            bars[0].update(bars[0].task_ids[0], completed=done, total=total)
            if done == total:
                stack.close()

        yield report
