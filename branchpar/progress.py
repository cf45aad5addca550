"""A progress bar that shows on a terminal or in a notebook, and otherwise only when asked."""

from typing import Any


class Bar:
    def __init__(self, title: str, total: int, wanted: bool | None) -> None:
        if wanted not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, not {wanted!r}.")
        self._title, self._total, self._wanted = title, total, wanted
        self._progress: Any = None

    def __enter__(self) -> "Bar":
        if self._wanted is False:
            return self
        # rich is imported on first use, to keep `import branchpar` quick.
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
        return self

    def show(self, done: float, status: str | None = None) -> None:
        if self._progress is not None:
            self._progress.update(self._task, completed=done, description=status)

    def __exit__(self, *_: object) -> None:
        if self._progress is not None:
            self._progress.stop()
