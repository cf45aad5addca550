"""Each, Args, containers and merges."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree

from branchpar import Args, Each, ParallelBranches
from branchpar.core import trees
from tests.loop import CALLS, Apply, assert_close, on_cpu

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    derived: int = field(init=False, default=3)


class Wrapped(Mapping):
    def __init__(self, label, **items):
        self.label, self.inner = label, items

    def __getitem__(self, key):
        return self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Registered:
    def __init__(self, x):
        self.x = x


_pytree.register_pytree_node(Registered, lambda r: ([r.x], None), lambda xs, _: Registered(*xs))

CONTAINERS = {
    "namedtuple": (lambda x: Point(x, None), lambda c: c.x),
    "dataclass": (Batch, lambda c: c.x),
    "ordered": (lambda x: OrderedDict(x=x), lambda c: c["x"]),
    "default": (lambda x: defaultdict(list, x=x), lambda c: c["x"]),
    "user": (lambda x: UserDict(x=x), lambda c: c["x"]),
    "proxy": (lambda x: MappingProxyType({"x": x}), lambda c: c["x"]),
    "mapping": (lambda x: Wrapped("label", x=x), lambda c: c["x"]),
    "deque": (lambda x: deque([x]), lambda c: c[0]),
    "registered": (Registered, lambda c: c.x),
    "packed": (lambda x: pack_sequence([x]), lambda c: c.data),
}


def echo():
    return Apply(lambda self, *args, **kwargs: (args, kwargs))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_keep_their_type(kind, device):
    make, inside = CONTAINERS[kind]

    def check(self, container):
        assert type(container) is type(original)
        assert inside(container).device == self.linear.weight.device
        return make(inside(container) + 1)

    original = make(torch.zeros(2))
    before = inside(original)
    for result in ParallelBranches([Apply(check), Apply(check)], device)(original):
        assert type(result) is type(original)
        assert_close(inside(result), torch.ones(2))
    assert inside(original) is before


def test_odd_values_pass_through(placement, options, device):
    def branch(self, batch, *, label, nothing):
        return {"y": self.linear(batch["x"][0]), "ids": [batch["ids"] + 1], "all": (label, nothing)}

    model = ParallelBranches([Apply(branch) for _ in placement], placement, **options)
    batch = {"x": [torch.zeros(0, 4, device=device)], "ids": torch.arange(2).to(device)}
    for _ in range(CALLS):
        for result in model(batch, label="text", nothing=None):
            assert (result["y"].shape, result["y"].device) == ((0, 4), device)
            assert_close(result["ids"], [batch["ids"] + 1])
            assert result["all"] == ("text", None)


leaves = st.one_of(
    st.none(), st.integers(), st.text(max_size=2), st.integers(0, 9).map(torch.tensor)
)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(common=nested, first=nested, second=nested)
def test_random_trees_arrive_whole(common, first, second):
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = ParallelBranches([echo(), echo()], device, home="cpu")
    results = model([common, {"own": Each([first, second])}])
    for result, own in zip(results, (first, second), strict=True):
        assert repr(on_cpu(result)) == repr((([common, {"own": own}],), {}))
    assert len(trees.leaves(common)) == len(_pytree.tree_leaves(common))


def test_a_branch_cannot_change_a_shared_container():
    model = ParallelBranches([Apply(lambda self, batch: batch.pop("x")) for _ in range(2)])
    batch = {"x": 1}
    assert model(batch) == (1, 1)
    assert batch == {"x": 1}


def test_a_branch_can_change_its_own_container():
    logs = [[], []]
    ParallelBranches([Apply(lambda self, log: log.append(1)) for _ in logs])(Each(logs))
    assert logs == [[1], [1]]


def test_each_splits_tensors_arrays_and_mappings():
    model = ParallelBranches({"a": echo(), "b": echo()})
    table = torch.tensor([[1, 2], [3, 4]])
    (column, row), keywords = model(Each(table, -1), Each(table.numpy()), k=Each({"b": 6, "a": 5}))[
        "b"
    ]
    assert (column.tolist(), row.tolist(), keywords) == ([2, 4], [3, 4], {"k": 6})


def test_args_are_spliced_in():
    model = ParallelBranches({"a": echo(), "b": echo()})
    results = model(0, Each({"a": Args(1, 2, k=3), "b": Args(m=Each([8, 9]))}), shared=5)
    assert results == {"a": ((0, 1, 2), {"shared": 5, "k": 3}), "b": ((0,), {"shared": 5, "m": 9})}


def test_views_of_one_tensor_count_as_shared():
    x = torch.tensor([-1.0, 2.0])
    model = ParallelBranches([nn.ReLU(inplace=True), nn.Tanh()])
    for _ in range(2):
        assert_close(model(Each([x, x[:]]))[1], torch.tensor([-1.0, 2.0]).tanh())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(Each([1, 2, 3])), ValueError, "3 values, but there are 2 branches"),
        (lambda m: m(Each(torch.ones(5, 2))), ValueError, r"shape \(5, 2\), dim=0"),
        (lambda m: m(Each({"a": 1, "c": 2})), ValueError, r"\['a', 'c'\].*\['a', 'b'\]"),
        (lambda m: m(k=Each([Args(), Args()])), TypeError, "by position"),
        (lambda m: m(Each([Args(), Args(k=1)]), k=2), TypeError, "given twice"),
        (lambda m: Each("ab"), TypeError, "not str"),
        (lambda m: Each(np.ones(2), dim=1), ValueError, "dim=1"),
        (lambda m: Each([1, 2], dim=1), ValueError, "dim=1"),
    ],
)
def test_bad_arguments_are_refused_before_any_branch_runs(call, error, message):
    ran = []
    model = ParallelBranches({name: Apply(lambda *_, **__: ran.append(1)) for name in "ab"})
    with pytest.raises(error, match=message):
        call(model)
    assert not ran


@pytest.mark.parametrize(
    ("merge", "dim", "expected"),
    [
        ("cat", None, [[1.0, 3.0]]),
        ("cat", 0, [[1.0], [3.0]]),
        ("stack", None, [[[1.0]], [[3.0]]]),
        ("stack", -1, [[[1.0, 3.0]]]),
        ("sum", None, [[4.0]]),
        ("mean", None, [[2.0]]),
        (lambda named: named["b"] - named["a"], None, [[2.0]]),
    ],
)
def test_merges(merge, dim, expected, options, device):
    branches = {"a": nn.Identity(), "b": Apply(lambda self, x: 3 * x)}
    model = ParallelBranches(branches, device, merge=merge, dim=dim, **options)
    for _ in range(CALLS):
        assert model(torch.ones(1, 1, device=device)).tolist() == expected


def test_merging_goes_leaf_by_leaf():
    model = ParallelBranches([echo(), echo()], merge="sum")
    assert_close(model(torch.ones(1), k=None), ((torch.full((1,), 2.0),), {"k": None}))
    with pytest.raises(TypeError, match="'0': str"):
        model("text")


def test_a_failed_merge_shows_the_shapes():
    with pytest.raises(RuntimeError) as caught:
        ParallelBranches([nn.Linear(4, 2), nn.Linear(4, 3)], merge="sum")(torch.ones(1, 4))
    assert "'0': (1, 2), '1': (1, 3)" in caught.value.__notes__[0]


def test_changes_to_an_own_container_survive_a_move(device):
    count = Apply(lambda self, cache: cache.update(total=cache["total"] + 1))
    model, kept = ParallelBranches([count], device), torch.ones(1)
    cache = {"total": torch.zeros(1), "kept": kept}
    for _ in range(3):
        model(Each([cache]))
    assert cache["total"].item() == 3 and cache["kept"] is kept


def test_merging_aligns_mappings_and_keeps_packing():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    outputs = [{"a": packed, "b": torch.ones(1)}, {"b": torch.ones(1), "a": packed}]
    merged = ParallelBranches([nn.Identity(), nn.Identity()], merge="sum")(Each(outputs))
    assert (merged["a"].data.tolist(), merged["a"].sorted_indices.tolist()) == ([2] * 3, [1, 0])
    assert merged["b"].item() == 2


def test_a_merge_module_follows_eval():
    merge = nn.Identity()
    ParallelBranches([nn.Tanh()], merge=merge).eval()
    assert not merge.training
