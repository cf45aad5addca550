"""The self-check, the example, the benchmarks' harness, and the suite on the simulator."""

import gc
import importlib.util
import json
import re
import sys
import threading

import pytest
import torch

from branchpar.branches.merge import Merge
from branchpar.core.placement import visible_accelerators
from branchpar.report import selfcheck
from profiles import soak
from profiles.harness import Contender, measure, table
from tests.commands import run


def test_the_self_check_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "_STEPS", 1)
    monkeypatch.setattr(selfcheck, "profile", lambda *_: "")
    monkeypatch.setattr(selfcheck, "_seconds", lambda works, **_: [1.0 for _ in works])
    monkeypatch.setattr(selfcheck, "_DEEP", 3)
    monkeypatch.setattr(Merge, "_tensors", lambda self, tensors: torch.cat(list(tensors), 1) * 1.01)
    assert not selfcheck.run()
    printed = capsys.readouterr().out
    assert "WRONG" in printed and "MISMATCH" in printed


@pytest.mark.accelerators(2)
def test_the_self_check_on_several_devices(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "_STEPS", 6)
    monkeypatch.setattr(selfcheck, "profile", lambda *_: "")
    monkeypatch.setattr(selfcheck, "_seconds", lambda works, **_: [1.0 for _ in works])
    monkeypatch.setattr(selfcheck, "_DEEP", 3)
    assert selfcheck.run()
    printed, count = capsys.readouterr().out, len(visible_accelerators())
    assert printed.count("GB/s") == count * (count + 1) + 1
    assert "The devices overlap: 100%" in printed
    assert all(f"  {name} " in printed for name in ("plain .to()", "CapturedStep"))
    assert "Fastest here: none is faster" in printed and "Faster" not in printed
    block = printed.split("```")[1]
    assert all(own in block for own in ("deep branches: 1.00x", "checkpoint: largest", "match"))


@pytest.mark.real_devices
def test_the_digits_example():
    from examples import digits

    accuracies, report = digits.main()
    assert min(accuracies.values()) >= 0.97
    modes = {branch["runs_as"] for branch in report.to_dict()["sections"][-1]["branches"]}
    assert modes == {"replay" if torch.cuda.is_available() else "eager"}
    digits.Before().load_state_dict(digits.After().state_dict())


@pytest.mark.real_devices
def test_the_two_towers_example():
    pytest.importorskip("transformers")
    from examples import two_towers

    results, step = two_towers.main(steps=250)
    (loop_losses, *_), (losses, accuracy, _) = results["Before"], results["After"]
    torch.testing.assert_close(losses[:40], loop_losses[:40], rtol=1e-3, atol=0)
    assert accuracy >= 0.9
    assert ("replay, 1 recording" in repr(step)) == torch.cuda.is_available()
    assert ("over 2 devices" in repr(step)) == (torch.cuda.device_count() > 1)


@pytest.mark.real_devices
def test_the_distillation_example():
    pytest.importorskip("transformers")
    from examples import distillation

    losses, accuracies, step = distillation.main(steps=80)
    torch.testing.assert_close(losses["branchpar"][:20], losses["loop"][:20], rtol=1e-3, atol=0)
    assert accuracies["student"] >= 0.7
    assert ("replay, 1 recording" in repr(step)) == torch.cuda.is_available()


@pytest.mark.real_devices
def test_the_large_llama_example():
    pytest.importorskip("transformers")
    printed = run(sys.executable, "-m", "examples.large_llama")  # It limits its process's memory.
    first, last = map(float, re.search(r"from ([\d.]+) to (\d+\.\d+)", printed).groups())
    assert last < 0.6 * first
    assert ("language has embed_tokens" in printed) == (torch.cuda.device_count() > 1)


@pytest.mark.real_devices
def test_the_multitask_example():
    from examples import multitask

    losses, accuracies, step = multitask.main(steps=300)
    torch.testing.assert_close(losses["After"][:80], losses["Before"][:80], rtol=1e-3, atol=0)
    assert min(accuracies.values()) >= 0.9
    assert ("replay, 4 recordings" in repr(step)) == torch.cuda.is_available()


