"""Progress on standard error. A terminal gets a line that is redrawn, and a pipe or a JSON log a record at times."""

import io
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from ropeway.cli.terminal.screen import one_line
from ropeway.telemetry.logs import watched

if TYPE_CHECKING:
    from rich.progress import Progress

_log = logging.getLogger("ropeway.progress")
_LOG_SECONDS = 10.0


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """One line, which a log record of any process clears before it takes its place."""
    if not watched():
        with _logging(lambda: description):
            yield
        return
    from rich.progress import SpinnerColumn, TimeElapsedColumn

    with bars(SpinnerColumn("line"), TimeElapsedColumn(), description_column()) as progress:
        progress.add_task(one_line(description), total=None)
        yield


@contextmanager
def downloading(what: str) -> Iterator[Any]:
    """Yield a class for the hub library's `tqdm_class`, which reports here and draws nothing itself."""
    from huggingface_hub.utils.tqdm import tqdm
    from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn

    class Report(tqdm):
        monitor_interval = 0  # Otherwise each such class would start a thread that never ends.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            # The library also makes bars that count files, and bytes as they are compressed on the network.
            self._counts_size = options.get("unit") == "B" and not str(options.get("name")).endswith("transfer")
            self._announced = watched()
            options |= {"disable": False, "file": io.StringIO(), "position": 0, "miniters": 1}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **options: Any) -> bool:
            if self._counts_size and self.total != 0:
                progress.update(task, description=one_line(f"Downloading {what}"), total=self.total, completed=self.n)
                if not self._announced:
                    self._announced = True
                    _log.info("%s", news())
            return False

    def news() -> str:
        [state] = progress.tasks
        total = state.total or 0
        size = f": {state.completed / 1e6:,.0f} of {total / 1e6:,.0f} MB" if total >= 1e6 else ""
        return state.description + size

    with bars(description_column(), BarColumn(), DownloadColumn(), TimeRemainingColumn()) as progress:
        task = progress.add_task(one_line(f"Looking for {what}"), total=None)
        with nullcontext() if watched() else _logging(news):
            yield Report


@contextmanager
def _logging(news: Callable[[], str]) -> Iterator[None]:
    """Log the news from a thread, so that a wait in which nothing arrives is reported too."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(_LOG_SECONDS):
            _log.info("%s", news())

    threading.Thread(target=repeat, name="progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def bars(*columns: Any) -> Iterator["Progress"]:
    from rich.console import Console
    from rich.progress import Progress

    class Stderr(Console):
        def show_cursor(self, show: bool = True) -> bool:
            """Leaves it alone, since a process that is killed could not bring it back."""
            return True

    console = Stderr(stderr=True, force_terminal=watched())
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    with progress if watched() else nullcontext():
        yield progress


def description_column() -> Any:
    from rich.progress import TextColumn

    return TextColumn("{task.description}", markup=False)
