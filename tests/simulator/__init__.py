"""Four simulated accelerators, ``sim:0`` to ``sim:3``, that check the order of work on streams.

Importing this package makes them the process's accelerator for good. Import it before the
first ``backward()``, because the autograd engine counts devices only once.
"""

from branchpar.core.state.reads import UNWATCHED

from . import collectives, device, kernels
from .device import own_stream, take_contexts
from .graphs import Graph
from .ordering import Operation, Race, mark, ordered, races, reset, reuse_hazards

__all__ = ["Graph", "Operation", "Race", "mark", "ordered", "races", "reset", "reuse_hazards"]
__all__ += ["own_stream", "take_contexts"]

device.register()
kernels.register()
collectives.register()
UNWATCHED.append(__name__)  # It stands for code in C++.
