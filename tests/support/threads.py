"""Two threads that each train a model, in an order that is the same in every run."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.training import IN

_readers = set()


class Guarded(nn.Parameter):
    """Notes each thread that reads its gradient. torch can crash if one does so while another clears it."""

    @property
    def grad(self):
        _readers.add(threading.get_ident())
        return torch.Tensor.grad.__get__(self)

    @grad.setter
    def grad(self, value):
        torch.Tensor.grad.__set__(self, value)


class Neighbour:
    """Another thread's training, with a loader and a reentrant checkpoint. Each call runs a part of it to its end."""

    def __init__(self, device):
        self.model = nn.Sequential(nn.Linear(IN, 3), nn.Linear(3, 5)).to(device)
        self.model[0].weight = Guarded(self.model[0].weight.detach())
        self._optimizer = torch.optim.Adam(self.model.parameters())
        self._batches = iter(DataLoader(torch.ones(7000, IN, device=device), 7))
        self._pool = ThreadPoolExecutor(1)
        self.thread = self._pool.submit(threading.get_ident).result()
        _readers.clear()

    def _forward(self):
        self._optimizer.zero_grad()
        self._loss = checkpoint(self.model[1], self.model[0](next(self._batches)), use_reentrant=True).sum()

    def _backward(self):
        self._loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()

    def forward(self):
        self._pool.submit(self._forward).result()

    def backward(self):
        self._pool.submit(self._backward).result()

    def step(self):
        self.forward()
        self.backward()


@contextlib.contextmanager
def neighbour(device="cpu"):
    """On leaving, it asserts that no other thread has read its gradient."""
    other = Neighbour(device)
    with other._pool:
        yield other
    assert _readers == {other.thread}


def interleaved_step(model, batch, other):
    """The other thread's forward comes before ours, and its backward and a whole step after our backward."""
    other.forward()
    model(batch).sum().backward()
    other.backward()
    other.step()
