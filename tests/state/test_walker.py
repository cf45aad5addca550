"""The walker finds all that watched code reads or writes, and little else."""

import pytest

from branchpar.state.backup import Backup
from branchpar.state.reads import Reads
from branchpar.state.snapshot import Snapshot
from branchpar.state.walker import Place, Walk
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
