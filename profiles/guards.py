"""What the guards cost before each replay. Run `python -m profiles.guards`."""

import statistics
import timeit
from functools import partial
from unittest import mock

from branchpar import CapturedStep, ParallelBranches
from branchpar.replay.guards.guards import Guards

from . import branches, by_hand, ensembles, models
from . import real_workloads as real
from .harness import begin, markdown, timed
from .networks import NETWORKS

WARM_UP = 9


def captured(make, device):
    return by_hand.step_of(by_hand.made_on(device, make), by_hand.ours, CapturedStep)


def static(network, device):
    return branches.eager(network, partial(ParallelBranches, merge="cat", static=True), device)


WORKLOADS = {
    **{name: partial(captured, make) for name, make in by_hand.BRANCHES.items()},
    "bert": partial(captured, real.one_bert),
    "static-towers": partial(static, NETWORKS["towers"]),
    "lenets": lambda device: by_hand.trainer(by_hand.made_on(device, real.lenets)),
    "gpts": lambda device: by_hand.trainer(by_hand.made_on(device, real.gpts)),
    "64-mlps": lambda device: models.trainer(ensembles.ensemble(device, 64)),
}


def seconds_of_guards(step):
    """Return the host's time for all the checks of guards that one step makes."""
    with mock.patch.object(Guards, "holds", autospec=True, side_effect=Guards.holds) as holds:
        step()
    checked = [call.args[0] for call in holds.call_args_list]
    return sum(min(timeit.repeat(guards.holds, number=20)) / 20 for guards in checked)


def main():
    device, chosen, _ = begin("guards", "The cost of guards", [*WORKLOADS], [], "nothing")
    rows = []
    for name in chosen:
        step = WORKLOADS[name](device)
        warm_up = timed(step, device, WARM_UP)
        seconds = statistics.median(timed(step, device, 20) / 20 for _ in range(9))
        guards = seconds_of_guards(step)
        rows.append([name, f"{1e3 * guards:.3f}", f"{1e3 * seconds:.3f}", f"{warm_up:.1f}"])
    print(f"\n{markdown(['', 'guards, ms', 'step, ms', f'first {WARM_UP} steps, s'], rows)}")


if __name__ == "__main__":
    main()
