"""A progress bar on standard error, on a terminal only, and only once a run has taken a moment."""

import sys
import time
from typing import TYPE_CHECKING

from fusecli.cli.console import rich_console

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.3
_REFRESH_SECONDS = 0.1


class Bar:
    """It is drawn by the threads that report progress, and has none of its own, so workers can be forked under it."""

    def __init__(self, total: float, wanted: bool, in_bytes: bool = False) -> None:
        self._total, self._in_bytes = total, in_bytes
        self._due = time.monotonic() + _DELAY_SECONDS if wanted and sys.stderr.isatty() else float("inf")
        self._progress: Progress | None = None

    def update(self, done: float, label: str) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REFRESH_SECONDS
        self._progress = self._progress or self._build(done)
        self._progress.update(self._progress.task_ids[0], completed=done, description=label)
        if self._progress.live.is_started:
            self._progress.refresh()
        else:
            self._progress.start()

    def _build(self, done: float) -> "Progress":
        from rich import progress

        rate = [progress.TransferSpeedColumn()] if self._in_bytes else []
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            *rate,
            progress.TimeRemainingColumn(),
            console=rich_console(sys.stderr),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("", total=self._total, completed=int(done))
        return bar

    def clear(self) -> None:
        """Take the bar off the screen, until the next update."""
        if self._progress and self._progress.live.is_started:
            self._progress.stop()
