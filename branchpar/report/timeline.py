"""Render a step's timeline as text, as an SVG picture, or as a trace for Perfetto."""

import html
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.pickles import public
from ..core.summary import in_time, plural, printable

_MOST_LANES = 14
_MARKS = {"other": "#", "copy": "~", "wait": "!", "bubble": "_"}
_WORDS = {
    "other": "other work",
    "copy": "a copy",
    "wait": "a wait for the GPU",
    "bubble": "a bubble",
}
# Black letters are legible on each, and each stands out from both white and black.
_COLOURS = ("#56b4e9", "#e69f00", "#4cc38a", "#cc79a7", "#d8c929", "#f07c5a", "#9a8cf2", "#3fc1c9")
_GREYS = {"other": "#999", "copy": "#b08968", "wait": "#e5484d", "bubble": "#ddd"}
_LEFT, _PLOT, _ROW = 130, 590, 20


@public
@dataclass(frozen=True)
class Span:
    """One bar of a timeline, in seconds from the step's start. Later spans are drawn on top.

    Attributes:
        branch: None for work outside the branches.
        phase: forward, backward, update, copy, wait, bubble or other.
        kernel: The kernel's name, if the lane is a device's stream.
    """

    lane: str
    branch: str | None
    phase: str
    start: float
    end: float
    kernel: str | None = None

    @property
    def title(self) -> str:
        return _WORDS[self.phase] if self.branch is None else f"{self.branch} {self.phase}"


def _lanes(spans: Sequence[Span]) -> dict[str, list[Span]]:
    lanes = defaultdict(list)
    for span in spans:
        lanes[span.lane].append(span)
    return lanes


def _merged(spans: Sequence[Span], gap: float) -> list[Span]:
    """Merge consecutive spans of the same branch and phase that are at most ``gap`` apart."""
    merged: list[Span] = []
    for span in spans:
        last = merged[-1] if merged else None
        is_like = last is not None and (last.branch, last.phase) == (span.branch, span.phase)
        if last is not None and is_like and last.start <= span.start <= last.end + gap:
            merged[-1] = replace(last, end=max(last.end, span.end))
        else:
            merged.append(replace(span, kernel=None))
    return merged


def _mark(span: Span, letters: Mapping[str, str]) -> str:
    if span.branch is None or span.phase in _MARKS:
        return _MARKS[span.phase]
    letter = letters.get(span.branch, "+")
    return letter if span.phase == "forward" else letter.lower()


def as_text(spans: Sequence[Span], letters: Mapping[str, str], width: int) -> Iterator[str]:
    """Yield the timeline as lines of text. Each character shows what dominates its time slot.

    ``letters`` maps a branch's name to its letter.
    """
    lanes, length = _lanes(spans), max(span.end for span in spans) or 1.0
    left = max(map(len, [*lanes, "Lane"])) + 2
    count, used = max(10, width - left - 6), set[str]()
    yield f"{'Lane':<{left}}0{in_time(length):>{count - 1}}" + "  Busy" * any(
        s.kernel for s in spans
    )
    for name, on_lane in list(lanes.items())[:_MOST_LANES]:
        cells: list[dict[str, float]] = [defaultdict(float) for _ in range(count)]
        for span in on_lane:
            first, last = (max(0.0, end) / length * count for end in (span.start, span.end))
            mark = _mark(span, letters)
            # The host's other work lies under its branches, and its waits lie on them.
            weight = 1 if span.kernel else {"other": 0.3, "wait": 2}.get(span.phase, 1)
            for cell in range(int(first), min(count, int(last) + 1)):
                cells[cell][mark] += weight * (min(last, cell + 1) - max(first, cell))
        row = "".join(max(c, key=c.__getitem__) if any(c.values()) else "·" for c in cells)
        used.update(row)
        busy = sum(span.end - span.start for span in on_lane if span.kernel) / length
        yield f"{name:<{left}}{row}" + (f"{min(busy, 1):>6.0%}" if on_lane[0].kernel else "")
    if len(lanes) > _MOST_LANES:
        yield f"and {plural(len(lanes) - _MOST_LANES, 'more lane')}"
    legend = ["A forward, a afterwards"] * any(map(str.isalpha, used))
    legend += ["+ unlisted"] * ("+" in used)
    legend += [f"{mark} {_WORDS[phase]}" for phase, mark in _MARKS.items() if mark in used]
    yield ", ".join(legend)


