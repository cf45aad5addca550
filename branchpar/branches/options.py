"""The options and assigned devices of a module of branches, and how they are saved."""

from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from ..core.placement import DeviceLike, parse_device, visible_accelerators
from .layout import Strategy
from .merge import Merge

FORMAT = 2  # It adds cuts and chunks. A module with neither is saved in format 1.


@dataclass(frozen=True)
class Options:
    """The user's options for a module of branches: strategy, devices, home device and merge.

    Attributes:
        devices: The assigned device by branch name. Other branches follow ``.to()``.
        cuts: For each spread branch, its devices by submodule name. ``devices`` has the first.
        rooms: The memory that "auto" has found on each device. It is not saved.
        parked: The CPU or meta device, while ``.to()`` keeps all assigned branches there.
    """

    strategy: Strategy
    static: bool
    home: torch.device | None
    named: bool = True
    merge: Merge = field(default_factory=Merge)
    devices: dict[str, torch.device] = field(default_factory=dict)
    streams: dict[str, torch.Stream] = field(default_factory=dict)
    parked: torch.device | None = None
    chunks: int = 1
    cuts: dict[str, dict[str, torch.device]] = field(default_factory=dict)
    rooms: dict[torch.device, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.strategy not in get_args(Strategy):
            raise ValueError(
                f"strategy={self.strategy!r} is unknown.\n"
                f"Choose one of {', '.join(map(repr, get_args(Strategy)))}."
            )
        if not isinstance(self.static, bool):
            raise TypeError(f"static must be True or False, not {self.static!r}.")
        if type(self.chunks) is not int or self.chunks < 1:
            raise ValueError(f"chunks must be a positive integer, not {self.chunks!r}.")

    def device_of(self, name: str) -> torch.device | None:
        return (self.parked or self.devices[name]) if name in self.devices else None

    def place_of(self, name: str) -> Any:
        """Return a branch's device, its devices by submodule name if it is spread, or None."""
        return self.cuts[name] if name in self.cuts and not self.parked else self.device_of(name)

    @property
    def current_home(self) -> torch.device | None:
        return self.home and (self.parked or self.home)

    def to_state(self) -> dict[str, Any]:
        """Return the options as plain data, so that a saved module names no private class."""
        cuts = {name: {p: str(d) for p, d in cuts.items()} for name, cuts in self.cuts.items()}
        added = {"format": FORMAT, "chunks": self.chunks, "cuts": cuts}
        return {
            **(added if cuts or self.chunks > 1 else {"format": 1}),
            "named": self.named,
            "merge": self.merge.how,
            "dim": self.merge.dim,
            "strategy": self.strategy,
            "static": self.static,
            "home": self.home and str(self.home),
            "devices": {name: str(device) for name, device in self.devices.items()},
            "parked": self.parked and str(self.parked),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Options":
        """Restore the options. An assignment to a device that this machine lacks is dropped."""
        if state["format"] > FORMAT:
            raise RuntimeError(
                f"this module was saved in format {state['format']}, but this version "
                f"reads formats up to {FORMAT}.\nUpgrade branchpar."
            )
        devices = {name: _if_present(device) for name, device in state["devices"].items()}
        cuts: dict[str, Any] = {
            name: {path: _if_present(device) for path, device in saved.items()}
            for name, saved in state.get("cuts", {}).items()
        }
        for name in [name for name in cuts if None in cuts[name].values()]:
            cuts[name], devices[name] = {}, None  # Its tensors still follow, wherever it is put.
        return cls(
            state["strategy"],
            state["static"],
            _if_present(state["home"]),
            state["named"],
            Merge(state["merge"], state["dim"]),
            {name: device for name, device in devices.items() if device is not None},
            parked=_if_present(state["parked"]),
            chunks=state.get("chunks", 1),
            cuts=cuts,
        )


def parse_home(home: DeviceLike | None) -> torch.device | None:
    return None if home is None else parse_device(home, "home is")


def _if_present(name: str | None) -> torch.device | None:
    if name is None or name in ("cpu", "meta"):
        return None if name is None else torch.device(name)
    return next((device for device in visible_accelerators() if str(device) == name), None)
