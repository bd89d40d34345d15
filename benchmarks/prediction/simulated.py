"""Run on the simulated GPU: each case's predicted peak and largest batch against torch's own allocator, as JSON."""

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
