"""Schedules as data. They are worked out for devices that need not exist."""

import torch

from branchpar.branches.execution.plan import Plan, Task
from branchpar.branches.execution.schedule import (
    CopyInputs,
    Gather,
    Record,
    Run,
    Send,
    StreamName,
    Wait,
    schedule_of,
)

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


def plan_of(*tasks):
    """Each task is its device, its lane and its needs. The last is the output, or else all are."""
    made = tuple(Task(print, "", device, lane=lane, needs=needs) for device, lane, needs in tasks)
    is_graph = any(task.needs for task in made)
    return Plan(made, tuple(range(len(made)))[-is_graph:])


def test_devices_in_line_need_no_stream_and_no_wait():
    schedule = schedule_of(plan_of((FIRST, None, ()), (SECOND, None, ()), (FIRST, None, ())))
    assert schedule.actions == (CopyInputs(), *map(Run, range(3)), *map(Gather, range(3)))
    assert schedule.streams == ()


def test_a_side_stream_is_forked_after_the_copies_and_joined_before_the_gather():
    caller, side = StreamName(SECOND), StreamName(SECOND, "side")
    plan = plan_of((FIRST, None, ()), (SECOND, 0, ()))
    assert schedule_of(plan).actions == (
        CopyInputs(),
        Record(caller, ("fork", SECOND)),
        Wait(side, ("fork", SECOND)),
        Run(0),
        Run(1, side, (side,)),
        Record(side, ("join", side)),
        Wait(caller, ("join", side)),
        Gather(0),
        Gather(1, side),
    )
    assert schedule_of(plan, forks=False).streams == ()


def test_a_result_crosses_on_a_stream_of_its_own_as_soon_as_it_is_issued():
    plan = plan_of((FIRST, 0, ()), (SECOND, 0, ()), (SECOND, 0, (0, 1)))
    sender, receiver, user = (
        StreamName(FIRST, "side"),
        StreamName(SECOND, "results"),
        StreamName(SECOND, "side"),
    )
    first, second, last = schedule_of(plan, is_captured=True).by_task
    assert first[1] == Send(0, (sender, receiver))
    assert not any(isinstance(action, Wait) for action in second)
    assert last[:2] == (Wait(user, ("sent", 0, sender)), Wait(user, ("sent", 0, receiver)))


def test_it_is_worked_out_once():
    plan = plan_of((FIRST, 0, ()), (SECOND, 0, ()))
    assert schedule_of(plan) is schedule_of(plan)
