"""Wrappers for all uses of torch's private API, except attributes of modules and optimizers.

tests/test_internals.py exercises them, and tests/replay/test_compiled.py those for compiled code,
so that a change in torch fails there first.

A name is looked up when it is used. If torch has changed it, an ``optional`` function falls back,
and a ``required`` one raises. Those that every call or every traced operation needs have no such
wrapper: ``check_scheduling`` and ``check_tracing`` try them once, before the work begins.
"""

# ruff: noqa: F403

from .checkpoints import *
from .compiler import *
from .cuda import *
from .distributed import *
from .fail_safe import UnsupportedTorch as UnsupportedTorch
from .features import *
from .guards import *
from .hooks import *
from .operators import *
from .scalers import *
from .surroundings import *
from .tensors import *
