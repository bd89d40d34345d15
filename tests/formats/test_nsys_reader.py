"""Other people's Nsight Systems exports, whole and with parts missing."""

import gzip
import hashlib
import os
from pathlib import Path

import pytest

from lightning_gpuprof import load
from lightning_gpuprof.cli import main
from tests.support.nsys_files import Capture, query
from tests.support.reference import shared, shared_json
from tests.support.training import finding_ids, flops

A100, TWO_GPUS = "a100_transformer_lm_train.sqlite.xz", "2gpu_video_fsdp_forward_window.sqlite.xz"
MM = "aten::mm, seq = 1, op_id = 2, sizes = [[2, 3], [3, 5]], input_op_ids = [(0,-1), (0,-1)]"


def nanoseconds(summary):
    return {phase: round(cost["time_s"] * 1e9) for phase, cost in summary["phases"].items() if cost["time_s"]}


@pytest.mark.parametrize("name", [A100, TWO_GPUS])
def test_real_captures_give_the_expected_figures(name):
    expected = shared_json("traces/expected.json")[name]
    ranks = [load(shared(f"traces/{name}"), rank=rank).to_dict() for rank in range(expected["devices_with_kernels"])]

    def check(phases, figures, less=None):
        less = less or {"count": 0, "time_us": 0}
        costs = [summary["phases"][phase] for summary in ranks for phase in phases]
        assert sum(cost["kernels"] for cost in costs) == figures["count"] - less["count"]
        assert sum(cost["time_s"] for cost in costs) * 1e6 == pytest.approx(
            figures["time_us"] - less["time_us"], abs=0.01
        )

    check(ranks[0]["phases"], {"count": expected["kernel_count"], "time_us": expected["kernel_time_us"]})
    check(["communication"], expected["nccl"], expected["nccl_by_pass"]["no_launch_record"])
    check(["unattributed"], expected["kernels_by_pass"]["no_launch_record"])
    groups = {"backward": ["backward"], "optimizer": ["optimizer"], "other": ["forward", "other"]}
    for group, phases in groups.items():
        check(phases, expected["kernels_by_pass"][group], expected["nccl_by_pass"][group])
    assert sum(it["device"]["busy_s"] for it in ranks) * 1e6 == pytest.approx(expected["gpu_busy_us"], abs=0.1)
    copies = [copy for summary in ranks for copy in summary["copies"]]
    assert sum(copy["count"] for copy in copies) == expected["memcpy"]["count"] + expected["memset"]["count"]
    counts = expected["flops_by_pass"]
    assert flops(ranks[0])[:2] == ((counts["other"], counts["backward"]) if counts else (None, 0))


def test_the_a100_step_has_its_backward_kernels_and_their_rate():
    expected = shared_json("traces/expected.json")[A100]
    summary = load(shared(f"traces/{A100}")).to_dict()
    backward, products = summary["phases"]["backward"], expected["counted_ops"]["backward"]["aten::bmm"]
    assert round(backward["time_s"] * 1e3) == 92
    assert backward["flops_per_s"] == pytest.approx(products["flops"] / 0.091967403)
    assert backward["counted_time_s"] * 1e6 == pytest.approx(products["kernel_time_us"])
    assert summary["device"]["name"] == "NVIDIA A100-SXM4-40GB"


@pytest.mark.parametrize("kind", [59, 60])
def test_the_authors_phases_are_matched_across_threads_in_any_case(kind):
    capture = Capture()
    for name, start in (("FORWARD", 0), ("Backward pass", 1000), ("optimizer.step", 2000)):
        capture.range(name, start, start + 900, kind=kind)
    capture.launch(10, 11)
    capture.launch(1010, 22, thread=2)
    capture.launch(2010, 33)
    summary = load(capture.path).to_dict()
    assert nanoseconds(summary) == {"forward": 11, "backward": 22, "optimizer": 33}
    assert flops(summary)[:2] == (None, None)


def test_kernels_with_no_ranges_have_times_but_no_pass_and_unknown_flops():
    capture = Capture()
    capture.launch(10, 11)
    summary = load(capture.path).to_dict()
    assert (nanoseconds(summary), flops(summary)[0], summary["copies"]) == ({"other": 11}, None, [])


