"""The options and assigned devices of a module of branches, and how they are saved."""

from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from ..core.placement import DeviceLike, parse_device, visible_accelerators
from .layout import Strategy
from .merge import Merge

FORMAT = 1


@dataclass(frozen=True)
class Options:
    """The user's options for a module of branches: strategy, devices, home device and merge.

    Attributes:
        devices: The assigned device by branch name. Other branches follow ``.to()``.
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

    def __post_init__(self) -> None:
        if self.strategy not in get_args(Strategy):
            raise ValueError(
                f"strategy={self.strategy!r} is unknown.\n"
                f"Choose one of {', '.join(map(repr, get_args(Strategy)))}."
            )
        if not isinstance(self.static, bool):
            raise TypeError(f"static must be True or False, not {self.static!r}.")

    def device_of(self, name: str) -> torch.device | None:
        return (self.parked or self.devices[name]) if name in self.devices else None

    @property
    def current_home(self) -> torch.device | None:
        return self.home and (self.parked or self.home)

    def to_state(self) -> dict[str, Any]:
        """Return the options as plain data, so that a saved module names no private class."""
        return {
            "format": FORMAT,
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
        return cls(
            state["strategy"],
            state["static"],
            _if_present(state["home"]),
            state["named"],
            Merge(state["merge"], state["dim"]),
            {name: device for name, device in devices.items() if device is not None},
            parked=_if_present(state["parked"]),
        )


def parse_home(home: DeviceLike | None) -> torch.device | None:
    return None if home is None else parse_device(home, "home is")


def _if_present(name: str | None) -> torch.device | None:
    if name is None or name in ("cpu", "meta"):
        return None if name is None else torch.device(name)
    return next((device for device in visible_accelerators() if str(device) == name), None)
