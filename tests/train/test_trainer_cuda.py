"""What only real streams and real graphs can show of a trainer."""

import gc

import pytest
import torch
from torch import nn

from branchpar import Each, FallbackWarning, ParallelTrainer
from branchpar.replay.graphs.cuda import CudaGraph
from branchpar.train.static.fused import FusedUnit
from tests.ensemble import ADAM, SGD, Both, net, nets, squared_error
from tests.loop import Apply, runs_as
from tests.replay.test_cuda import LONG

pytestmark = pytest.mark.gpus(1)


def mixed():
    return [*nets(3), net(width=2), net(width=3)]


@pytest.mark.parametrize("static", [False, True])
def test_a_step_does_not_wait_for_the_gpu(device, static):
    both = Both(mixed(), device, static=static, clip_grad_norm=1)
    both.change(lambda side: side.active.__setitem__(1, False)).run()
    batch = both.batch()
    both.trainer.optimizers[0].param_groups[0]["lr"] = 0.5
    torch.cuda._sleep(10 * LONG)
    before = torch.cuda.current_stream().record_event()
    both.trainer.step(*batch)
    assert not before.query()


def test_settings_and_data_reach_a_gpu_that_lags_behind(device):
    x, y = torch.empty(5, 4), torch.empty(5, 5, 1).pin_memory()

    def after(side, call):
        for optimizer in side.optimizers:
            optimizer.param_groups[0]["lr"] = 0.002 * call
        if call >= 6:
            torch.cuda._sleep(LONG // 10)

    both = Both(mixed(), device).run(12, lambda call: (x.normal_(), Each(y.normal_())), after)
    assert both.runs_as == ["fused"] * 3 + ["replay"] * 2


def test_a_capture_that_breaks_leaves_the_groups_recorded(device):
    def waits(self, x):
        torch.cuda.synchronize()  # No dispatch mode can see this.
        return self.linear(x)

    both = Both([*nets(3), net(Apply(waits)), net(width=2)], device)
    with pytest.warns(FallbackWarning, match="model '3' runs eagerly: recording failed"):
        both.run(12)
    assert both.runs_as == ["fused"] * 3 + ["eager", "replay"]
    assert "one CUDA graph" in both.notes


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.filterwarnings("error:RNN module weights")
def test_cudnns_recurrent_layers_are_replayed(device, kind, dtype):
    def loss(model, x, y):
        output, state = model(x[:, None])
        return (output[:, 0] - y).pow(2).mean(), state

    both = Both([kind(4, 3, layers).to(dtype) for layers in (1, 2, 3)], device, loss=loss).run(18)
    assert both.runs_as == ["replay"] * 3


def test_dropout_on_streams(device):
    def loss(model):
        output = nn.functional.dropout(model.weight[:, 0] * 0 + 1)
        return output.sum(), output[:64]

    models = [nn.Linear(1, width, bias=False) for width in (64, 65, 66, 66)]
    trainer = ParallelTrainer(models, SGD, loss, devices=device, static=True)
    masks = torch.stack([mask for _ in range(9) for mask in trainer.step()[1]])
    assert runs_as(trainer) == ["replay", "replay", "fused", "fused"]
    assert len(masks.unique(dim=0)) == len(masks)


def test_a_first_replay_draws_afresh_when_the_capture_stream_lags(device, monkeypatch):
    def delayed(function, cycles):
        def call(*args):
            torch.cuda._sleep(cycles)
            return function(*args)

        return call

    def loss(model):
        return model.weight.sum(), torch.rand(64, device=device)

    # What a capture queues as it begins then runs while the first replay is under way.
    monkeypatch.setattr(CudaGraph, "begin", delayed(CudaGraph.begin, LONG))
    monkeypatch.setattr(FusedUnit, "issue", delayed(FusedUnit.issue, 3 * LONG))
    models = [nn.Linear(1, 1, bias=False) for _ in "ab"]
    trainer = ParallelTrainer(models, SGD, loss, devices=device, static=True)
    draws = torch.stack([own.cpu() for _ in range(6) for own in trainer.step()[1]])
    assert len(draws.unique(dim=0)) == 12


def test_a_large_group(device):
    models = [net(nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), width=64).double() for _ in range(40)]
    both = Both(models, device, clip_grad_norm=0.5)
    assert set(both.run(6, lambda call: both.batch(128)).runs_as) == {"fused"}


def test_recordings_give_their_memory_back(device):
    def use():
        models = [net(width=width) for width in (256, 256, 256, 300)]
        trainer = ParallelTrainer(models, ADAM, squared_error, devices=device, static=True)
        for _ in range(7):
            trainer.step(torch.ones(256, 4, device=device), torch.ones(256, 1, device=device))
        assert runs_as(trainer) == ["fused"] * 3 + ["replay"]

    def allocated():
        gc.collect()
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated()

    use()  # cuBLAS keeps a workspace for each stream.
    before = allocated()
    use()
    assert allocated() <= before


@pytest.mark.gpus(2)
@pytest.mark.parametrize("static", [False, True])
def test_two_gpus(static):
    both = Both(mixed() + mixed(), ["cuda:0"] * 5 + ["cuda:1"] * 5, static=static).run(18)
    assert ("one CUDA graph" in both.notes) == static
