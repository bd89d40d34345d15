"""DataLoader workers are timed under every start method, and load what they would without us."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_gpuprof import profile

SAMPLE_S = 0.01


class Slow(Dataset):
    offset = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(SAMPLE_S)
        return torch.tensor([index + self.offset, torch.rand(())])


class SlowStream(IterableDataset):
    offset = 0

    def __iter__(self):
        for index in range(6):
            time.sleep(SAMPLE_S)
            yield torch.tensor([index + self.offset, torch.rand(())])


def shift(worker):
    torch.utils.data.get_worker_info().dataset.offset = 100 * (worker + 1)


def run(dataset, method, persistent, **options):
    torch.manual_seed(0)
    loader = DataLoader(
        dataset(),
        batch_size=2,
        shuffle=None if dataset is SlowStream else True,
        num_workers=2,
        worker_init_fn=shift,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )
    model, seen = torch.nn.Linear(2, 2), []
    with profile(model, steps="0-11", **options) as prof:
        for _ in range(2):
            for batch in loader:
                with prof.step():
                    model(batch)
                seen.append(batch.tolist())
    assert loader.worker_init_fn is shift
    return seen, prof.result


@pytest.mark.parametrize(
    ("dataset", "method", "persistent"),
    [(Slow, "fork", False), (SlowStream, "fork", True), (Slow, "spawn", True), (SlowStream, "forkserver", True)],
)
def test_workers_are_timed_and_give_the_same_samples(dataset, method, persistent):
    seen, result = run(dataset, method, persistent, trace_workers=True)
    workers = result.to_dict()["workers"]
    assert seen == run(dataset, "fork", persistent, enabled=False)[0]
    assert (workers["count"], workers["batches"]) == (2, 12)
    assert workers["time_s"] >= 24 * SAMPLE_S
    assert "2 workers spent" in str(result)


def test_workers_are_left_alone_unless_asked():
    assert run(Slow, "fork", False)[1].to_dict()["workers"] is None