@pytest.mark.real_devices
def test_the_two_stacks_example():
    from examples import two_stacks

    results, step = two_stacks.main(steps=10)
    (expected, _), *others = results.values()
    for losses, _ in others:
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert expected[-1] < expected[0]
    assert ("over 2 devices" in repr(step)) == (torch.cuda.device_count() > 1)


@pytest.mark.real_devices
def test_the_regressors_example():
    from examples import regressors

    scores, report = regressors.main()
    torch.testing.assert_close(scores["trainer"], scores["loop"], rtol=0, atol=0.01)
    assert scores["trainer"].median() > 0.6
    assert {row["runs_as"] for row in report.to_dict()["sections"][0]["branches"]} == {"fused"}


@pytest.mark.real_devices
def test_the_recurrent_example():
    from examples import recurrent

    losses = recurrent.main()
    torch.testing.assert_close(losses["trainer"], losses["loop"], rtol=1e-6, atol=0)
    assert (losses["trainer"][-10:].mean(0) < losses["trainer"][0] / 10).all()


@pytest.mark.real_devices
def test_the_sweep_example(tmp_path):
    from examples import sweep

    history, table = sweep.main(tmp_path, epochs=10)
    assert table.max(axis=None) >= 0.95 and (history.best_epoch < 9).any()
    assert (tmp_path / "sweep.png").exists()


@pytest.mark.real_devices
def test_the_inversions_example(tmp_path, monkeypatch):
    from examples import inversions

    monkeypatch.setattr(inversions, "STATIONS", 4)
    fit, truth = inversions.main(tmp_path / "layers.png")
    assert fit.success.all() and (tmp_path / "layers.png").exists()
    assert (fit.x - truth).abs().mean() < 0.15 < (truth - truth[:, :1]).abs().mean() / 2


@pytest.mark.real_devices
def test_the_pixels_example(tmp_path):
    from examples import pixels

    fit, truth = pixels.main(tmp_path / "maps.png")
    assert fit.success.sum() == fit.success.numel() - 1  # One pixel is dead.
    scores = ((fit["lifetime"] - truth["lifetime"]) / fit.stderr[..., 1])[fit.success]
    assert 0.9 < scores.std() < 1.1
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.real_devices
def test_the_googlenet_example():
    pytest.importorskip("torchvision")
    from examples import googlenet

    outputs, report = googlenet.main(calls=6)
    torch.testing.assert_close(outputs["after"], outputs["before"])
    assert "GoogLeNet: 1 part on" in str(report) and "not replayed" not in str(report)


@pytest.mark.real_devices
def test_the_notebook_of_five_models(request):
    path = request.config.rootpath / "examples/five_models.ipynb"
    cells = [c["source"] for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code"]
    if importlib.util.find_spec("nbclient") is None:  # Without Jupyter, its code still runs.
        namespace = {}
        exec("\n".join(map("".join, cells)), namespace)
        assert namespace["losses"][-1] < namespace["losses"][0] / 10
        return
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=request.config.rootpath)
    shown = [
        out["data"] for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out
    ]
    assert any("5 nodes on" in data.get("text/html", "") for data in shown)


def test_the_harness_refuses_a_contender_with_other_results():
    def contenders(*values):
        return [Contender(f"gives {v}", lambda v=v: lambda: torch.tensor(v)) for v in values]

    options = {"warm_up": 2, "rounds": 2, "round_seconds": 0}
    assert "| gives 1.0 |" in table(measure(contenders(1.0), torch.device("cpu"), **options))
    with pytest.raises(AssertionError, match=r"gives 2\.0"):
        measure(contenders(1.0, 2.0), torch.device("cpu"), **options)


@pytest.mark.real_devices
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("kind", soak.KINDS)
def test_a_short_soak_leaves_no_tensors_or_threads_behind(kind, device):
    def usage():
        gc.collect()
        tensors = sum(type(own) in (torch.Tensor, torch.nn.Parameter) for own in gc.get_objects())
        return tensors, [thread.name for thread in threading.enumerate()]

    soak.run(kind, device, 200, lambda: None)
    tensors, threads = usage()
    soak.run(kind, device, 200, lambda: None)
    tensors_after, threads_after = usage()
    assert tensors_after <= tensors
    assert len(threads_after) <= len(threads), (threads, threads_after)
