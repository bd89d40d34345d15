"""The key-value store of a distributed job."""

from typing import Any

import torch

from lightning_gpuprof.torch_internals.features import Feature, find

STORE = Feature(
    "torch.distributed.distributed_c10d:_get_default_store",
    reads=["_get_sequence_number_for_group"],
    works=lambda: isinstance(_default_store(), find("torch.distributed:Store")),
    without="Each rank saves its profile in a folder of its own, and the job's figures cover one rank",
)


def job_store() -> Any:
    """None in a job of one process."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized() or distributed.get_world_size() == 1:
        return None
    return _default_store() if STORE.available() else None


def _default_store() -> Any:
    return find(STORE.needs[0])()


def collectives_so_far() -> int:
    """Ranks at the same point of the program agree on this count."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError, TypeError):  # a back end or a torch that does not count
        return 0
