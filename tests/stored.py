"""Everything that a user can store. `python tests/stored.py FOLDER` writes it with a release.

It uses only public names, and classes of torch's, so that any release can run it.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

import branchpar as bp

X = torch.linspace(-1, 1, 12).view(3, 4)
Y = X.sum(1, keepdim=True)


def layer(outputs=4):
    return nn.Sequential(nn.Linear(4, outputs), nn.Tanh())


def modules():
    nodes = {"a": bp.Node(layer(), "x"), "b": bp.Node(layer(), "x")}
    nodes["sum"] = bp.Node(torch.add, "a", other="b")
    return {
        "branches": bp.ParallelBranches([layer(), layer()], "cpu", merge="cat", static=True),
        "named-branches": bp.ParallelBranches({"a": layer(), "b": layer()}, strategy="threads"),
        "graph": bp.BranchGraph(nodes, inputs=["x"], outputs=["sum", "a"], devices="cpu"),
        "parallelized": bp.parallelize(nn.TransformerEncoderLayer(4, 1, 4, 0.0), static=True),
    }


def trainer():
    models = {name: layer(1) for name in "abc"}
    adam = partial(torch.optim.Adam, lr=0.1)
    return bp.ParallelTrainer(models, adam, nn.MSELoss(), static=True, accumulate=2)


def everything():
    """Yield names and objects. An object is to be saved before the next is asked for."""
    torch.manual_seed(0)
    for name, module in modules().items():
        yield f"{name}-new", module
        for _ in range(6):
            module(X)
        yield f"{name}-used", module
        yield f"{name}-state", module.state_dict()
        yield f"{name}-placement", bp.describe(module)

    yield "trainer-new", (used := trainer())
    yield "history", used.fit([(X, Y)] * 5, 3, validation=[(X, Y)], progress=False)
    used.active[1] = False
    yield "trainer-used", used
    yield "trainer-state", used.state_dict()

    if hasattr(bp, "Batches"):
        rows = bp.Each({"a": [0, 1], "b": [2, 1, 0], "c": [1]})
        options = {"rows": rows, "shuffle": "each", "generator": torch.Generator().manual_seed(0)}
        yield "batches", bp.Batches(X.numpy(), Y, batch_size=2, **options)

    model = layer()
    yield "step-new", (step := bp.CapturedStep(model, torch.optim.SGD(model.parameters())))
    with torch.no_grad():
        step(X)
    yield "step-used", step

    t = torch.linspace(0, 1, 8)
    data = bp.Each({"slow": 2 * torch.exp(-t), "quick": 3 * torch.exp(-2 * t)})
    fit = bp.least_squares(lambda p, y: p[0] * torch.exp(-p[1] * t) - y, [1.0, 0.5], (data,))
    yield "least-squares", fit
    yield "minimum", bp.minimize(lambda p: (p["x"] - 2).pow(2).sum(), {"x": torch.zeros(2)})
    yield "profile", bp.profile(modules()["branches"], X)
    marks = bp.Each(X, dim=1), bp.Args(1, scale=2), bp.Node(torch.add, "a", other="b")
    yield "small", (*marks, bp.Status.FTOL, bp.FallbackWarning("why"))
    yield "functions", (bp.describe, bp.least_squares, bp.minimize, bp.parallelize, bp.profile)
    if hasattr(bp, "curve_fit"):
        yield "curve-fit-function", (bp.curve_fit,)
        yield "curve-fit", bp.curve_fit(lambda t, a, b: a * torch.exp(-b * t), t, data)


def behaviour(name, value):
    """Return what the object holds and does, as tensors and plain data."""
    if name.endswith("state"):
        return value
    if name.endswith("placement"):
        report = value.to_dict()
        for total in (total for section in report["sections"] for total in section["devices"]):
            assert total.pop("need", None) is total.pop("room", None) is None  # Added later.
        return report
    if isinstance(value, nn.Module):
        return value(X), dict(value.state_dict()), getattr(value, "devices", None)
    if isinstance(value, bp.ParallelTrainer):
        return [value.step(X, Y) for _ in range(3)], value.state_dict()
    if isinstance(value, bp.CapturedStep):
        return value(X), value.optimizers[0].param_groups[0]["params"][0] is value.step[0].weight
    if isinstance(value, bp.Solution):
        errors = (value.stderr, value.covariance, value.fun) if name == "least-squares" else ()
        return value.x, value.cost, value.status, value.steps, value.names, value.notes, *errors
    if name == "profile":
        return value.to_dict(), value.suggest_devices({"cuda:0": 1e9, "cuda:1": 1e9})
    if name == "batches":
        return [[own.values for own in batch] for batch in value]
    if name == "history":
        return value.train, value.validation, value.best_epoch
    return [getattr(own, "__name__", None) or repr(own) for own in value]


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in everything():
        torch.save(value, path := folder / f"{name}.pt")
        expected[name] = behaviour(name, torch.load(path, weights_only=False))
    torch.save(expected, folder / "expected.pt")
