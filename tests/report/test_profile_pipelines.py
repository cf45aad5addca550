"""``profile`` suggests cuts within a branch, and shows a pipeline's bubbles."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from branchpar import ParallelBranches, profile
from branchpar.report import timeline
from branchpar.report.profiling.kernels import ProfiledStep, TracedKernel
from branchpar.report.profiling.lanes import bubbles_of
from tests.loop import assert_close
from tests.spreading import gpus, places, stack

TWO = {"cuda:0": 1e9, "cuda:1": 1e9}


class Repeating(nn.Linear):
    def forward(self, x):
        for _ in range(3):
            x = super().forward(x)
        return x


def branch():
    """Its layers have equal weights, but the first does as much work as the other three."""
    return nn.Sequential(Repeating(64, 64), *(nn.Linear(64, 64) for _ in range(3)))


def test_a_pipeline_is_cut_by_its_work():
    report = profile(ParallelBranches([branch()], chunks=2), torch.randn(512, 64), steps=1)
    expected = [{"": "cuda:0"} | dict.fromkeys("123", "cuda:1")]
    assert report.suggest_devices(TWO) == expected
    assert pickle.loads(pickle.dumps(report)).suggest_devices(TWO) == expected


def test_without_chunks_a_branch_is_cut_only_for_its_activations():
    model = ParallelBranches([nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))])
    large, small = (profile(model, torch.randn(rows, 64), steps=1) for rows in (4096, 8))
    tight = dict.fromkeys(TWO, 0.7 * large.branches[0].memory)
    assert large.suggest_devices(TWO) == small.suggest_devices(tight) == ["cuda:0"]
    assert large.suggest_devices(tight) == [{"": "cuda:0", "2": "cuda:1", "3": "cuda:1"}]


@pytest.mark.accelerators(2)
def test_the_suggestion_for_a_spread_branch_can_be_placed(device):
    model = ParallelBranches([stack(4)], [gpus(0, 1)], chunks=4)
    expected = model(x := torch.randn(8, 4).to(device))
    report = profile(model, x, steps=1)
    assert report.branches[0].device is None and report.possible_overlap > 1
    assert_close(model.place(report.suggested_devices)(x), expected)
    assert len(set(places(model))) > 1
    assert (device.type == "cuda") == any(span.phase == "bubble" for span in report.timeline)


def test_bubbles_are_where_a_device_runs_nothing():
    times = {0: [(1, 2), (2, 3), (6, 8), (7, 9)], 1: [(2, 7)]}
    kernels = [
        TracedKernel("k", torch.device("cuda", index), 0, *span)
        for index, spans in times.items()
        for span in spans
    ]
    bubbles = list(bubbles_of(ProfiledStep(SimpleNamespace(start=1), kernels)))
    found = [(span.lane, span.start, span.end) for span in bubbles]
    assert found == [("cuda:0 idle", 2, 5), ("cuda:1 idle", 0, 1), ("cuda:1 idle", 6, 8)]
    *_, row, legend = timeline.as_text(bubbles, {}, 35)
    assert row == "cuda:1 idle  __··········____" and legend == "_ a bubble"
    assert timeline.as_svg(bubbles, {}).count("a bubble") == 4
