"""A progress bar for long runs, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from npusim.base.text import printable

DELAY_SECONDS = 0.5
_inside = ContextVar("inside_progress", default=False)


@contextmanager
def progress(title: str, total: int, show: bool = True) -> Iterator[Callable[[], None]]:
    """Yields what to call after each of `total` steps. Only the outermost bar shows."""
    visible = show and not _inside.get() and sys.stderr is not None and sys.stderr.isatty()
    started, done = time.monotonic(), 0
    update: Callable[[int], None] | None = None

    def advance() -> None:
        nonlocal done, update
        done += 1
        if update is None and visible and time.monotonic() - started > DELAY_SECONDS:
            update = _open_bar(stack, title, total)
        if update:
            update(done)

    with ExitStack() as stack:
        stack.callback(_inside.reset, _inside.set(True))
        yield advance


def _open_bar(stack: ExitStack, title: str, total: int) -> Callable[[int], None]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = stack.enter_context(
        Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    )
    task = bar.add_task(escape(printable(title)), total=total)
    return lambda done: bar.update(task, completed=done)
