"""A context that sets the grad and autocast modes for a solve, whatever the caller's are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def solver_modes() -> Iterator[None]:
    """Turn off autograd and autocast. A fit in half precision would be wrong."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as modes:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield
