"""Run a model's code to see what it does, and undo its effects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..core.dispatch.memory import address_of
from ..core.dispatch.ops import Op, tensors_among
from ..core.dispatch.tracer import traced_by
from ..core.placement import is_plain
from ..core.runtime.generators import generators_kept
from ..replay.optim.update import parameters_of
from ..replay.step.homes import Gradients, set_gradients
from .learner import Learner


@contextmanager
def undone(learner: Learner) -> Iterator[list[Any]]:
    """Restore on exit the gradients, the generators, and each tensor that the code writes to.

    The list that it yields gets an item for each such write.
    """
    leaves = [*(p for module in learner.modules for p in module.parameters())]
    gradients: Gradients = [(p, p.grad) for p in (*leaves, *parameters_of(learner.optimizer))]
    undo: list[Callable[[], Any]] = []
    made = set()

    def on_op(op: Op) -> Any:
        for _, tensor in op.written:
            if is_plain(tensor) and address_of(tensor) not in made:
                undo.append(partial(tensor.data.copy_, tensor.clone()))
        if (generator := op.named.get("generator")) is not None:
            undo.append(partial(generator.set_state, generator.get_state()))
        result = op.run()
        arguments = {address_of(tensor) for tensor in op.tensors if is_plain(tensor)}
        made.update(
            {address_of(tensor) for tensor in tensors_among([result]) if is_plain(tensor)}
            - arguments
        )
        return result

    # A lazy module's first weights have to stay.
    is_lazy = any(map(torch.nn.parameter.is_lazy, leaves))
    with generators_kept(filter(None, [learner.device])):
        try:
            set_gradients([(leaf, None) for leaf, _ in gradients if not is_lazy])
            with traced_by(Op.run if is_lazy else on_op):
                yield undo
        finally:
            for step in reversed(undo):
                step()
            set_gradients([] if is_lazy else gradients)
