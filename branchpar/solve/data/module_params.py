"""Use a module's trainable parameters as a solver's unknowns, and write the solution back."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...core import internals
from .arrays import Data

_TABLES = frozenset(vars(nn.Module())) - {"training"}


class ModuleParams:
    """The parameters of modules with one architecture, run through the first one's ``forward``.

    Attributes:
        form: A hashable description of a module's structure and non-tensor attributes.
        fixed: Frozen parameters, buffers, and tensors that are plain attributes.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        form: Hashable,
        trained: dict[str, Data],
        fixed: dict[str, Data],
    ) -> None:
        self.modules, self.form, self.trained, self.fixed = modules, form, trained, fixed

    @classmethod
    def of(cls, module: nn.Module) -> "ModuleParams":
        trained: dict[str, Data] = {}
        fixed: dict[str, Data] = {}
        firsts: dict[int, str] = {}
        form: list[Any] = []
        for name, value in _contents(module, ""):
            if not isinstance(value, Tensor):
                form.append((name, _by_value(value)))
            elif firsts.setdefault(id(value), name) != name:
                form.append((name, firsts[id(value)]))
            else:
                is_trained = isinstance(value, nn.Parameter) and value.requires_grad
                (trained if is_trained else fixed)[name] = Data(value.detach())
        return cls([module], tuple(form), trained, fixed)

    def call(self, function: Callable[[nn.Module], Any], tensors: Mapping[str, Tensor]) -> Any:
        """Call ``function`` on the first module, with ``tensors`` swapped in by name."""
        named = {f"module.{name}": tensor for name, tensor in tensors.items()}
        before = [(vars(module), dict(vars(module))) for module in self.modules[0].modules()]
        try:
            return torch.func.functional_call(_ModuleCaller(self.modules[0]), named, (function,))
        finally:
            for attributes, old in before:  # A forward may have kept one of vmap's tensors.
                for name in attributes.keys() - old.keys():
                    del attributes[name]
                attributes.update(old)

    def parameters(self, name: str) -> list[Tensor]:
        return [module.get_parameter(name) for module in self.modules]

    @torch.no_grad()
    def write_back(self, solved: Mapping[str, Tensor]) -> None:
        for name, rows in solved.items():
            parameters = self.parameters(name)
            internals.foreach_copy_(parameters, rows.to(parameters[0]).unbind())


class _ModuleCaller(nn.Module):
    """Lets ``functional_call`` run any function of a module, and not just its ``forward``."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.module)


def _contents(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, (type(module), *(h for t in internals.module_hooks(module) for h in t.values()))
    for table in (module._parameters, module._buffers, vars(module)):
        yield from ((prefix + name, value) for name, value in table.items() if name not in _TABLES)
    for name, child in module._modules.items():
        if child is not None:
            yield from _contents(child, f"{prefix}{name}.")


def _by_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value), *map(_by_value, value)
    if isinstance(value, dict):
        return dict, *map(_by_value, value.items())
    is_known = isinstance(value, Hashable) and not isinstance(value, Tensor)
    return (type(value), value) if is_known else id(value)


def check_apart(groups: Sequence[ModuleParams]) -> None:
    """Raise if a trainable parameter belongs to several problems."""
    seen: set[int] = set()
    for params in groups:
        for name in params.trained:
            addresses = [weight.data_ptr() for weight in params.parameters(name) if weight.numel()]
            expected = len(seen) + len(addresses)
            seen.update(addresses)
            if len(seen) < expected:
                raise ValueError(
                    f"x0 has modules that share the parameter {name!r}, so their problems are not "
                    "independent.\nGive each its own copy, or freeze it with requires_grad_(False)."
                )
