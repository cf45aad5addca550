"""A private name that torch drops or changes costs one feature, and never a right result."""

import ast
import inspect
import re
from collections import defaultdict
from functools import partial
from types import CodeType, FunctionType, ModuleType

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing

from branchpar import FallbackWarning, ParallelTrainer, least_squares
from branchpar.core import internals
from branchpar.core.fallback import WarnOnce
from branchpar.core.internals import fail_safe
from tests.commands import ROOT
from tests.front_ends import ADAM, Twins, loss_of
from tests.loop import assert_acts_alike, assert_close, mlp, pair, runs_as, training

PRIVATE = re.compile(r"_[^_]\w*")
MODULES = [
    module
    for module in vars(internals).values()
    if isinstance(module, ModuleType) and module.__package__ == internals.__name__
]


def functions_in(owner):
    for value in list(vars(owner).values()):
        if getattr(value, "__module__", None) == getattr(owner, "__module__", owner.__name__):
            if isinstance(value, type):
                yield from functions_in(value)
            elif isinstance(function := inspect.unwrap(value), FunctionType):
                yield function


def renamed(code, names):
    """Return code that asks for these names in vain."""

    def rename(value):
        if isinstance(value, CodeType):
            return renamed(value, names)
        if isinstance(value, tuple):
            return tuple(map(rename, value))
        if isinstance(value, str):
            return ".".join(part + "_gone" * (part in names) for part in value.split("."))
        return value

    return code.replace(co_names=rename(code.co_names), co_consts=rename(code.co_consts))


@pytest.fixture
def drop(monkeypatch):
    """Take names away from ``internals``, but not from torch's own code."""
    codes = {function: function.__code__ for m in MODULES for function in functions_in(m)}
    values = (value for module in MODULES for value in vars(module).values())
    caches = {value for value in values if hasattr(value, "cache_clear")}

    def only_without(*names):
        monkeypatch.setattr(fail_safe, "_warn", WarnOnce())
        for function, code in codes.items():
            function.__code__ = renamed(code, names)
        for cached in caches - {internals.surroundings._hide_handler}:
            cached.cache_clear()

    yield only_without
    only_without()


def private_names():
    """Return torch's private names that functions use, by how those functions fail safe."""
    names = defaultdict(set)
    for module in MODULES:
        nodes = ast.walk(ast.parse(inspect.getsource(module)))
        for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
            marks = re.findall(
                "optional|required", str(list(map(ast.dump, function.decorator_list)))
            )
            is_helper = PRIVATE.fullmatch(function.name)
            names[marks[0] if marks else "helper" if is_helper else "bare"] |= {
                node.attr
                for node in ast.walk(function)
                if isinstance(node, ast.Attribute)
                and PRIVATE.fullmatch(node.attr)
                and ast.unparse(node.value) != "self"
            }
    return names


def read_on_import(node):
    """Yield the private names that a module looks up as it is imported."""
    if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
        if re.search(r"\b(torch|nn|Tensor|_?aten)(\.\w+)*(\.| import )_[^_]", ast.unparse(node)):
            yield ast.unparse(node)
        return
    is_later = isinstance(node, ast.FunctionDef | ast.Lambda)
    is_later |= isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for field, children in ast.iter_fields(node):
        for child in children if isinstance(children, list) else [children]:
            if isinstance(child, ast.AST) and not (is_later and field == "body"):
                yield from read_on_import(child)


@pytest.mark.real_devices
def test_an_import_needs_no_private_name():
    assert list(read_on_import(ast.parse("def f(x=torch._a): torch._b"))) == ["torch._a"]
    sources = [path.read_text("utf-8") for path in (ROOT / "branchpar").rglob("*.py")]
    assert [name for source in sources for name in read_on_import(ast.parse(source))] == []


@pytest.mark.real_devices
def test_each_name_without_a_fallback_of_its_own_is_tried_beforehand(drop):
    names = private_names()["bare"]
    assert len(names) > 40
    for name in sorted(names):
        drop(name)
        with pytest.warns(FallbackWarning, match=f"{name}_gone") as caught:
            assert not internals.can_trace() and not internals.can_trace(), name
        assert len(caught) == 1 and not torch._C._len_torch_dispatch_stack()


def test_replay_does_without_all_optional_names_at_once(drop, device):
    names = private_names()
    drop(*names["optional"] - names["bare"] - names["required"])
    with pytest.warns(FallbackWarning, match="changed a private name") as caught:
        twins = Twins(lambda _: mlp(nn.BatchNorm1d(4)), "trainer", device)
        twins.run(7)
        for model in twins.models:
            model.tested[1].momentum = 0.5
        twins.run(1)
    assert len(caught) == len({str(warning.message) for warning in caught})


