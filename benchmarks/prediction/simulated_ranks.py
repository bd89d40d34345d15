"""Run on the simulated GPU: each case's error of the peak under DDP and both FSDPs, with accumulation, as JSON.

The ranks are in a fake process group. Nine of the 16 models train in mixed precision, and those that torch refuses to
wrap are left out.

An estimate follows ``fully_shard``, so the older ``FullyShardedDataParallel`` can differ. It keeps ResNet-18's
BatchNorm in float32, so it peaks higher. A two-block Llama with a large tied head peaks lower by the size of one
gathered block, and with that head untied it is predicted 14% too low. Frozen weights also make it differ.
"""

import json

from benchmarks.measure import quiet
from benchmarks.prediction.errors import Errors
from tests.support import parallel_cases
from tests.support.memory_cases import CASES
from tests.support.parallel_cases import predicted_peak, real_peak

ACCUMULATE = 2
_CHANNELS_LAST = ("ConvNeXt, channels last",)
_OF_TWO_DTYPES = ("Llama, LoRA with dropout", "Llama, LoRA, checkpointing", "Llama, DoRA")
# Each with the cases that torch refuses to wrap in it.
WRAPPERS = {
    "DDP": (parallel_cases.ddp, ()),
    "fully_shard": (parallel_cases.fully_shard, _CHANNELS_LAST),
    "hybrid sharding": (parallel_cases.hybrid, _CHANNELS_LAST),
    "FullyShardedDataParallel": (parallel_cases.flat_fsdp, _OF_TWO_DTYPES),
}


def errors_under(wrapper: str) -> Errors:
    wrap, refused = WRAPPERS[wrapper]
    return {
        name: predicted_peak(case, wrap, ACCUMULATE) / real_peak(case, wrap, ACCUMULATE) - 1
        for name, case in CASES.items()
        if name not in refused
    }


if __name__ == "__main__":
    with quiet():
        results = {wrapper: errors_under(wrapper) for wrapper in WRAPPERS}
    print(json.dumps(results))
