import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """A sum's last bits depend on the threads, and the program that is killed has one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
