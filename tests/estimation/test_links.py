"""Collectives, kernels and sustained steps against their formulas and data sheets."""

import re

import pytest
import torch
from torch import nn

from lightning_gpuprof import compare, estimate
from lightning_gpuprof.analysis.flops.known_gpus import find_gpu, known_gpus
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.clock import Machine, mean_step_time
from lightning_gpuprof.estimation.events import BufferCopy, CollectiveLaunch, StreamRecord, StreamWait
from lightning_gpuprof.estimation.job import JobStep
from lightning_gpuprof.estimation.kernels import PredictedKernel
from lightning_gpuprof.estimation.request import capacity_bytes, gpu_of, links_of
from lightning_gpuprof.estimation.timing import TimeModel, fitted
from lightning_gpuprof.units import seconds
from tests.support.training import finding_ids, rows

GIB = 2**30
CARD = {"memory_mib": 2048, "gb_per_s": 1000, "float32": 0.5, "bfloat16": 2}
GPUS = [*(gpu for gpu in known_gpus() if gpu.memory_bytes), gpu_of(CARD)]
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def links(device, **given):
    return links_of(gpu_of(device), given)


def bus_gb_per_s(own, collective, ranks, size=4 * GIB, stride=1):
    """As nccl-tests defines it."""
    factor = (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks
    return size * factor / own.seconds(collective, size, ranks, stride) / 1e9


@pytest.mark.parametrize("device", ["L40S", "H100 SXM", "MI300X", "GH200 480GB", CARD])
def test_a_large_all_reduce_reaches_the_rate_that_is_given(device):
    for rate in (1.5, 25, 400):
        in_node, across = links(device, node_gb_per_s=rate, gpus_per_node=8), links(device, network_gb_per_s=rate)
        rates = [bus_gb_per_s(in_node, "all_reduce", ranks) for ranks in (2, 3, 8)]
        rates += [bus_gb_per_s(across, "all_reduce", ranks) for ranks in (16, 256)]
        assert rates == pytest.approx([rate] * 5, rel=0.02)


def test_on_a_slow_link_an_all_reduce_is_a_scatter_and_a_gather():
    slow = links("H100 SXM", node_gb_per_s=10)
    reduce, gather, scatter = (slow.seconds(name, GIB, 8) for name in COLLECTIVES)
    assert gather == scatter == pytest.approx(GIB * 7 / 8 / 10e9, rel=0.01)
    assert reduce == pytest.approx(gather + scatter, rel=0.01)


@pytest.mark.parametrize(
    ("device", "collective", "published"),
    [
        ("A100-SXM4-80GB", "all_reduce", (188, 209, 215)),
        ("H100 SXM", "all_reduce", (305, 341, 430)),
        ("H100 SXM", "all_gather", (245, 305, 322)),
        ("B200", "all_gather", (420, 548, 598)),
    ],
)
def test_nvlink_reaches_what_nccl_tests_measured_at_256_mib(device, collective, published):
    rates = [bus_gb_per_s(links(device), collective, ranks, GIB // 4) for ranks in (2, 4, 8)]
    assert rates == pytest.approx(published, rel=0.1)


def test_the_slower_link_decides_and_groups_side_by_side_share_the_network():
    given = links("H100 SXM", node_gb_per_s=300, network_gb_per_s=40, gpus_per_node=4)
    assert [bus_gb_per_s(given, "all_reduce", ranks) for ranks in (4, 5)] == pytest.approx([300, 40], rel=0.01)
    assert bus_gb_per_s(given, "all_reduce", 2, stride=2) == pytest.approx(300, rel=0.01)
    assert [bus_gb_per_s(given, "all_reduce", 2, stride=stride) for stride in (4, 16)] == pytest.approx([10, 10], 0.01)
    poor_host = links("L40S", node_gb_per_s=5, network_gb_per_s=40)
    assert bus_gb_per_s(poor_host, "all_gather", 16) == pytest.approx(5, rel=0.01)


def test_every_gpu_has_links_whose_bounds_hold_its_usual_time():
    for gpu in GPUS:
        usual = links_of(gpu, None)
        assert usual.seconds("all_reduce", GIB, 1) == 0 and usual.bounds(1) is None
        for ranks in (2, 5, 8, 128):
            fastest, slowest = usual.bounds(ranks) or (usual, usual)
            for name in COLLECTIVES:
                times = [each.seconds(name, GIB, ranks) for each in (fastest, usual, slowest)]
                assert times == sorted(times) and 5e-6 < usual.seconds(name, 0, ranks) < 3e-3, gpu.name


def test_the_range_of_pcie_holds_a_host_that_was_measured():
    for ranks, measured in {2: 20, 4: 5, 8: 1.5}.items():
        fastest, slowest = (bus_gb_per_s(each, "all_reduce", ranks) for each in links("L40S").bounds(ranks))
        assert slowest < measured < fastest < 32  # the rate of the slot


@pytest.mark.parametrize(
    ("device", "given", "ranks", "advised"),
    [
        ("H100 SXM", {}, 8, []),
        ("H100 SXM", {}, 16, ["network_gb_per_s"]),
        ("H100 SXM", {"network_gb_per_s": 100}, 16, []),
        ("L40S", {}, 2, ["node_gb_per_s"]),
        ("L40S", {"node_gb_per_s": 20}, 8, []),
        ("L40S", {"gpus_per_node": 4}, 8, ["node_gb_per_s", "network_gb_per_s"]),
        ("L40S", {"gpus_per_node": 1}, 2, ["network_gb_per_s"]),
        ("A100 40GB", {}, 8, []),
        ("A100-PCIE-40GB", {}, 8, ["node_gb_per_s"]),
        (CARD, {}, 2, ["node_gb_per_s"]),
    ],
)
def test_only_a_guess_has_a_range_and_says_how_to_measure(device, given, ranks, advised):
    own = links(device, **given)
    described = own.described(ranks)
    assert [key for key in ("node_gb_per_s", "network_gb_per_s") if key in described] == advised
    assert (own.bounds(ranks) is not None) is ("all_reduce_perf" in described) is bool(advised)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nvlink", "must be a mapping"),
        ({"node_gbps": 20}, "unknown key 'node_gbps'"),
        ({"network_gb_per_s": 1e-300}, "at least 0.001 GB/s"),
        ({"gpus_per_node": 2.5}, "whole number for 'gpus_per_node'"),
        *(({"node_gb_per_s": value}, "positive number") for value in (0, -1, "20", True, float("nan"), float("inf"))),
    ],
)
def test_wrong_links(given, message):
    with pytest.raises(InputError, match=f"{message}.*Give any of the keys"):
        links_of(find_gpu("L40S"), given)


def test_nccl_takes_memory_only_among_several_ranks():
    gpu = find_gpu("L40S")
    assert capacity_bytes(gpu) - capacity_bytes(gpu, 8) == 350e6
    assert capacity_bytes(gpu) == gpu.memory_bytes - 512 * 2**20


def test_no_kernel_beats_the_data_sheet_of_any_gpu():
    kinds = {name.partition(".")[0] for name in fitted().constants if "." in name} - {"tensor", "float32"}
    side = 2**15
    for gpu in GPUS:
        model = TimeModel(gpu, fitted())
        for kind in kinds | {"matmul", "elementwise"}:
            for size in (gpu.cache_bytes + 1, 2 * gpu.cache_bytes, 64 * GIB):
                moving = PredictedKernel(kind, size, flops=1, dtype="float32", sides=(1, 1, 1, 1))
                assert size / model.duration(moving).seconds < gpu.peaks.bytes_per_s, (gpu.name, kind)
            for dtype, peak in gpu.peaks.flops_per_s.items():
                sides = (0, 0, 0, 0) if kind.startswith("depthwise") else (1, side, side, side)
                computing = PredictedKernel(kind, 0, flops=2 * side**3, dtype=dtype, sides=sides)
                assert computing.flops / model.duration(computing).seconds < peak, (gpu.name, kind, dtype)


def predicted(device, *extra, batch=2**15, width=2**13, **options):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(width, width, bias=False), *extra)
        data = torch.empty(batch, width)
    return estimate(model, lambda: model(data).sum(), None, "bf16-true", device=device, **options)


