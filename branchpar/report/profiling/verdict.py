"""Diagnose what limits a profiled step's speed, and choose a remedy."""

from dataclasses import dataclass

from ...core.placement import plural_of
from ...core.summary import in_bytes, in_time
from ..profile_report import Verdict

_MUCH = 0.35  # The share of a step from which copies or idling decide it.
_LITTLE_TO_GAIN = 1.4
_WELL = 0.6  # The share of the possible gain that counts as overlapping well.
_FULL = 0.7


@dataclass(frozen=True)
class Evidence:
    """Holds the figures that a verdict is drawn from.

    Attributes:
        idle: The share of a step in which no device works. None if no GPU was traced.
        fill: The share of the device that the branches use, if they all share one.
        largest: The largest piece of work in words, and its share of all.
        is_in_python: Whether the CPU is busy, but with small operations.
        keeps_cpu_busy: Whether the CPU alone computes all branches, one after another.
        wait: The first wait for a device, in words.
        replay: ``"none"``, ``"branches"`` or ``"step"``: how much the user wants replayed.
        has_better_placement: Whether the planner would move a branch.
        held_back: How a full launch queue delayed a branch, in words.
    """

    seconds: float
    overlap: float
    possible: float
    largest: tuple[str, float]
    noun: str = "branch"
    idle: float | None = None
    fill: float = 0.0
    copy_seconds: float = 0.0
    copied: int = 0
    is_in_python: bool = False
    keeps_cpu_busy: bool = False
    wait: str | None = None
    replay: str = "none"
    is_obstructed: bool = False
    is_sequential: bool = False
    has_better_placement: bool = False
    has_branches: bool = True
    held_back: str | None = None


_PLACE = "Place them as report.suggested_devices says."
_THREADS = {
    False: 'Use strategy="threads", with no random generator in common; or static=True.',
    True: "Use static=True, or models without hooks and compiled code, which get a thread each.",
}


def judge(facts: Evidence) -> Verdict:
    """Return the verdict on a profile: the first diagnosis that fits, with its remedy."""
    is_idle = facts.idle is not None and facts.idle >= _MUCH
    is_full = facts.fill >= _FULL
    if facts.held_back is not None:
        return Verdict("launch queue", facts.held_back, _THREADS[facts.noun == "model"])
    if facts.copy_seconds >= _MUCH * facts.seconds:
        return _copies(facts)
    if is_idle:
        return _host_sync(facts) if facts.wait else _launch_bound(facts)
    if facts.keeps_cpu_busy:
        return _launch_bound(facts) if facts.is_in_python else _cpu_full(facts)
    overlaps = facts.overlap >= min(2, 1 + _WELL * (max(facts.possible, _LITTLE_TO_GAIN) - 1))
    if facts.idle is None and facts.is_in_python and not overlaps:
        return _launch_bound(facts)
    if facts.possible < _LITTLE_TO_GAIN:
        return _dominated(facts)
    if overlaps:
        finding = f"Overlapping well: {facts.overlap:.1f} times the work of one at a time."
        return Verdict("overlapping", finding, _PLACE if facts.has_better_placement else None)
    if is_full:
        finding = (
            f"The device is already full: one {facts.noun} at a time uses {facts.fill:.0%} of it, "
            "so overlap cannot help."
        )
        more = "Only less work is faster here, as under autocast, or more devices."
        return Verdict("device full", finding, _PLACE if facts.has_better_placement else more)
    return _host_sync(facts) if facts.wait and not facts.is_sequential else _in_turn(facts)


def _cpu_full(facts: Evidence) -> Verdict:
    finding = "The CPU is already busy: each operation can use all cores, so overlap cannot help."
    remedy = _PLACE if facts.has_better_placement else "Only less work is faster on the CPU."
    return Verdict("device full", finding, remedy)


def _copies(facts: Evidence) -> Verdict:
    finding = (
        f"Copies dominate: moving {in_bytes(facts.copied)} between devices takes "
        f"{in_time(facts.copy_seconds)} of a step."
    )
    remedy = "Keep the inputs and outputs on the device that uses them, or make them smaller."
    return Verdict("copies", finding, remedy + f" {_PLACE}" * facts.has_better_placement)


def _host_sync(facts: Evidence) -> Verdict:
    finding = f"A host sync: {facts.wait} waits for the GPU, and nothing is launched meanwhile."
    remedy = (
        "Keep the value on the GPU, as with torch.where, or read it after the step. That also "
        "allows static=True and CapturedStep."
    )
    return Verdict("host sync", finding, remedy)


def _launch_bound(facts: Evidence) -> Verdict:
    if facts.idle is None:
        finding = "Launch-bound: the operations are so small that Python takes most of the time."
        can_fuse = facts.noun == "model" and facts.replay == "none"
        return Verdict(
            "launch-bound", finding, f"Use {'static=True' if can_fuse else 'larger batches'}."
        )
    finding = f"Launch-bound: the GPU waits for the host {facts.idle:.0%} of the time."
    if facts.is_obstructed:
        remedy = "Remove what keeps it from being replayed, which the notes name."
    elif facts.replay == "none" and facts.has_branches:
        more = "" if facts.noun == "model" else ", or CapturedStep around the whole step"
        remedy = f"Use static=True{more}."
    elif facts.replay != "step":
        remedy = "Use CapturedStep around the whole step."
    else:
        remedy = "It is replayed already, so larger batches would cost little more."
    return Verdict("launch-bound", finding, remedy)


def _dominated(facts: Evidence) -> Verdict:
    what, share = facts.largest
    finding = (
        f"One part dominates: {what} is {share:.0%} of the work, and no overlap can gain more "
        f"than {facts.possible:.2f}x."
    )
    remedy = "Make that part faster, or split it."
    if not facts.has_branches:
        remedy = "No branches ran. To time them apart, use ParallelBranches or BranchGraph."
    return Verdict("one branch", finding, remedy + f" {_PLACE}" * facts.has_better_placement)


def _in_turn(facts: Evidence) -> Verdict:
    finding = f"The {plural_of(facts.noun)} mostly take turns, though there is room for more."
    remedy: str | None
    if facts.is_sequential:
        remedy = 'Leave out strategy="sequential".'
    elif facts.has_better_placement:
        remedy = _PLACE
    elif facts.noun == "model":
        remedy = "Use static=True." if facts.replay == "none" else None
    elif facts.idle is None:
        remedy = 'If they wait for something else, use strategy="threads".'
    elif facts.replay == "none":
        remedy = 'Use static=True or CapturedStep, or else strategy="streams".'
    else:
        remedy = None
    return Verdict("in turn", finding, remedy)
