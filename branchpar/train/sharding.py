"""Share a trainer's models among ranks, and give every rank all results."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..branches.execution.transfer import gather
from ..core import fallback
from ..core.distributed.ranks import Ranks
from ..core.placement import CPU, is_accelerator, spread_over, usable_devices
from ..replay.optim.update import parameters_of
from .checkpoint import copied
from .criteria import is_trained
from .learner import Learner


class Shard:
    """Knows which rank trains which model, and exchanges their results.

    Attributes:
        owners: The rank of each model.
        own: The mask of this rank's models.
        calls: How many seeds it has made.
    """

    def __init__(
        self, ranks: Ranks, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        self.ranks, self.owners, self.calls = ranks, [0] * len(models), 0
        if ranks.size > 1:
            # An optimizer may train a tensor that is in no model, and that another trains too.
            wholes = [
                nn.ModuleList([model, nn.ParameterList(parameters_of(optimizer))])
                for model, optimizer in zip(models, optimizers, strict=True)
            ]
            self.owners = spread_over(wholes, range(ranks.size))
        self.own = np.array(self.owners) == ranks.rank
        if (busy := len(set(self.owners))) < min(ranks.size, len(models)):
            fallback.warn(
                f"only {busy} of {ranks.size} ranks get models, since those that share a weight "
                "stay together. Give each its own copy of a frozen layer."
            )

    @contextmanager
    def own_draws(self, devices: Iterable[torch.device | None]) -> Iterator[None]:
        """Seed this rank's generators differently in the context, or ranks could share dropout."""
        self.calls += 1
        state = torch.get_rng_state().numpy().tobytes()
        seed = zlib.crc32(f"{self.ranks.rank} {self.calls}".encode() + state)
        gpus = [device.index for device in devices if device is not None and device.type == "cuda"]
        generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
        states = [generator.get_state() for generator in generators]
        try:
            for number, generator in enumerate(generators):
                generator.manual_seed(seed + (number << 32))
            yield
        finally:
            for generator, saved in zip(generators, states, strict=True):
                generator.set_state(saved)

    def _home(self, device: torch.device, on_accelerators: Iterable[bool]) -> torch.device:
        """Return the device for results. A rank without models takes the kind that others use."""
        return device if self.own.any() or not any(on_accelerators) else usable_devices()[0]

    def merged(self, values: list[Any]) -> list[Any]:
        """Given each rank's values by model, return each model's from the rank that trains it."""
        return [values[rank][index] for index, rank in enumerate(self.owners)]

    def merged_rows(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Given an array from each rank, return each model's row from the rank that trains it."""
        return rows[0] if len(rows) == 1 else np.stack(rows)[self.owners, range(len(self.owners))]

    def share_weights(self, learners: Sequence[Learner]) -> None:
        """Send each model's weights and buffers from the rank that trains it to all others."""
        if self.ranks.size == 1:
            return
        # A criterion without trained weights may serve the models of several ranks.
        modules = [x.modules if is_trained(x.loss) else [x.model] for x in learners]
        with self.ranks.together("fit") as collective:
            mine = np.flatnonzero(self.own).tolist()
            collective.result = copied({i: [m.state_dict() for m in modules[i]] for i in mine}, {})
        for index, states in enumerate(self.merged(collective.results)):
            for module, state in zip(modules[index], states, strict=True):
                if not self.own[index]:
                    module.load_state_dict(state)

    def losses(
        self, name: str, compute: Callable[[], tuple[Tensor, bool | None]]
    ) -> tuple[Tensor, bool | None]:
        """Compute this rank's losses, and return those of all ranks.

        Also return whether the losses came with extra values, or None if no model ran.
        """
        with self.ranks.together(name) as collective:
            losses, has_extras = compute()
            values = losses.tolist()
            local = {index: values[index] for index in np.flatnonzero(self.own).tolist()}
            collective.result = local, has_extras, losses.dtype, is_accelerator(losses.device)
        by_rank, *others = zip(*collective.results, strict=True)
        ran = [report for report in zip(*others, strict=True) if report[0] is not None]
        dtype = ran[0][1] if ran else losses.dtype
        for _, other, _ in ran:
            dtype = torch.promote_types(dtype, other)
        home = self._home(losses.device, others[2])
        every = torch.tensor(self.merged(list(by_rank)), dtype=dtype, device=home)
        return every, any(report[0] for report in ran) if ran else None

    def outputs(
        self, compute: Callable[[], dict[int, Any]], home: torch.device
    ) -> tuple[dict[int, Any], torch.device]:
        """Compute this rank's predictions. Return all ranks', and the device for the others'."""
        with self.ranks.together("predict") as collective:
            local = compute()
            collective.result = gather(local, CPU), is_accelerator(home)
        every, on_accelerators = zip(*collective.results, strict=True)
        theirs = {
            index: outputs[index] for outputs in every for index in outputs.keys() - local.keys()
        }
        home = self._home(home, on_accelerators)
        return gather(theirs, home) | local, home
