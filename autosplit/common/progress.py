"""Progress reports, and a bar to show them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Progress = Callable[[int, int], None]  # called with the steps done and the total number of steps


@contextmanager
def progress_bar(title: str) -> Iterator[Progress | None]:
    """Yield a callback that draws a bar on standard error, or None if standard error is not a terminal.

    The bar appears at the first report and disappears at the last.
    """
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
