"""A progress bar that shows on a terminal or in a notebook, and otherwise only when asked."""

import time
from typing import Any

from .printing import load_rich


class Bar:
    """A progress bar. With ``wanted=None``, it appears only after ``delay`` seconds."""

    def __init__(self, title: str, total: int, wanted: bool | None, delay: float = 0) -> None:
        if wanted not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, not {wanted!r}.")
        self._title, self._total, self._wanted = title, total, wanted
        self._progress: Any = None
        self._due = None if wanted is False else time.monotonic() + (0 if wanted else delay)

    def __enter__(self) -> "Bar":
        self._start_if_due()
        return self

    def _start_if_due(self) -> None:
        if self._due is None or time.monotonic() < self._due:
            return
        self._due = None
        load_rich()
        from rich import progress
        from rich.console import Console

        console = Console()
        if self._wanted or console.is_terminal or console.is_jupyter:
            self._progress = progress.Progress(
                self._title,
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.description}", markup=False),
                console=console,
            )
            self._task = self._progress.add_task("", total=self._total)
            self._progress.start()

    def show(self, done: float, status: str | None = None) -> None:
        self._start_if_due()
        if self._progress is not None:
            self._progress.update(self._task, completed=min(done, self._total), description=status)

    def __exit__(self, *_: object) -> None:
        if self._progress is not None:
            self._progress.stop()
