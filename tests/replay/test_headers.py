"""Comparing tensors' headers notices whatever asking torch would."""

import gc

import pytest
import torch
from torch import nn

from branchpar.replay import headers

COUNT = 2 * headers.FEWEST_TENSORS


def assign(make):
    return lambda own: setattr(own, "data", make(own.data))


def swap(own):
    torch.utils.swap_tensors(own, nn.Parameter(own.detach().clone()))
    gc.collect()


MOVES = {
    "copy": assign(torch.clone),
    "set_": lambda own: own.requires_grad_(False).set_(own.clone()),
    "offset": assign(lambda own: own[1:]),
    "dtype": assign(torch.Tensor.double),
    "storage": lambda own: own.untyped_storage().resize_(2**16),
    "swap": swap,
}
OTHER_FORMS = {
    "transpose": assign(lambda own: own.transpose(-1, -2)),
    "narrow": assign(lambda own: own[..., :1]),
    "flatten": assign(torch.flatten),
    "freeze": lambda own: own.requires_grad_(False),
}


def weights(shape=(2, 2)):
    return [nn.Parameter(torch.ones(shape, device="cpu")) for _ in range(COUNT)]


def test_this_torch_has_a_known_layout():
    assert headers._find_layout() is not None


@pytest.fixture(params=["headers", "torch"])
def either_way(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(headers, "_find_layout", lambda: None)


@pytest.mark.parametrize("shape", [(2, 2), (2,) * 5, (2,) * 7])
@pytest.mark.parametrize("name", MOVES | OTHER_FORMS)
def test_each_change_of_form_is_noticed(name, shape, either_way):
    tensors = weights(shape)
    check = headers.tensor_check(tensors)
    with torch.no_grad():
        tensors[3].mul_(2)
    tensors[4].sum().backward()
    assert check()
    old = tensors[7].untyped_storage()
    (MOVES | OTHER_FORMS)[name](tensors[7])
    assert not check() and old.nbytes()


@pytest.mark.parametrize("name", MOVES)
def test_each_move_is_noticed_while_the_old_memory_lives(name, either_way):
    tensors = weights()
    check, old = headers.tensor_check([], tensors), tensors[-1].untyped_storage()
    assert check()
    MOVES[name](tensors[-1])
    assert not check() and old.nbytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda own, base: own[0].requires_grad_(),
        lambda own, base: own[1].requires_grad_(),
        lambda own, base: own[1].add_(torch.ones((), requires_grad=True)),
        lambda own, base: base.requires_grad_(),
    ],
)
def test_a_buffer_that_comes_to_need_a_gradient(change):
    tensors, base = [torch.ones(2) for _ in range(COUNT)], torch.ones(4)
    tensors[1].requires_grad_().requires_grad_(False)
    tensors[2] = base[:2]
    check = headers.tensor_check(tensors)
    assert check()
    change(tensors, base)
    assert any(own.requires_grad for own in tensors) and not check()


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    "change", [lambda own: setattr(own, "grad", torch.ones_like(own)), lambda own: swap(own)]
)
def test_another_gradient_is_noticed(change, index):
    tensors = weights()
    tensors[0].grad = torch.ones_like(tensors[0])
    check = headers.gradient_check(tensors)
    tensors[0].grad.zero_()
    assert check()
    change(tensors[index])
    assert not check()


def test_a_layout_that_misses_a_change_is_not_used(monkeypatch):
    wrong = headers._offsets()._replace(flags=(0,))
    monkeypatch.setattr(headers, "_offsets", lambda: wrong)
    assert headers._find_layout.__wrapped__() is None
