"""Compute a profile report's figures from the measured steps."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from statistics import median
from typing import Any

import torch
from torch import nn

from ...core.placement import is_accelerator, words_for
from ...core.summary import in_time, inventory_of, plural
from ...replay.step.captured_step import CapturedStep
from ..planner import NoRoom
from ..profile_report import BranchProfile, ProfileReport
from ..timeline import Span
from . import suggestion
from .inspection import Inspection
from .kernels import ProfiledStep
from .lanes import bubbles_of, covered, spans_of
from .launch_queue import longest_delay
from .matching import name_kernels
from .sections import names_of, sections_of
from .stopwatch import Branch, Key, Stopwatch, Thread
from .subjects import Subject
from .verdict import Evidence, judge

_PHASES = ("forward", "backward", "update")
_USUAL_BANDWIDTH = 16e9  # That of PCIe 3.0, for want of a copy that is large enough to measure.
_MEASURABLE_BYTES = 2**20
_SMALL_OPERATION = 2**14  # In elements.
_BUSY = 0.3  # Of a core, which other programs may want too.
_NOTICEABLE = 0.1  # Of a step.


@dataclass
class Measurements:
    """Holds the raw results of all runs of a profile.

    Attributes:
        cores: How many CPU cores a step keeps busy.
        turns: Steps in which the branches ran one at a time.
        alone: Steps of the same kind, with their kernels traced.
        usual: Steps under the user's settings, with their kernels traced.
    """

    devices: list[torch.device]
    seconds: float
    loop_seconds: float
    cores: float
    inspection: Inspection
    turns: list[Stopwatch]
    alone: list[ProfiledStep]
    usual: list[ProfiledStep]


def _medians(steps: Sequence[Mapping[Any, float]]) -> dict[Any, float]:
    keys = {key for step in steps for key in step}
    return defaultdict(float, {key: median(s.get(key, 0.0) for s in steps) for key in keys})


def _host_times(watch: Stopwatch) -> dict[Any, float]:
    times: dict[Any, float] = defaultdict(float)
    for interval in watch.intervals:
        times[interval.key, interval.phase] += interval.end - interval.start
    inside = covered((interval.start, interval.end) for interval in watch.intervals)
    times[None, "other"] = watch.end - watch.start - inside
    return times


def _kernel_times(run: ProfiledStep) -> dict[Any, float]:
    intervals = defaultdict(list)
    for kernel in run.kernels:
        if not kernel.copied:
            intervals[kernel.key, kernel.phase].append((kernel.start, kernel.end))
    return {key: covered(spans) for key, spans in intervals.items()}


class Analysis:
    """Works out the figures and the verdict of a report from the measurements."""

    def __init__(
        self, subject: Subject, roots: Sequence[nn.Module], measured: Measurements
    ) -> None:
        self._subject, self._measured = subject, measured
        rounds = measured.inspection.watch.rounds
        self._sections = sections_of(subject, roots, (b.key for round_ in rounds for b in round_))
        self._rounds = [list(filter(self._is_shown, round_)) for round_ in rounds]
        self._branches = {branch.key: branch for round_ in self._rounds for branch in round_}
        self._rows = {key: self._sections[key.owner].rows[key.part] for key in self._branches}
        self._names = names_of(self._sections, self._branches)
        nouns = {section.noun for section in self._sections.values()}
        self._noun = nouns.pop() if len(nouns) == 1 else "branch"
        self._titles = {key: f"{self._noun} {name!r}" for key, name in self._names.items()}
        self._is_traced = any(run.kernels for run in measured.usual)
        self._host = _medians(list(map(_host_times, measured.turns)))
        kernels = _medians(list(map(_kernel_times, measured.alone)))
        self._times = {
            key: [(self._host if self._is_on_host(key) else kernels)[key, p] for p in _PHASES]
            for key in self._branches
        }
        inside = sum(map(sum, self._times.values()))
        # Between the branches, the host also spends time on being measured.
        self._rest = min(self._host[None, "other"], max(0.0, measured.loop_seconds - inside))
        if self._is_traced:
            self._rest = kernels[None, "other"] + measured.inspection.on_cpu[None]
        self._work = self._rest + inside
        self._run = sorted(measured.usual, key=_length)[(len(measured.usual) - 1) // 2]
        is_staged = any(branch.stages > 1 for branch in self._branches.values())
        is_staged |= any(section.inventory.chunks > 1 for section in self._sections.values())
        self._bubbles = tuple(bubbles_of(self._run)) if is_staged else ()

    def _is_shown(self, branch: Branch) -> bool:
        section = self._sections.get(branch.key.owner)
        return section is not None and branch.key.part in section.rows

    def _is_on_host(self, key: Key) -> bool:
        device = self._branches[key].device
        return not self._is_traced or (device is not None and not is_accelerator(device))

    def _critical_path(self) -> float:
        """Return the time of the longest chain of work that no overlap can shorten.

        Branches all join after forward, whereas a trainer's models never wait for one another.
        """
        calls = Counter(branch.key for branch in chain(*self._rounds))
        total = self._rest
        for phases in [slice(3)] if self._noun == "model" else [slice(1), slice(1, 3)]:
            for branches in self._rounds:
                ends: dict[Key, float] = {}
                for branch in branches:
                    seconds = sum(self._times[branch.key][phases]) / calls[branch.key]
                    if branch.key in ends:  # Its first stage is free for the next chunk earlier.
                        ends[branch.key] -= seconds * (1 - 1 / branch.stages)
                    start = max((ends.get(need, 0.0) for need in branch.needs), default=0.0)
                    ends[branch.key] = start + seconds
                total += max(ends.values(), default=0.0)
        return total

    def _overlap_and_busy(self) -> tuple[float, float]:
        """Return the speed-up from overlap, and the seconds during which any work was running.

        Concurrent work counts as overlap only as far as it beats running one part at a time.
        """
        run, measured = self._run, self._measured
        lanes: dict[Any, list[tuple[float, float]]] = defaultdict(list)
        for interval in run.watch.intervals:
            if interval.key in self._branches and self._is_on_host(interval.key):
                lanes[interval.thread].append((interval.start, interval.end))
        for kernel in run.kernels:
            if not kernel.copied:
                lanes[kernel.stream, kernel.device].append((kernel.start, kernel.end))
        busy = covered(span for spans in lanes.values() for span in spans)
        saved = sum(map(covered, lanes.values())) - busy
        busy = busy + measured.inspection.on_cpu[None] if self._is_traced else _length(run)
        if not busy:
            return 1.0, busy
        is_fused = any(row.runs_as == "fused" for row in self._rows.values())
        at_once = float("inf") if is_fused else 1 + saved / busy
        return max(1.0, min(at_once, self._work / busy)), busy

    def _fill(self) -> float:
        """Return the branches' utilisation of their common device, or 0 if they have none."""
        places = {branch.device for branch in self._branches.values()}
        if len(places) > 1 or any(b.is_pinned or b.stages > 1 for b in self._branches.values()):
            return 0.0
        if not self._measured.devices:
            cores = min(torch.get_num_threads(), os.cpu_count() or 1)
            return min(1.0, self._measured.cores / cores)
        kernels = [k for k in self._measured.alone[-1].kernels if k.key and not k.copied]
        total = sum(kernel.end - kernel.start for kernel in kernels)
        return sum(k.fill * (k.end - k.start) for k in kernels) / total if total else 0.0

    def _is_in_python(self) -> bool:
        """Tell whether Python takes most of the CPU's time.

        This goes by the operations' sizes, since times would give another verdict on each run.
        """
        inspection = self._measured.inspection
        is_small = inspection.elements < _SMALL_OPERATION * inspection.operations
        return self._measured.cores > _BUSY and is_small

    def _keeps_cpu_busy(self) -> bool:
        """Tell whether the branches run one after another on the CPU, and wait for nothing."""
        intervals = self._run.watch.intervals
        threads = {interval.thread for interval in intervals if interval.key in self._branches}
        return not self._measured.devices and len(threads) == 1 and self._measured.cores > _BUSY

    def _largest(self, best: float) -> tuple[str, float]:
        """Return a description of the longest part of a step, and its share of all work."""
        shares = {self._titles[key]: sum(times) for key, times in self._times.items()}
        shares["what lies outside any branch"] = self._rest
        name = max(shares, key=shares.__getitem__)
        if shares[name] < best / 2:
            return f"one path, whose longest part is {name},", best / self._work
        return name, shares[name] / self._work if self._work else 1.0

    def _waits(self) -> list[str]:
        waits = sorted(self._measured.inspection.waits, key=lambda wait: wait.key is None)
        titles = self._titles
        return [f"{what}, in {titles[key]}," if key in titles else what for key, what in waits]

    def _held_back(self) -> str | None:
        delay = longest_delay([k for k in self._run.kernels if k.key in self._names])
        if delay is None or delay.seconds < _NOTICEABLE * _length(self._run):
            return None
        deep, late = (self._titles[kernel.key] for kernel in delay[:2] if kernel.key)
        return (
            f"The launch queue held {delay.late.device} back: the host waited for room behind "
            f"{deep}, and launched {late} {in_time(delay.seconds)} later."
        )

    def _branch_profiles(self) -> dict[Key, BranchProfile]:
        copied, peaks = Counter[Key | None](), self._measured.inspection.peaks
        for branch in chain(*self._rounds):
            copied[branch.key] += branch.copied
        for kernel in self._measured.alone[-1].kernels:
            copied[kernel.key] += kernel.copied
        return {
            key: BranchProfile(
                self._names[key],
                str(branch.device) if branch.device and branch.stages == 1 else None,
                self._rows[key].runs_as,
                **dict(zip(_PHASES, self._times[key], strict=True)),
                host=sum(self._host[key, phase] for phase in _PHASES),
                copied=copied[key],
                memory=self._sections[key.owner].kept[key.part] + peaks[key],
            )
            for key, branch in self._branches.items()
        }

    def _reasons(self) -> Iterator[str]:
        obj = self._subject.obj
        inventory = inventory_of(obj) if isinstance(obj, CapturedStep) else None
        if inventory and self._is_traced and not inventory.is_replaying:
            yield from inventory.summaries[0].notes
        yield from (reason for section in self._sections.values() for reason in section.reasons)

    def _replay(self) -> str:
        is_static = any(section.is_static for section in self._sections.values())
        if isinstance(self._subject.obj, CapturedStep) or (is_static and self._noun == "model"):
            return "step"
        return "branches" if is_static else "none"

    def _notes(self) -> Iterator[str]:
        if self._measured.devices and not self._is_traced:
            yield "The profiler shows no kernels for these devices, so times are the host's."
        for lane, bubbles in groupby(self._bubbles, lambda span: span.lane):
            seconds = in_time(sum(span.end - span.start for span in bubbles))
            yield f"{lane.split()[0]} idles for {seconds} of the timeline, in bubbles."
        if self._measured.inspection.watch.is_checkpointed:
            yield "Under checkpointing, backward times are not told apart rightly by branch."

    def _spans(self) -> tuple[Span, ...]:
        seen = {interval.key for interval in self._run.watch.intervals}
        unseen = {k for k, row in self._rows.items() if k not in seen and row.runs_as != "fused"}
        if unseen:
            name_kernels(self._run.kernels, self._measured.alone[-1].kernels, unseen)
        return spans_of(self._run, self._names, Thread.current()) + self._bubbles

    def report(self) -> ProfileReport:
        measured, notes, sections = self._measured, list(self._notes()), self._sections.values()
        branches, best = self._branch_profiles(), self._critical_path()
        copies = [kernel for kernel in self._run.kernels if kernel.copied]
        copied, copying = sum(k.copied for k in copies), covered((k.start, k.end) for k in copies)
        bandwidth = copied / copying if copied >= _MEASURABLE_BYTES else _USUAL_BANDWIDTH
        seconds = {key: sum(times) for key, times in self._times.items()}
        known = self._rounds, seconds, measured.inspection
        problems = [suggestion.problem_of(section, *known) for section in sections]
        try:
            suggested, moves = suggestion.suggest(problems, bandwidth, None)
        except NoRoom as error:
            suggested, moves = suggestion.as_it_is(problems), False
            notes.append(f"No other placement is suggested: {error}.")

        overlap, busy = self._overlap_and_busy()
        reasons, waits = list(self._reasons()), self._waits()
        facts = Evidence(
            seconds=measured.seconds,
            overlap=overlap,
            possible=self._work / best if best else 1.0,
            largest=self._largest(best),
            noun=self._noun,
            idle=max(0.0, 1 - (busy + copying) / measured.seconds) if self._is_traced else None,
            fill=self._fill(),
            copy_seconds=copying,
            copied=copied,
            is_in_python=self._is_in_python(),
            keeps_cpu_busy=self._keeps_cpu_busy(),
            wait=waits[0] if waits else None,
            replay=self._replay(),
            is_obstructed=bool(reasons) and self._replay() != "none",
            is_sequential=any(section.strategy == "sequential" for section in sections),
            has_better_placement=moves,
            has_branches=bool(branches),
            held_back=self._held_back(),
        )
        verdict = judge(facts)
        notes += [f"{wait} waits for the GPU." for wait in waits[verdict.kind == "host sync" :][:3]]
        devices = dict.fromkeys(b.device for b in self._branches.values() if b.device is not None)
        if any(branch.stages > 1 for branch in self._branches.values()):
            devices = dict.fromkeys(measured.devices)
        places = words_for(list(devices or sorted(measured.inspection.devices, key=str)))
        return ProfileReport(
            name=self._subject.name,
            headline=f"{plural(len(branches), self._noun)} on {places}, {self._subject.work}",
            noun=self._noun,
            branches=tuple(branches.values()),
            seconds=measured.seconds,
            loop_seconds=measured.loop_seconds,
            best_seconds=best,
            overlap=overlap,
            possible_overlap=max(facts.possible, overlap),
            idle=facts.idle,
            verdict=verdict,
            notes=(*notes, *reasons),
            suggested_devices=suggested,
            timeline=self._spans(),
            _suggest=partial(suggestion.suggest, problems, bandwidth),
        )


def _length(run: ProfiledStep) -> float:
    return max([run.watch.end, *(kernel.end for kernel in run.kernels)]) - run.watch.start
