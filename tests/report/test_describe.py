"""Placement reports and ``repr``."""

import io
import json

import pytest
import torch
from rich.cells import cell_len
from rich.console import Console
from torch import nn

from branchpar import (
    CapturedStep,
    FallbackWarning,
    ParallelBranches,
    ParallelTrainer,
    PlacementReport,
    describe,
    profile,
)
from branchpar.core.summary import BranchSummary, DeviceSummary, Summary
from tests.ensemble import ADAM
from tests.graphs import five
from tests.loop import CALLS, Apply, mlp, runs_as, section

SAVED = """\
encoders: 6 branches on 2 GPUs, gathered on cuda:0

Branch  Module              Device  Lane        Runs as  Params   Weights
-------------------------------------------------------------------------
image   ResNet              cuda:0  stream 0    replay   23.5 M  89.6 MiB
t0..t3  4 x Linear          cuda:0  stream 1-4  replay      300   1.2 KiB
text    TransformerEncoder  cuda:1  in line     eager    18.9 M  72.1 MiB
-------------------------------------------------------------------------
                            cuda:0                       23.5 M  89.6 MiB

A note."""


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_reports_print_into_any_stream(encoding):
    branches = ParallelBranches({"long" * 30: mlp(), "b": mlp()})
    history = ParallelTrainer([mlp()], ADAM, nn.MSELoss()).fit([(torch.ones(1, 4),) * 2])
    profiled = profile(branches, torch.ones(1, 4), steps=1)
    for report in (describe(branches), describe(five(devices="auto")[0]), profiled, history):
        with io.TextIOWrapper(io.BytesIO(), encoding) as stream:
            print(report, file=stream, flush=True)
            size = stream.tell()
            Console(file=stream).print(report)
            assert 0 < size < stream.tell()
    assert "─" in describe(branches)._repr_html_()


def test_the_printout():
    rows = (
        BranchSummary("image", "ResNet", "cuda:0", "stream 0", "replay", 23_500_000, 94_000_000),
        *(
            BranchSummary(f"t{i}", "Linear", "cuda:0", f"stream {i + 1}", "replay", 300, 1200)
            for i in range(4)
        ),
        BranchSummary(
            "text", "TransformerEncoder", "cuda:1", "in line", "eager", 18_900_000, 75_600_000
        ),
    )
    totals = (DeviceSummary("cuda:0", 23_501_200, 94_004_800),)
    headline = "6 branches on 2 GPUs, gathered on cuda:0"
    report = PlacementReport((Summary("encoders", headline, rows, totals, ("A note.",)),))
    assert str(report) == repr(report) == SAVED


def test_it_finds_all_branches_counts_ties_once_and_runs_nothing(capsys):
    shared = Apply(lambda self, x: pytest.fail("the model ran"))
    inner = ParallelBranches([shared, shared, nn.LazyLinear(3)])
    data = describe(nn.ModuleDict({"outer": ParallelBranches({"inner": inner})})).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [found["name"] for found in data["sections"]] == ["outer", "outer.inner"]
    assert [row["parameters"] for row in data["sections"][1]["branches"]] == [20, 20, 0]
    assert data["sections"][1]["devices"] == [
        {"device": "cpu", "parameters": 20, "bytes": 80, "need": None, "room": None}
    ]
    assert "0 and 1 share state, so they share a lane." in data["sections"][1]["notes"]
    assert capsys.readouterr().out == ""


def test_names_stay_text():
    report = describe(ParallelBranches({"[bold]<b>x :cat:": mlp(), "\x1b[2J": mlp()}))
    console = Console(file=io.StringIO(), width=120)
    console.print(report)
    for text in (str(report), console.file.getvalue()):
        assert "[bold]<b>x :cat:" in text and "\\x1b[2J" in text
    assert "[bold]&lt;b&gt;x" in report._repr_html_()


def test_long_names_fit_80_columns():
    branch = type("VeryLong" * 8, (nn.Linear,), {})(1000, 1000)
    text = str(describe(ParallelBranches({"名前" * 40: branch, "b": mlp()})))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "1.0 M  3.8 MiB" in text and text.count("名") == 40


def test_other_objects():
    assert str(describe(mlp())) == "Sequential: contains no ParallelBranches"
    with pytest.raises(TypeError, match="not int"):
        describe(1)


def test_repr_shows_the_options_and_how_it_runs():
    text = repr(ParallelBranches([nn.Tanh()], "cpu", merge="cat", strategy="sequential"))
    assert "devices=['cpu'], strategy='sequential', merge='cat'" in text
    assert "# The branches run one after another" in text
    assert "(0): Tanh()" in text


def test_static_on_the_cpu_is_eager_and_quiet():
    model = ParallelBranches([mlp(), mlp()], "cpu", static=True)
    for _ in range(CALLS):
        model(torch.ones(1, 4))
    assert runs_as(model) == ["eager", "eager"]


@pytest.mark.accelerators(1)
def test_it_follows_a_static_module_through_its_life(device):
    waits = Apply(lambda self, x: x * x.sum().item())
    model = ParallelBranches({"a": mlp(), "b": mlp(), "c": waits}, device, merge="cat", static=True)
    assert runs_as(model) == ["warm-up"] * 3
    with pytest.warns(FallbackWarning), torch.no_grad():
        for _ in range(CALLS + 2):
            model(torch.ones(1, 4))
    found = section(model)
    assert found["headline"] == f"3 branches on {device}, gathered on cpu"
    assert [row["lane"] for row in found["branches"]] == ["stream 0", "stream 1", "in line"]
    assert found["notes"][0] == f"Inputs are copied once to {device}, before any branch starts."
    assert found["notes"][2].startswith("c runs eagerly: Tensor.item() at test_describe.py:")
    assert "parked" in str(describe(model.cpu()))


@pytest.mark.accelerators(1)
def test_a_captured_step_shows_its_branches_also_after_a_check(device):
    model = ParallelBranches([mlp(), mlp()], device, merge="cat")
    model(torch.ones(1, 4, device=device))
    assert "static=True or CapturedStep" in section(model)["notes"][-1]
    step = CapturedStep(model)
    with torch.no_grad():
        for _ in range(18):
            step(torch.ones(1, 4, device=device))
    first, second = describe(step).to_dict()["sections"]
    assert first["headline"] == "replay, 1 recording"
    assert [row["runs_as"] for row in second["branches"]] == ["replay", "replay"]