def as_svg(spans: Sequence[Span], letters: Mapping[str, str]) -> str:
    """Return the timeline as an SVG picture.

    Text takes the page's colour, so that the picture suits light and dark themes.
    """
    lanes, length = _lanes(spans), max(span.end for span in spans) or 1.0
    names = dict.fromkeys([*letters, *(span.branch for span in spans if span.branch is not None)])
    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}
    parts, bottom = [], len(lanes) * _ROW
    for row, (name, on_lane) in enumerate(lanes.items()):
        top = row * _ROW
        parts.append(f'<text x="0" y="{top + 13}">{html.escape(name)}</text>')
        parts.append(_box(_LEFT, top, _PLOT, 'fill-opacity="0.07"'))
        for span in _merged(on_lane, length / _PLOT / 2):
            x, size = _LEFT + span.start / length * _PLOT, (span.end - span.start) / length * _PLOT
            fill = _GREYS.get(span.phase) or colours[str(span.branch)]
            title = html.escape(f"{printable(span.title)}: {in_time(span.end - span.start)}")
            parts.append(f"<g><title>{title}</title>")
            parts.append(_box(x, top, max(size, 0.3), f'fill="{fill}"'))
            if size > 9 and span.phase != "other":
                mark = html.escape(_mark(span, letters))
                parts.append(f'<text x="{x + 1.5:.1f}" y="{top + 13}" fill="#000">{mark}</text>')
            parts.append("</g>")
    for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        place = f'x="{_LEFT + share * _PLOT}" y="{bottom + 12}" text-anchor="{anchor}"'
        parts.append(f"<text {place}>{in_time(share * length) if share else 0}</text>")
    x, top = 0, bottom + _ROW + 2
    phases = [phase for phase in _MARKS if any(span.phase == phase for span in spans)]
    legend = [
        (colours[name], f"{letter} {printable(name)[:24]}") for name, letter in letters.items()
    ]
    for fill, words in legend + [(_GREYS[phase], _WORDS[phase]) for phase in phases]:
        size = 34 + round(7.3 * len(words))
        x, top = (0, top + _ROW) if x + size > _LEFT + _PLOT else (x, top)
        parts.append(_box(x, top, 14, f'fill="{fill}"'))
        parts.append(f'<text x="{x + 19}" y="{top + 13}">{html.escape(words)}</text>')
        x += size
    return (
        f'<svg viewBox="0 0 {_LEFT + _PLOT} {top + _ROW}" width="{_LEFT + _PLOT}" role="img" '
        'aria-label="timeline" fill="currentColor" style="max-width: 100%; font: 12px monospace">'
        f"{''.join(parts)}</svg>"
    )


def _box(x: float, top: int, width: float, style: str) -> str:
    return f'<rect x="{x:.2f}" y="{top + 1}" width="{width:.2f}" height="{_ROW - 4}" {style}/>'


def as_trace(spans: Sequence[Span]) -> dict[str, Any]:
    """Convert spans to Chrome's trace format, with kernels nested in their branch's slice."""
    events: list[dict[str, Any]] = []
    for number, (name, on_lane) in enumerate(_lanes(spans).items(), 1):
        place = {"pid": 1, "tid": number}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **place})
        for index in range(1, len(on_lane)) if on_lane[0].kernel else ():
            # Slices have to nest, but a kernel may start just before the last one ends.
            start = max(on_lane[index].start, on_lane[index - 1].end)
            on_lane[index] = replace(
                on_lane[index], start=start, end=max(start, on_lane[index].end)
            )
        slices = [*_merged(on_lane, float("inf")), *on_lane] if on_lane[0].kernel else on_lane
        for span in slices:
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            words = {"name": span.kernel or span.title, "cat": span.phase}
            events.append({"ph": "X", **words, **times, **place, "args": {"branch": span.branch}})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
