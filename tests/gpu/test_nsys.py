"""Real kernels under real nsys."""

import csv
import subprocess

import pytest
import torch

from lightning_gpuprof import load
from lightning_gpuprof.formats.nsight_executables import find_tool
from tests.support.nsys_files import KERNEL, launch, nsys, query, ranges, run_script
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, flops, rows

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu("nsys traces the real driver")]

TRAIN = """
from lightning_gpuprof import GPUProfiler
from tests.support.training import Task, batches, trainer

trainer(GPUProfiler(), accelerator="cuda", limit_val_batches=0).fit(Task(), batches(12))
"""


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    if not find_tool("nsys") or torch.version.hip:
        pytest.skip("needs Nsight Systems and an NVIDIA GPU")
    folder = tmp_path_factory.mktemp("nsys")
    done = launch(folder, TRAIN, "--steps", "5-7")
    assert done.returncode == 0 and "--capture-range=cudaProfilerApi" in done.stdout, done.stdout + done.stderr
    exports = list(folder.glob("out/*/*.sqlite"))
    if not exports and (raw := list(folder.glob("out/*/*.qdstrm"))):
        pytest.skip(f"this nsys has no importer, and left only {raw[0]}")
    (export,) = exports
    return export


def test_the_capture_holds_the_selected_steps_and_no_kernel_of_another(capture):
    steps = [(payload, start) for name, start, _, _, payload in ranges(capture) if name == "step"]
    assert [number for number, _ in steps] == [5, 6, 7]
    ((count, first),) = query(capture, f"SELECT count(*), min(start) FROM {KERNEL}")
    assert count > 0 and first >= steps[0][1]  # so our counter has left CUPTI to nsys
    assert sum(cost["kernels"] for cost in load(capture).to_dict()["phases"].values()) == count


def test_nvidias_own_report_finds_autograds_kernels_in_our_backward_ranges(capture):
    command = [nsys(), "stats", "-q", "-r", "nvtx_kern_sum", "-f", "csv", capture]
    table = list(csv.DictReader(subprocess.check_output(command, text=True).splitlines()))
    summary = load(capture).to_dict()
    assert flops(summary) == (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    for name, cost in {
        "backward": summary["phases"]["backward"],
        "bwd net.2": rows(summary)["net.2"]["backward"],
    }.items():
        theirs = sum(int(row["Total Time (ns)"]) for row in table if row["NVTX Range"].partition(":")[2] == name)
        assert 0 < theirs == pytest.approx(cost["time_s"] * 1e9, rel=0.01)


def test_the_kernels_timer_is_refused_before_training(capture, tmp_path):
    source = TRAIN.replace("GPUProfiler()", "GPUProfiler(timer='kernels')")
    done = run_script(tmp_path, source, nsys(), "profile", "--trace=cuda", "--sample=none")
    assert "this process runs under nsys" in done.stdout + done.stderr
