"""The report that ``profile`` returns, and its rendering for the terminal, rich and Jupyter."""

import json
import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import torch

from ..core.pickles import public
from ..core.printing import WIDTH, Report, preformatted
from ..core.summary import in_bytes, in_time, plural, printable
from . import timeline
from .drawing import table
from .profiling import suggestion
from .timeline import Span

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_MOST_ROWS = 16


@public
@dataclass(frozen=True)
class BranchProfile:
    """One branch's time and memory per step, measured with no other branch running.

    Attributes:
        forward: Its device's seconds in forward. Likewise ``backward``, and a trainer's ``update``.
        host: The seconds that the host takes to launch all three phases eagerly.
        copied: The bytes copied between devices for it, gradients included.
        memory: Its weights and optimizer state, and the peak of the tensors that it makes.
    """

    name: str
    device: str | None
    runs_as: str
    forward: float
    backward: float
    update: float
    host: float
    copied: int
    memory: int


@public
@dataclass(frozen=True)
class Verdict:
    """Names what limits a step's speed, and what to do about it.

    ``kind`` is one of those in docs/profile.md. ``remedy`` is None if there is none.
    """

    kind: str
    finding: str
    remedy: str | None


@public
@dataclass(frozen=True, repr=False)
class ProfileReport(Report):
    """Holds and prints what ``profile`` measured. Times are in seconds, for one step.

    Attributes:
        loop_seconds: The plain loop's time.
        best_seconds: The devices' time along the critical path.
        overlap: The parts' summed times alone, over the time in which any ran. 1 is no overlap.
        possible_overlap: The overlap of a step that takes only as long as the critical path.
        idle: The share of a step in which no device works, if GPUs take part.
        suggested_devices: For ``.place``, or a trainer's ``devices=``. If several modules have
            branches, a dict of these by their paths.
    """

    name: str
    headline: str
    noun: str
    branches: tuple[BranchProfile, ...]
    seconds: float
    loop_seconds: float
    best_seconds: float
    overlap: float
    possible_overlap: float
    idle: float | None
    verdict: Verdict
    notes: tuple[str, ...]
    suggested_devices: Any
    timeline: tuple[Span, ...]
    _suggest: partial[tuple[Any, bool]] = field(compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_suggest": suggestion.to_state(*self._suggest.args)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_suggest"], dict):  # Older files hold the function itself.
            arguments = suggestion.from_state(state["_suggest"])
            vars(self)["_suggest"] = partial(suggestion.suggest, *arguments)

    def suggest_devices(self, free: Mapping[Any, float]) -> Any:
        """Suggest a placement, given each device's free bytes. The devices need not exist here."""
        if not free or not all(isinstance(size, Real) and size >= 0 for size in free.values()):
            raise ValueError(f'free is {free!r}.\nPass bytes by device, as {{"cuda:0": 8e9}}.')
        return self._suggest({str(torch.device(name)): size for name, size in free.items()})[0]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as a JSON file that Perfetto opens."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump(timeline.as_trace(self.timeline), file)

    def _renderables(self, console: "Console", options: Any) -> Iterator["RenderableType"]:
        from rich.text import Text

        width = min(options.max_width, WIDTH)
        yield Text.assemble((printable(self.name), "bold"), f": {self.headline}")
        drawing = timeline.as_text(self.timeline, self._letters(), width)
        for line in (*self._figures(width), "", *drawing, "", *self._words(width)):
            yield Text(line)

    def _repr_html_(self) -> str:
        top = "\n".join([f"{printable(self.name)}: {self.headline}", *self._figures(WIDTH)])
        picture = timeline.as_svg(self.timeline, self._letters())
        bottom = "\n".join(self._words(WIDTH))
        return f"<div>{preformatted(top)}{picture}{preformatted(bottom)}</div>"

    def _letters(self) -> dict[str, str]:
        """Assign a letter to each of the slowest branches, which are the ones listed by name."""
        ranked = sorted(
            self.branches, key=lambda branch: -branch.forward - branch.backward - branch.update
        )
        shown = {branch.name for branch in ranked[:_MOST_ROWS]}
        names = [branch.name for branch in self.branches if branch.name in shown]
        return dict(zip(names, ascii_uppercase, strict=False))

    def _figures(self, width: int) -> Iterator[str]:
        yield ""
        if self.branches:
            yield from (*self._table(width), "")
        speed = f"{self.loop_seconds / (self.seconds or 1):.2f}x the plain loop's speed"
        yield f"Measured       {in_time(self.seconds):>9}  {speed}"
        yield f"Plain loop     {in_time(self.loop_seconds):>9}"
        yield f"Critical path  {in_time(self.best_seconds):>9}  the best that overlap can reach"
        yield f"Overlap        {self.overlap:>8.2f}x  of a possible {self.possible_overlap:.2f}x"
        if self.idle is not None:
            yield f"Idle           {self.idle:>9.0%}  of a step, no device works"

    def _table(self, width: int) -> Iterator[str]:
        letters = self._letters()
        times = ["forward", "backward", "update", "host"]
        times = [name for name in times if any(getattr(branch, name) for branch in self.branches)]
        titles = list(map(str.title, [f"  {self.noun}", "device", *times, "copied", "memory"]))

        def row(name: str, group: list[BranchProfile]) -> list[str]:
            devices = {branch.device or "-" for branch in group}
            seconds = (sum(getattr(branch, time) for branch in group) for time in times)
            sizes = sum(branch.copied for branch in group), sum(branch.memory for branch in group)
            device = devices.pop() if len(devices) == 1 else "-"
            return [name, device, *map(in_time, seconds), *map(in_bytes, sizes)]

        shown = (branch for branch in self.branches if branch.name in letters)
        rows = [row(f"{letters[b.name]} {printable(b.name)}", [b]) for b in shown]
        if others := [branch for branch in self.branches if branch.name not in letters]:
            rows.append(row(f"+ {plural(len(others), 'other')}", others))
        return table([[titles], rows], width, names=[0], first_number=2)

    def _words(self, width: int) -> Iterator[str]:
        remedy = self.verdict.remedy and f"Remedy: {self.verdict.remedy}"
        for text in filter(None, (self.verdict.finding, remedy, *self.notes)):
            yield from textwrap.wrap(printable(text), width, break_on_hyphens=False)
