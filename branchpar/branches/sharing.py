"""Tell which branches can take a shared input without a copy of their own.

Nothing is known of the user's code, which may write to its input, keep it or return it. Torch's
own layers do none of that, unless they are told to work in place.
"""

from typing import Any

from torch import nn

from ..core import internals

_POOLS = "MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"
_SIZED = "Conv", "ConvTranspose", "BatchNorm", "InstanceNorm", *_POOLS
# They return new tensors.
_READERS: tuple[Any, ...] = (
    *(getattr(nn, f"{name}{axes}d") for name in _SIZED for axes in (1, 2, 3)),
    *(nn.Linear, nn.Bilinear, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.Softmax),
    *(nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell),
)
# They may return their input, or a view of it.
_RELAYS: set[Any] = {nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d}
_FORWARDS = {kind: kind.forward for kind in (*_READERS, *_RELAYS, nn.Sequential)}


def only_reads(branch: Any) -> bool:
    """Tell whether a branch is known not to modify, keep or return its input.

    >>> only_reads(nn.Sequential(nn.Dropout(), nn.Linear(4, 4), nn.ReLU(inplace=True)))
    True
    >>> only_reads(nn.ReLU(inplace=True)), only_reads(nn.Flatten())
    (False, False)
    """
    return _consumes(branch) is True and not internals.has_global_module_hooks()


def _consumes(layer: Any) -> bool | None:
    """Return True if a layer only reads its input, None if it may pass it on, and else False."""
    kind = type(layer)
    if kind not in _FORWARDS or kind.forward is not _FORWARDS[kind]:
        return False
    settings = vars(layer)
    if "forward" in settings or settings.get("inplace") or internals.has_forward_hooks(layer):
        return False
    if kind is not nn.Sequential:
        return None if kind in _RELAYS else True
    for inner in settings["_modules"].values():
        if (verdict := _consumes(inner)) is not None:
            return verdict
    return None