@pytest.mark.parametrize(("text", "count"), [("forward", None), (MM, 2 * 2 * 3 * 5), ("aten::mm, op_id = 2", None)])
def test_ranges_with_no_kernels_have_no_times(text, count):
    capture = Capture()
    capture.range(text, 0, 100)
    summary = load(capture.path).to_dict()
    assert {cost["time_s"] for cost in summary["phases"].values()} == {None}
    assert flops(summary)[0] == count
    assert "no-kernels" in finding_ids(summary)


def test_a_convolution_needs_more_than_shapes():
    capture = Capture()
    capture.range("aten::convolution, op_id = 1, sizes = [[1, 3, 8, 8], [4, 3, 3, 3], [], [], [], []]", 0, 100)
    capture.launch(10, 11)
    assert flops(load(capture.path).to_dict())[0] is None


@pytest.mark.parametrize(("start", "end"), [(1000, None), (1000, 10**12 + 5000), (10**12 + 1000, 10**12 + 1000)])
def test_a_range_left_open_lasts_to_the_end_of_the_capture(start, end):
    capture = Capture()
    capture.range("forward", 0, 900)
    capture.range("backward", start, end)
    capture.launch(10, 11)
    capture.launch(2000, 22)
    summary = load(capture.path).to_dict()
    assert nanoseconds(summary) == {"forward": 11, "backward": 22}
    assert summary["phases"]["backward"]["wall_s"] < 1e-5
    assert "open-ranges" in finding_ids(summary)


@pytest.mark.parametrize("table", ["CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"])
def test_graph_work_is_all_there_and_is_uncounted(table):
    capture = Capture()
    capture.range(MM, 0, 100)
    capture.launch(10, 7)
    capture.launch(200, 11, 22, 33, call="cudaGraphLaunch_v10000", table=table)
    summary = load(capture.path).to_dict()
    assert nanoseconds(summary) == {"forward": 73}
    assert summary["uncounted"] == [{"op": "(CUDA graph)", "time_s": pytest.approx(66e-9)}]
    assert ("whole-graphs" in finding_ids(summary)) == ("GRAPH" in table)


def test_coverage_is_checked_for_each_of_the_authors_steps():
    capture = Capture()
    for step in range(3):
        capture.range(f"iteration {step + 5}", step * 1000, step * 1000 + 900)
        capture.range(MM, step * 1000 + 5, step * 1000 + 100)
        capture.launch(step * 1000 + 10, *([] if step == 1 else [10]))
    summary = load(capture.path).to_dict()
    assert summary["steps"] == [5, 7]
    assert summary["phases"]["forward"]["flops_per_s"] == pytest.approx(60 / 10e-9)
    assert "steps-without-kernels" in finding_ids(summary)


def test_warm_up_before_the_first_step_is_in_no_step():
    capture = Capture()
    capture.range("profile", 0, 3000)
    capture.range(MM, 5, 100)
    capture.launch(10, 700)
    capture.range("step 1", 1000, 2000)
    capture.range(MM, 1005, 1100)
    capture.launch(1010, 10)
    summary = load(capture.path).to_dict()
    assert (nanoseconds(summary), flops(summary)[0]) == ({"forward": 10, "unattributed": 700}, 2 * 2 * 3 * 5)
    assert summary["profiled_step_time_s"] == pytest.approx(1000e-9)


def test_copies_tell_pageable_from_pinned():
    capture = Capture()
    capture.launch(0, 100)
    for time, memory in ((50, 0), (500, 1)):
        columns = {"bytes": 64, "copyKind": 1, "srcKind": memory}
        capture.launch(time, 100, call="cudaMemcpyAsync_v3020", table="CUPTI_ACTIVITY_KIND_MEMCPY", **columns)
    (copies,) = load(capture.path).to_dict()["copies"]
    assert (copies["count"], copies["bytes"], copies["pageable"]) == (2, 128, 1)
    assert copies["overlapped_s"] == pytest.approx(50e-9)


