"""Run on the simulated GPU: each case's predicted peak and largest batch against torch's own allocator, as JSON.

The largest batch must run in five scripts. They differ in how the weights come to the GPU, when they call
``zero_grad``, whether they keep the last batch and loss, whether they clip, and in their 3 to 10 steps.

A batch that is 12% larger should not fit the plain loop, but does in two cases. The ViT runs out of memory at 10% more
once the batch is kept, and T5's replay fragments more than its real steps do.
"""

import json
from math import ceil

import torch

from benchmarks.measure import quiet
from tests.support.memory_cases import CASES, SCRIPTS, Case, predicted_batch, predicted_memory, real_peaks, really_fits


def check(case: Case, device: str) -> dict[str, object]:
    batch = predicted_batch(case, device)
    return {
        "error": predicted_memory(case, device)["peak_bytes"] / real_peaks(case, case.batch)[0] - 1,
        "batch": batch,
        "fits": all(really_fits(case, batch, script) for script in SCRIPTS.values()),
        "more_fits": really_fits(case, ceil(batch * 1.12)),
    }


if __name__ == "__main__":
    with quiet():
        results = {name: check(case, torch.cuda.get_device_name()) for name, case in CASES.items()}
    print(json.dumps(results))
