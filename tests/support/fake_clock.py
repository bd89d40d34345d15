"""A clock that moves only when the test says so, and knows what each moment was spent on."""

from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

PAUSE_S = 5.0  # what a recorded step, a compilation or a broken step takes


class Clock:
    def __init__(self):
        self.now_ns, self.spent_s = 0, Counter()

    def spend(self, seconds, activity="other"):
        self.now_ns += round(seconds * 1e9)
        self.spent_s[activity] += seconds

    def step(self, seconds):
        if torch.autograd._profiler_enabled():
            self.spend(PAUSE_S, "profiler")
        else:
            self.spend(seconds, "steps")

    def loader(self, rows, batch_size, seconds, activity="data"):
        def collate(chosen):
            self.spend(seconds, activity)
            return default_collate(chosen)

        return DataLoader(rows, batch_size, collate_fn=collate)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("time.perf_counter_ns", lambda: clock.now_ns)
    return clock
