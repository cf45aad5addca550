"""Give ``fit`` and ``profile`` what they need of a trainer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.each import Call
from .learner import Job, Learner, Outcome
from .results import Results
from .sharding import Shard
from .sweep.feed import Feed


class TrainerHandle(NamedTuple):
    """A trainer's internals for ``fit`` and ``profile``: its models, and functions to run them.

    Attributes:
        active: The trainer's own mask, which may be written to.
        run: Runs those of this rank's models that a mask has: on a call, or on a feed's steps.
        compute: Runs one model's own code on its part of a call, with no update.
        evaluating: Returns a context in which the models are in eval mode, without gradients.
        fitting: Returns a context in which results do not depend on the progress of the warm-up.
    """

    learners: Sequence[Learner]
    is_named: bool
    active: np.ndarray
    shard: Shard
    home: Callable[[], torch.device]
    run: Callable[[Job, Call | Feed, np.ndarray], list[Results]]
    compute: Callable[[Learner, Job, Call], Outcome]
    evaluating: Callable[[], AbstractContextManager[None]]
    fitting: Callable[[], AbstractContextManager[None]]
    load_state_dict: Callable[[Mapping[str, Any]], None]
