"""Do work on each rank of a process group, and end with all results or the same error on all.

Every message is one collective of one size, with the call's name and number in it. So ranks
that make different calls get an error, where other collectives would hang or mix up their data.
"""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import eq
from typing import Any

import torch
import torch.distributed as dist

from ..placement import CPU, usable_devices
from .messages import packed_error, pickled, unpacked_error

_FIRST_BYTES = 4096
_LENGTH_BYTES = 8
_PULSE_SECONDS = 2.0
_WORKING, _DONE, _FAILED = "working", "done", "failed"

_calls: Counter[str] = Counter()  # By the name of a group.


class _Stop(BaseException):
    """Wraps an error that all ranks must raise, so that ``except Exception`` cannot catch it."""


class Ranks:
    """The ranks of a process group that share a call. With no group, one rank sends nothing."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size, self.name = group, 0, 1, ""
        if group is None:
            return
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"shard must be a process group that this rank is in, not {group!r}.\n"
                "Call init_process_group, and pass torch.distributed.group.WORLD."
            )
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.name = group.group_name
        has_cpu = "cpu:" in dist.get_backend_config(group)
        self._device = CPU if has_cpu else group.bound_device_id or usable_devices()[0]

    @property
    def is_group(self) -> bool:
        return self._group is not None

    @contextmanager
    def together(self, name: str) -> Iterator["Collective"]:
        """Run the block on every rank, and wait for all to finish. If any raises, all do."""
        collective = Collective(self, name)
        if not self.is_group:
            yield collective
            collective.results = [collective.result]
            return
        try:
            try:
                yield collective
                message = _DONE, pickled(collective.result)
            except _Stop:
                raise
            except BaseException as error:  # Ctrl-C too, or the ranks would fall out of step.
                collective.error, message = error, (_FAILED, packed_error(error))
            collective.send(*message)
            while collective.is_waiting:
                collective.send(_WORKING)
        except _Stop as stop:
            raise stop.args[0] from stop.args[0].__cause__
        finally:
            collective.error = None

    def gather(self, data: bytes) -> list[bytes]:
        data = len(data).to_bytes(_LENGTH_BYTES, "little") + data
        messages = self._all_gather(data[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [
            _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
            for message in messages
        ]
        if max(ends) > _FIRST_BYTES:
            rests = self._all_gather(data[_FIRST_BYTES:], max(ends) - _FIRST_BYTES)
            messages = [first + rest for first, rest in zip(messages, rests, strict=True)]
        return [message[_LENGTH_BYTES:end] for message, end in zip(messages, ends, strict=True)]

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        with torch.inference_mode(False):  # The backend's threads are not in that mode.
            sent = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8).to(self._device)
            every = sent.new_empty(self.size, size)
            if sent.is_cpu and size <= _FIRST_BYTES:  # Gloo's all_gather takes a hop for each rank.
                dist.all_to_all_single(every, sent.repeat(self.size, 1), group=self._group)
            else:
                dist.all_gather(list(every), sent, self._group)
            return [part.tobytes() for part in every.cpu().numpy()]


class Collective:
    """Exchanges the ranks' results: set ``result`` in ``together``, and read ``results`` after."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        _calls[ranks.name] += 1
        self._ranks, self._name, self._number = ranks, name, _calls[ranks.name]
        self.result: Any = None
        self.results: list[Any] = [None] * ranks.size
        self.error: BaseException | None = None
        self._unfinished = set(range(ranks.size))
        self._due = time.monotonic() + _PULSE_SECONDS

    @property
    def is_waiting(self) -> bool:
        return bool(self._unfinished)

    def pulse(self) -> None:
        """Send a heartbeat during long work, to get other ranks' errors and prevent timeouts."""
        if self._ranks.is_group and time.monotonic() >= self._due:
            self.send(_WORKING)
            self._due = time.monotonic() + _PULSE_SECONDS

    def send(self, state: str, data: bytes = b"") -> None:
        try:
            received = self._ranks.gather(pickle.dumps((self._name, self._number, state, data)))
        except RuntimeError as error:
            error.add_note(f"Raised in {self._name}, as another rank has ended or does not answer.")
            error.__cause__ = self.error
            raise _Stop(error) from None
        messages = list(map(pickle.loads, received))
        if len(names := {name: rank for rank, (name, *_) in enumerate(messages)}) > 1:
            calls = ", ".join(f"{name} on rank {rank}" for name, rank in names.items())
            _calls[self._ranks.name] = max(number for _, number, *_ in messages)
            words = f"the ranks make different calls: {calls}.\nMake each call on every rank."
            raise _Stop(RuntimeError(words))
        if len(numbers := {number for _, number, *_ in messages}) > 1:
            _calls[self._ranks.name] = max(numbers)
            words = f"a rank has left an earlier {self._name}, in which the others still are."
            raise _Stop(RuntimeError(f"{words}\nThe next call will find them in step again."))
        for rank, (*_, state, data) in enumerate(messages):
            if state == _FAILED:
                raise _Stop(self.error if rank == self._ranks.rank else unpacked_error(data, rank))
            if state == _DONE:
                self._unfinished.remove(rank)
                self.results[rank] = self.result if rank == self._ranks.rank else pickle.loads(data)

    def check_agreement(self, what: str, remedy: str, same: Callable[..., bool] = eq) -> None:
        """Raise unless all ranks had the same result."""
        for rank, result in enumerate(self.results):
            if rank and not same(result, self.results[0]):
                raise ValueError(f"ranks 0 and {rank} were given different {what}.\n{remedy}")
