"""These tests run on every rank of a torchrun, which tests/distributed/test_torchrun.py starts."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from branchpar.core.placement import usable_devices


@pytest.fixture(scope="session", autouse=True)
def world():
    backend = os.environ.get("BRANCHPAR_BACKEND", "gloo")
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def device(world):
    return usable_devices()[0]


@pytest.fixture
def rank(world):
    return dist.get_rank()


@pytest.fixture
def last(world):
    return dist.get_world_size() - 1
