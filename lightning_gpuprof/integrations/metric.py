"""Job-wide throughput as a torchmetrics Metric."""

from typing import Any

import torch
from torchmetrics import Metric


def _slowest(times: torch.Tensor) -> torch.Tensor:
    """Reduce the ranks' times to the row of the rank that spends most outside communication."""
    return times[times[:, 0].argmax()]


class JobThroughput(Metric):
    """FLOPs of all ranks over the time of the slowest one: the rank with the most time outside communication.

    ``compute()`` returns ``flops``, ``time_s`` and ``flops_per_s``. As with any Metric it is a collective, so call it
    on every rank, also on those with nothing to add. Keep the metric off a model that is cast to lower precision.
    """

    full_state_update = False
    higher_is_better = True
    is_differentiable = False
    flops: torch.Tensor
    times: torch.Tensor  # without and with communication

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("flops", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("times", torch.zeros(2, dtype=torch.float64), dist_reduce_fx=_slowest)

    def update(self, flops: float, time_s: float, communication_s: float = 0.0) -> None:
        """Add work of this rank. `communication_s` is the part of `time_s` spent in collectives."""
        self.flops += float(flops)
        self.times += self.times.new_tensor([float(time_s) - float(communication_s), float(time_s)])

    def compute(self) -> dict[str, torch.Tensor]:
        return {"flops": self.flops.clone(), "time_s": self.times[1].clone(), "flops_per_s": self.flops / self.times[1]}
