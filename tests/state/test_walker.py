"""The walker finds all that watched code reads or writes, and little else."""

import functools
import logging
from types import ModuleType, SimpleNamespace

import pytest
import torch

from branchpar.core.state.backup import Backup
from branchpar.core.state.reads import Reads
from branchpar.core.state.snapshot import Snapshot
from branchpar.core.state.walker import Place, Walk
from tests.state.programs import Program

pytestmark = pytest.mark.real_devices
SEEDS = range(100)


def snapshot_after_watching(function):
    function()
    reads = Reads()
    with reads.watching():
        function()
    return Snapshot(Walk([(function, Place(None, "f"))], reads).state), reads


def test_a_change_counts_only_where_the_code_reads():
    for seed in SEEDS:
        program = Program(seed)
        snapshot, _ = snapshot_after_watching(program.factor)
        program.factor()
        assert snapshot.holds(), program.source
        for index in range(len(program.kinds)):
            program.put(index, 3.0)
            assert snapshot.holds() == (index not in program.used), (index, program.source)
            snapshot, _ = snapshot_after_watching(program.factor)


def test_a_write_is_found_with_its_line():
    for seed in SEEDS:
        program = Program(seed, writes=True)
        snapshot, reads = snapshot_after_watching(program.factor)
        program.factor()
        assert not snapshot.holds(), program.source
        assert reads.line_of(snapshot.change().name, is_write=True).startswith(" at program.py:")


def test_a_backup_undoes_a_write():
    for seed in SEEDS:
        program, backup = Program(seed, writes=True), Backup()
        before = program.values()
        backup.add([program.factor])
        with backup.watching():
            program.factor()
        assert program.values() != before
        backup.restore()
        assert program.values() == before, program.source


def cached():
    settings = SimpleNamespace(beta=1.0)
    beta = functools.lru_cache(lambda: settings.beta)
    return beta, lambda: (setattr(settings, "beta", 3.0), beta.cache_clear(), beta())


def flagged_weight():
    weights = [torch.ones(1)]
    return (
        lambda: [getattr(weight, "no_decay", False) for weight in weights],
        lambda: setattr(weights[0], "no_decay", True),
    )


def validated():
    config = pytest.importorskip("pydantic").create_model("Config", beta=(float, 1.0))()
    return lambda: config.model_dump(), lambda: setattr(config, "beta", 3.0)


def patched():
    vars(library := ModuleType("torch.library_of_a_test")).update(function=abs)
    return lambda: library.function(1), lambda: setattr(library, "function", float)


def logged():
    logging.getLogger("walked").setLevel(logging.ERROR)
    return (
        lambda: logging.getLogger("walked").isEnabledFor(logging.DEBUG),
        lambda: logging.getLogger("walked").setLevel(logging.DEBUG),
    )


def registered():
    base, heirs = type("Base", (), {}), []
    return lambda: base.__subclasses__(), lambda: heirs.append(type("Heir", (base,), {}))


def group_by_a_variable():
    optimizer = torch.optim.SGD([torch.ones(1)])
    return (
        lambda key="lr": [group[key] for group in optimizer.param_groups],
        lambda: optimizer.param_groups[0].update(lr=0.5),
    )


def measured():
    data = [0] * 50_000
    return lambda: len(data), data.pop


@pytest.mark.parametrize(
    "make",
    [cached, flagged_weight, validated, patched, logged, registered, group_by_a_variable, measured],
)
def test_a_change_in_an_odd_place(make):
    read, change = make()
    snapshot, _ = snapshot_after_watching(read)
    assert snapshot.holds()
    change()
    assert not snapshot.holds()


def test_a_counter_is_not_mistaken_for_what_the_code_reads():
    class Trainer:
        def __init__(self):
            self.step, self.state, self.kind = 0, {"step": 0}, "mean"
            self.optimizers = [torch.optim.SGD([torch.ones(1)])]

        def loss_mean(self):
            return "beta" in self.state

        def work(self):
            for optimizer in self.optimizers:
                optimizer.step()
                assert [group["params"] for group in optimizer.param_groups]
            return getattr(self, f"loss_{self.kind}")()

    trainer = Trainer()
    snapshot, _ = snapshot_after_watching(trainer.work)
    trainer.step = trainer.state["step"] = trainer.optimizers[0].param_groups[0]["lr"] = 1
    assert snapshot.holds()
    trainer.state["beta"] = 1
    assert not snapshot.holds()