def kernel_ns_by_rank(path):
    ranks = load(path).to_dict()["job"]["ranks"]
    return {rank: nanoseconds(load(path, rank=rank).to_dict())["other"] for rank in ranks}


@pytest.mark.parametrize(
    ("cuda_ids", "nsys_ids", "mpi_ranks", "expected"),
    [
        ((1, 0), None, None, {0: 22, 1: 11}),
        ((1, 0), (0, 1), None, {0: 22, 1: 11}),  # nsys lists the GPUs in another order than CUDA
        ((0, 0), (3, 2), None, {0: 22, 1: 11}),  # each process sees only its own GPU
        ((1, 0), (1, 0), (4, 5), {4: 11, 5: 22}),
    ],
)
def test_processes_go_by_their_recorded_rank_or_else_by_device(cuda_ids, nsys_ids, mpi_ranks, expected):
    capture = Capture()
    capture.add("TARGET_INFO_SYSTEM_ENV", name="DeviceEnvironment", value="RANK=1;WORLD_SIZE=2")  # the launcher's node
    for index, duration in enumerate((11, 22)):
        capture.pid = 100 + index
        capture.launch(10, duration, deviceId=cuda_ids[index])
        if nsys_ids:
            capture.add("TARGET_INFO_CUDA_DEVICE", pid=capture.pid, cudaId=cuda_ids[index], gpuId=nsys_ids[index])
        if mpi_ranks:
            capture.add("MPI_RANKS", globalTid=capture.pid << 24 | 1, rank=mpi_ranks[index])
    assert kernel_ns_by_rank(capture.path) == expected
    assert ("ranks-by-device" in finding_ids(load(capture.path).to_dict())) == (mpi_ranks is None)


@pytest.mark.parametrize(
    ("environment", "expected", "world_size"),
    [
        ("LOCAL_RANK=0;SLURM_PROCID=0;RANK={};WORLD_SIZE=8", {4: 11, 5: 22}, 8),
        ("SLURM_NTASKS=8;SLURM_PROCID={}", {4: 11, 5: 22}, 8),
        ("NODE_RANK={}", {0: 22, 1: 11}, 2),
    ],
)
def test_a_folder_with_a_report_for_each_rank(environment, expected, world_size):
    os.mkdir("reports")
    for name, rank, device, duration in (("a", 4, 1, 11), ("b", 5, 0, 22)):
        capture = Capture(f"reports/{name}.sqlite")
        capture.add("TARGET_INFO_SYSTEM_ENV", name="DeviceEnvironment", value=environment.format(rank))
        capture.launch(10, duration, deviceId=device)
    assert kernel_ns_by_rank("reports") == expected
    assert load("reports").to_dict()["job"]["world_size"] == world_size


def test_the_file_is_only_read_whatever_its_name_and_packing():
    capture = Capture()
    capture.launch(10, 11)
    content = Path(capture.path).read_bytes()
    odd = Path(capture.path).rename("what? 100%#.db")
    Path("packed").write_bytes(gzip.compress(content))
    assert nanoseconds(load(odd).to_dict()) == nanoseconds(load("packed").to_dict()) == {"other": 11}
    assert hashlib.sha256(odd.read_bytes()).digest() == hashlib.sha256(content).digest()
    assert sorted(os.listdir()) == ["packed", odd.name]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty", "no kernels"),
        ("foreign", "no export of Nsight Systems"),
        ("cut", "cut off or damaged"),
        ("text", "cut off or damaged"),
        ("report", "nsys"),
    ],
)
def test_a_bad_file_gets_one_message(fault, message, capsys):
    capture = Capture()
    path = Path(capture.path)
    if fault != "empty":
        capture.launch(10, 11)
    if fault == "foreign":
        path.unlink()
        query(path, "CREATE TABLE runs (id)")
    elif fault == "cut":
        path.write_bytes(path.read_bytes()[:5000])
    elif fault == "text":
        query(path, "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET globalPid = 'seven'")
    elif fault == "report":
        path.write_bytes(b"NVIDIA Tegra Profiler Report 1.\n")
    assert main(["report", str(path)]) == 2
    assert message in capsys.readouterr().err
