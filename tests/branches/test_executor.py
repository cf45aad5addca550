"""The executor on graphs of tasks that are more than one level deep."""

import copy
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from branchpar.branches.execution.executor import execute
from branchpar.branches.execution.history import CallHistory
from branchpar.branches.execution.plan import Plan, Result, Task
from branchpar.core.placement import CPU, visible_accelerators
from tests.loop import Apply, assert_close, state_of


def node(writes):
    def forward(self, *inputs):
        first = inputs[0].relu_() if writes else inputs[0]
        # A sole user gets the tensor itself, as in a plain loop, so backward must not need it.
        return {"value": self.linear(first + sum(inputs[1:])).sin()}

    return Apply(forward)


@st.composite
def graphs(draw):
    return [
        {
            "needs": draw(st.lists(st.integers(0, index - 1), max_size=2, unique=True))
            if index
            else [],
            "device": draw(st.integers(0, 4)),
            "lane": draw(st.sampled_from([None, 0, 1])),
            "writes": draw(st.booleans()),
        }
        for index in range(draw(st.integers(1, 6)))
    ]


@given(graphs(), st.sampled_from(["listed", "cpu last", "threads"]))
def test_random_graphs_against_a_topological_loop(specs, host):
    found = [*visible_accelerators(), CPU]
    home, devices = found[0], [found[spec["device"] % len(found)] for spec in specs]
    nodes = nn.ModuleList(node(s["writes"]).to(d) for s, d in zip(specs, devices, strict=True))
    reference, history = copy.deepcopy(nodes), CallHistory()
    tasks = [
        Task(nodes[i], str(i), devices[i], lane=spec["lane"], needs=tuple(spec["needs"]))
        for i, spec in enumerate(specs)
    ]
    plan = Plan(tuple(tasks), tuple(range(0, len(tasks), 2)), host)

    for _ in range(2):
        x = torch.randn(2, 4).to(home)
        calls = [
            (tuple(Result(need, lambda r: r["value"]) for need in spec["needs"]) or (x,), {})
            for spec in specs
        ]
        actual = [result["value"] for result in execute(plan, calls, history, home=home)]
        values = []
        for module, spec, device in zip(reference, specs, devices, strict=True):
            inputs = [values[need] for need in spec["needs"]] or [x]
            values.append(module(*(value.to(device, copy=True) for value in inputs))["value"])
        expected = [values[index].to(home) for index in plan.outputs]
        for outputs in (actual, expected):
            torch.stack(outputs).sum().backward()
        assert_close((actual, state_of(nodes)), (expected, state_of(reference)))


@pytest.mark.parametrize("host", ["listed", "threads"])
def test_an_error_ends_the_tasks_that_wait_for_it(host):
    failures, ran = [], []
    tasks = (
        Task(lambda: 1, "free", CPU),
        Task(lambda: 1 / (not failures), "source", CPU),
        Task(ran.append, "later", CPU, needs=(1,)),
    )
    plan, calls, history = (
        Plan(tasks, (0, 2), host),
        [((), {}), ((), {}), ((Result(1),), {})],
        CallHistory(),
    )
    execute(plan, calls, history, home=CPU)
    failures.append(True)
    with pytest.raises(ZeroDivisionError):
        execute(plan, calls, history, home=CPU)
    assert ran == [1]


def test_a_result_is_freed_after_its_last_use():
    references = []

    def source():
        value = torch.ones(1)
        references.append(weakref.ref(value))
        return value

    tasks = (
        Task(source, "source", CPU),
        Task(torch.neg, "user", CPU, needs=(0,)),
        Task(lambda _: references[0]() is None, "later", CPU, needs=(1,)),
    )
    calls = [((), {}), ((Result(0),), {}), ((Result(1),), {})]
    assert execute(Plan(tasks, (2,)), calls, CallHistory(), home=CPU) == [True]
