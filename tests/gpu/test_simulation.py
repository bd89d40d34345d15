"""The simulated GPU's settings reach a test, and its child processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.reference import python_path

pytestmark = pytest.mark.gpu


@pytest.mark.simulated(devices=2, memory_mib=64, name="NVIDIA L4", capability=89)
def test_a_fresh_process_has_the_devices_that_the_test_asks_for():
    assert not torch.cuda.is_initialized()
    assert (torch.cuda.device_count(), torch.cuda.get_device_name(1)) == (2, "NVIDIA L4")
    assert torch.cuda.get_device_capability() == (8, 9)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(65 << 20, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.simulated()
def test_cubs_algorithms_run_on_each_generation(simulation, capability):
    simulation(capability=capability)
    values, order = torch.ones(8192, device="cuda").sort()
    assert values.shape == order.shape == (8192,)


def test_a_child_process_finds_the_project_and_the_packages_on_pythonpath(monkeypatch):
    Path("packages").mkdir()
    Path("packages/elsewhere.py").touch()
    monkeypatch.setenv("PYTHONPATH", "packages", prepend=os.pathsep)
    command = [sys.executable, "-c", "import elsewhere, tests.simgpu"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": python_path()}).returncode == 0