@pytest.mark.parametrize(
    ("name", "loss"),
    [("dict_version", "every attribute"), ("_only_lift_cpu_tensors", "nothing is replayed")],
)
def test_only_the_feature_that_needs_a_name_is_off(drop, device, name, loss):
    drop(name)
    model, loop = pair([mlp() for _ in range(4)], device, "cat", static=True)
    with pytest.warns(FallbackWarning, match=loss) as caught:
        assert_acts_alike(model, loop, training(device), 5)
    assert len(caught) == 1 and ("fused" in runs_as(model)) == (name == "dict_version")


def test_without_a_name_that_every_call_needs_branches_run_as_the_loop(drop, device):
    drop("_top_saved_tensors_default_hooks")
    with pytest.warns(FallbackWarning, match="plain loop") as caught:
        assert_acts_alike(*pair([mlp(), mlp()], device, static=True), training(device), 2)
    assert len(caught) == 1


@pytest.mark.accelerators(1)
def test_where_nothing_can_stand_in_the_error_says_what_to_do(drop, device):
    models = [mlp(), mlp().to(device)]
    trainer = ParallelTrainer(models, [ADAM(model.parameters()) for model in models], loss_of)
    drop("_current_graph_task_id")
    with pytest.raises(RuntimeError, match=r"(?s)_current_graph_task_id.*Update branchpar"):
        trainer.step(torch.ones(2, 4))


def test_a_solver_does_without_the_check_of_distributions(drop):
    drop("_is_all_true")
    with pytest.warns(FallbackWarning, match="a distribution checks its arguments"):
        assert least_squares(lambda x: x - 1, torch.zeros(1)).x.item() == pytest.approx(1)


def test_tensors_are_checked_without_torchs_guards(drop, monkeypatch):
    monkeypatch.setattr(torch._C._dynamo.guards, "TensorGuards", lambda other_signature: None)
    weight = nn.Parameter(torch.ones(2, 2))
    with pytest.warns(FallbackWarning, match="guards on tensors are slower"):
        check = internals.tensor_check([weight])
    assert check()
    weight.data = weight.data.t()
    assert not check()


def test_symbolic_zeros_are_told_by_their_lack_of_memory(drop):
    drop("_is_zerotensor")
    tensors = (
        torch._efficientzerotensor(1),
        torch.zeros(1),
        torch.zeros(0),
        torch.eye(1).to_sparse(),
    )
    with pytest.warns(FallbackWarning, match="slower"):
        assert list(map(internals.is_symbolic_zero, tensors)) == [True, False, False, False]


def test_hooks_for_profilers_nest_without_the_frames_strategy(drop):
    drop("_FrameExecStrategy")
    layer, outer, inner = nn.Identity(), [], []
    with (
        pytest.warns(FallbackWarning, match="tracing imports the compiler"),
        internals.watching_calls(outer.append),
        internals.watching_calls(inner.append),
    ):
        layer(1)
    assert outer == inner == [layer]


def dropping_under_a_checkpoint(device):
    """Return the input's gradient with a checkpoint, and without one."""
    model, _ = pair([mlp(nn.Dropout()), mlp(nn.Dropout())], device, "cat")
    gradients = []
    for call in (partial(checkpointing.checkpoint, model, use_reentrant=False), model):
        torch.manual_seed(1)
        x = torch.ones(8, 4, requires_grad=True)
        gradients += torch.autograd.grad(call(x).sum(), x)
    return gradients


@pytest.mark.accelerators(1)
def test_a_checkpoint_is_found_whatever_its_variables_are_called(monkeypatch, device):
    steps = checkpointing._checkpoint_without_reentrant_generator
    code = steps.__code__
    assert "new_frame" in code.co_varnames
    names = tuple(name.replace("new_frame", "renamed") for name in code.co_varnames)
    monkeypatch.setattr(steps, "__code__", code.replace(co_varnames=names))
    assert_close(*dropping_under_a_checkpoint(device))


@pytest.mark.accelerators(1)
def test_draws_under_a_checkpoint_that_cannot_be_found_are_an_error(monkeypatch, device):
    monkeypatch.setattr(internals, "running_checkpoints", list)
    with pytest.raises(RuntimeError, match="gradients would be wrong"):
        dropping_under_a_checkpoint(device)
