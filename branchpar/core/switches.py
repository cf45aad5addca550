"""Turn optimisations off by name and log decisions, so that a wrong result can be bisected."""

import logging
import os

VARIABLE = "BRANCHPAR_OFF"
OPTIMISATIONS = {
    "replay": "CUDA graphs, in every front end and in the solvers",
    "fusion": "running like branches or models as one",
    "dataflow": "streams by data flow, inside a capture",
    "update": "the generated kernel for an optimizer's step",
    "feed": "runs of a sweep's steps with one check of the guards",
    "threads": "threads for deep branches, unless the strategy asks for them",
    "kernels": "the solvers' generated kernels",
    "shortcuts": "skipping the planning of a call that is like the last one",
}
logger = logging.getLogger("branchpar")


def is_on(name: str) -> bool:
    """Tell whether ``BRANCHPAR_OFF`` allows an optimisation. Ask when deciding, not per call."""
    names = set(os.environ.get(VARIABLE, "").replace(",", " ").split())
    if unknown := (names | {name}) - {"all", *OPTIMISATIONS}:
        raise ValueError(
            f"{VARIABLE} names {sorted(unknown)}, which is no optimisation.\n"
            f'Choose from {list(OPTIMISATIONS)}, or "all".'
        )
    if is_off := name in names or "all" in names:
        logger.debug("%s is off, as %s asks", name, VARIABLE)
    return not is_off
