"""Check the options of ``curve_fit``, and translate those that have SciPy's names."""

from typing import Any

import numpy as np
import torch

from ..methods.losses import LOSSES
from ..options import SolveOptions

_CHOICES = {
    "nan_policy": (None, "propagate", "omit", "raise"),
    "noise": ("gaussian", "poisson"),
    "loss": tuple(LOSSES),
    "dtype": (None, torch.float32, torch.float64),
    "method": (None, "lm", "trf", "dogbox"),
}
# These steer SciPy's way to the minimum, and do not change where it is.
_WITHOUT_EFFECT = "factor col_deriv tr_solver tr_options jac_sparsity verbose workers"
_REMEDIES = {
    "full_output": "The Solution has it all: fun for fvec, steps for nfev, and status for ier.",
    "args": "Bind further arguments with functools.partial, or put them into xdata.",
    "kwargs": "Bind further arguments with functools.partial.",
    "callback": "Pass progress=True to watch a fit, and max_steps to end it early.",
}


def check_choices(**choices: Any) -> None:
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {list(_CHOICES[name])}, not {value!r}.")


def translated(options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Translate SciPy's options for ``least_squares``. Also return any finite-difference step."""
    options = {name: v for name, v in options.items() if name not in _WITHOUT_EFFECT.split()}
    for name, remedy in _REMEDIES.items():
        if options.pop(name, None):
            raise TypeError(f"curve_fit has no option {name!r}.\n{remedy}")
    for name in ("maxfev", "max_nfev"):
        limit = options.pop(name, None)  # SciPy's 0 stands for its default.
        if limit and options.setdefault("max_steps", int(limit)) != int(limit):
            raise ValueError(f"{name} and max_steps are one limit.\nGive only one of them.")
    for name, power in (("x_scale", 1), ("diag", -1)):
        # Only the ratios matter, so a number says no more than "jac" does.
        if np.ndim(entries := options.pop(name, None)):
            sizes = np.asarray(entries, float).ravel()
            if not (np.isfinite(sizes) & (sizes > 0)).all():
                raise ValueError(f"{name} must be positive and finite, not {entries!r}.")
            options["x_scale"] = tuple((sizes**power).tolist())
    step, noise = options.pop("diff_step", None), options.pop("epsfcn", None)
    known = [name for name in SolveOptions._fields if name != "absolute_sigma"]
    if unknown := options.keys() - known:
        raise TypeError(f"curve_fit has no option {min(unknown)!r}. It passes on {known}.")
    return options, noise**0.5 if noise else step
