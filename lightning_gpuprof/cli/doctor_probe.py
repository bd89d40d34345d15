"""Finds out what torch can do on this machine. ``doctor`` runs this as a process of its own, which may crash or hang.

Each fact is printed as soon as it is known, so that those before a crash are kept.
"""

import json

import torch

from lightning_gpuprof.capture.device import device_for
from lightning_gpuprof.capture.timers.kernels import why_no_kernels


def _tell(**facts: object) -> None:
    print("\nFACTS", json.dumps(facts), flush=True)


def main() -> None:
    _tell(cuda=torch.version.cuda, rocm=torch.version.hip)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [torch.cuda.get_device_name(index) for index in range(count)]
    if names:
        torch.ones(1, device="cuda:0").add_(1).item()
    _tell(gpus=names)
    if names:
        reason = why_no_kernels(device_for(torch.device("cuda", 0)))
        _tell(cupti=reason is None, log=reason or "")


if __name__ == "__main__":
    main()
