"""A trainer's devices do not wait for each other, and get one copy of the shared data each."""

import pytest
import torch

from branchpar import Each, ParallelTrainer
from tests import simulator
from tests.ensemble import SGD, STEPS, nets, squared_error
from tests.simulator import kernels

DEVICES = ["sim:0", "sim:1", "sim:2"]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("source", ["sim:0", "sim:3"])
def test_devices_overlap(monkeypatch, static, source):
    marks, copies = {}, []

    def marking(function, device_of):
        def call(*args):
            device = str(device_of(*args))
            marks.setdefault(device, []).append(simulator.mark("start", device))
            result = function(*args)
            marks[device].append(simulator.mark("end", device))
            return result

        return call

    def launch(name, lane, reads, writes, launch=kernels.launch):
        if name == "peer_copy" and reads[0].shape == (5, 4):
            copies.append(str(writes[0].device))
        return launch(name, lane, reads, writes)

    loss = squared_error if static else marking(squared_error, lambda model, x, y: x.device)
    trainer = ParallelTrainer(nets(6), SGD, loss, devices=DEVICES * 2, static=static)
    batch = torch.ones(5, 4).to(source), Each(torch.ones(6, 5, 1).to(source))
    for _ in range(STEPS):
        trainer.step(*batch)
    marks.clear()
    monkeypatch.setattr(kernels, "launch", launch)
    monkeypatch.setattr(
        simulator.Graph, "replay", marking(simulator.Graph.replay, lambda g: g._device)
    )
    trainer.step(*batch)

    assert sorted(copies) == [device for device in DEVICES if device != source]
    assert sorted(marks) == DEVICES
    for first in DEVICES:
        for second in set(DEVICES) - {first}:
            assert not simulator.ordered(marks[first][0], marks[second][-1])
