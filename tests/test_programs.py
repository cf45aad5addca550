"""The self-check, the example, the benchmarks' harness, and the suite on the simulator."""

import subprocess
import sys

import pytest
import torch

from branchpar import selfcheck
from branchpar.modules.merge import Merge
from branchpar.placement import visible_accelerators
from profiles.harness import Contender, measure, table


@pytest.fixture
def real_devices(request):
    if request.config.getoption("--simulator"):
        pytest.skip("it runs on real devices")


def python(request, *arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


def test_the_suite_on_simulated_devices(request, real_devices):
    python(request, "-c", "from tests import simulator")  # Compile it once, for both workers.
    summary = python(request, "-m", "pytest", "--simulator", "-q", "-n2", "-p", "no:cacheprovider")
    assert " passed" in summary.splitlines()[-1]


def test_the_self_check(request, real_devices):
    printed = python(request, "-m", "branchpar")
    assert "8 branches on" in printed
    assert printed.endswith("All results match the plain loop.\n")


def test_the_self_check_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "_STEPS", 1)
    monkeypatch.setattr(selfcheck, "_seconds", lambda works, repeats=1: [1.0 for _ in works])
    monkeypatch.setattr(Merge, "_tensors", lambda self, tensors: torch.cat(list(tensors), 1) * 1.01)
    assert not selfcheck.run()
    printed = capsys.readouterr().out
    assert "WRONG" in printed and "MISMATCH" in printed


@pytest.mark.accelerators(2)
def test_the_self_check_on_several_devices(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "_STEPS", 6)
    monkeypatch.setattr(selfcheck, "_seconds", lambda works, repeats=1: [1.0 for _ in works])
    assert selfcheck.run()
    printed, count = capsys.readouterr().out, len(visible_accelerators())
    assert printed.count("GB/s") == count * (count + 1)
    assert "The devices overlap: 100%" in printed


def test_the_digits_example(real_devices):
    from examples import digits

    accuracies, report = digits.main()
    assert min(accuracies.values()) >= 0.97
    modes = {branch["runs_as"] for branch in report.to_dict()["sections"][-1]["branches"]}
    assert modes == {"replay" if torch.cuda.is_available() else "eager"}
    digits.Before().load_state_dict(digits.After().state_dict())


def test_the_regressors_example(real_devices):
    from examples import regressors

    scores, report = regressors.main()
    torch.testing.assert_close(scores["trainer"], scores["loop"], rtol=0, atol=0.01)
    assert scores["trainer"].median() > 0.6
    assert {row["runs_as"] for row in report.to_dict()["sections"][0]["branches"]} == {"fused"}


def test_the_recurrent_example(real_devices):
    from examples import recurrent

    losses = recurrent.main()
    torch.testing.assert_close(losses["trainer"], losses["loop"], rtol=1e-6, atol=0)
    assert (losses["trainer"][-10:].mean(0) < losses["trainer"][0] / 10).all()


def test_the_sweep_example(real_devices):
    from examples import sweep

    history, accuracy = sweep.main()
    stopped = history.validation.isnan().sum(0)
    assert accuracy >= 0.95 and len(stopped.unique()) > 5


def test_the_harness_refuses_a_contender_with_other_results():
    def contenders(*values):
        return [Contender(f"gives {v}", lambda v=v: lambda: torch.tensor(v)) for v in values]

    options = {"warm_up": 2, "rounds": 2, "round_seconds": 0}
    assert "| gives 1.0 |" in table(measure(contenders(1.0), torch.device("cpu"), **options))
    with pytest.raises(AssertionError, match=r"gives 2\.0"):
        measure(contenders(1.0, 2.0), torch.device("cpu"), **options)