@pytest.mark.parametrize("device", ["RTX 3090", "RTX 4090"])
def test_a_card_that_boosts_is_not_predicted_above_its_peak(device):
    summary = predicted(device).to_dict()
    assert 0.95 < rows(summary)["0"]["forward"]["peak_share"] <= 1 and "above-peak" not in finding_ids(summary)


def test_only_a_step_that_keeps_fast_tensor_cores_busy_meets_the_power_limit():
    def share(device, activations):
        summary = predicted(device, *(nn.GELU() for _ in range(activations))).to_dict()
        return rows(summary)["0"]["forward"]["peak_share"]

    rested = share("H100 SXM", 30)
    assert rested == pytest.approx(787 / 989, rel=0.1)  # the median of its large matmuls, timed one by one
    assert share("H100 SXM", 0) == pytest.approx(0.578, rel=0.1)  # the HFU that MPT-70B sustained
    assert share("A100 40GB", 0) == pytest.approx(share("A100 40GB", 30))


def test_a_collective_slows_the_compute_beside_it_and_none_that_waits_for_it():
    own = links("A100 40GB", node_gb_per_s=100)
    machine = Machine(TimeModel(gpu_of("A100 40GB"), fitted()), frozenset(), own)
    collective_s, work = 2 * 7 / 8 * GIB / 100e9, BufferCopy("aten::copy_", 64 * GIB)
    launch = [StreamRecord(0), CollectiveLaunch("all_reduce", GIB, 8, 1, after=0, cuda_event=1)]
    alone, beside, after = (
        mean_step_time([JobStep(events, 1)], machine).step_s
        for events in ([work], [*launch, work, StreamWait(1)], [*launch, StreamWait(1), work])
    )
    assert [beside - alone, after - alone] == pytest.approx([0.2 * collective_s, collective_s], rel=0.01)


@pytest.mark.parametrize(
    ("device", "replicas", "has_range", "basis"),
    [
        ("A100-SXM4-80GB", 1, False, r"over \d+ real runs on it"),
        ("A100-SXM4-80GB", 8, False, r"over \d+ real runs on several in one node"),
        ("A100-SXM4-80GB", 16, True, r"over \d+ real runs on several nodes"),
        ("L40S", 4, True, "no run on several in one node was checked"),
    ],
)
def test_the_headline_has_the_range_of_a_guess_and_the_error_of_that_kind_of_job(device, replicas, has_range, basis):
    result = predicted(device, batch=64, replicas=replicas)
    summary, report = result.to_dict(), " ".join(str(result).split())
    assert ("on the usual links" in report) is has_range
    if has_range:
        fastest, slowest = summary["step_time_range_s"]
        assert fastest <= summary["step_time_s"] * 1.01 < slowest
        assert f"{seconds(fastest)} to {seconds(slowest)} on fast to slow ones" in report
    assert re.search(basis, report) and re.search(basis, " ".join(str(compare([result, result])).split()))
