"""The device table against figures from elsewhere, and the matching of names."""

import csv
import gzip
import re

import pytest

from lightning_gpuprof.analysis.flops.known_gpus import find_gpu, gpu_named, known_gpus, peaks_of
from lightning_gpuprof.errors import InputError
from tests.support.reference import shared

# float32 FLOPs per SM and clock. On AMD's it is the matrix units' rate.
FLOPS_PER_CLOCK = {"sm60": 128, "sm70": 128, "sm75": 128, "sm80": 128}
# 16-bit FLOPs over float32 FLOPs, from the architecture. Cheaper parts accumulate in float32 at half the rate.
TENSOR_SPEEDUP = {"sm70": [8], "sm75": [4, 8], "sm80": [16], "sm86": [2, 4], "sm89": [2, 4], "sm120": [2, 4]}
TENSOR_SPEEDUP |= {"sm60": [2], "sm121": [4], "gfx908": [4], "gfx90a": [4], "gfx942": [8], "gfx950": [16]}
LOOKALIKES = [
    *(f"NVIDIA {name}" for name in ("RTX A4000 Laptop GPU", "RTX A400", "T400", "H800 NVL", "L4-6Q", "RTX 6000")),
    *(f"NVIDIA GeForce RTX {name}" for name in ("3080 Ti", "4090 Laptop GPU", "4070 Ti", "4060", "5070", "2080")),
    *("Tesla P100-PCIE-12GB", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA H100 80GB HBM3 MIG 3g.40gb"),
    *("NVIDIA", "CPU", "", None),
]


def measured(name):
    return list(csv.DictReader(shared(f"measured/{name}").read_text().splitlines()))


@pytest.mark.parametrize("gpu", known_gpus(), ids=lambda gpu: gpu.name)
def test_rates_follow_from_the_architecture(gpu):
    rates = gpu.peaks.flops_per_s
    clock_ghz = rates["float32"] / gpu.sms / FLOPS_PER_CLOCK.get(gpu.architecture, 256) / 1e9
    assert 1.29 < clock_ghz < 2.7
    if gpu.architecture in TENSOR_SPEEDUP:
        speedups = [pytest.approx(speedup, rel=0.03) for speedup in TENSOR_SPEEDUP[gpu.architecture]]
        assert rates["float16"] / rates["float32"] in speedups
    if "tf32" in rates:
        assert rates["tf32"] == pytest.approx(rates["float16"] / 2, rel=0.025)
    if "float8" in rates:
        assert rates["float8"] == pytest.approx(rates["float16"] * 2, rel=0.015)
    assert gpu_named(gpu.name) is gpu


def test_rates_agree_with_lightnings_table():
    """Only float32: for 16 bits Lightning mixes sparse, dense and non-tensor rates."""
    import torch
    from lightning.fabric.utilities.throughput import _CUDA_FLOPS

    names = ["t4", "l4", "l40", "a40", "a100", "h100 sxm", "h100 pcie"]
    names += ["rtx 3080", "rtx 3090", "rtx 3090 ti", "rtx 4080", "rtx 4090"]
    for name in names:
        assert peaks_of(name).for_dtype("float32") == pytest.approx(_CUDA_FLOPS[name][torch.float32]), name


def test_sizes_and_rates_agree_with_torchs_table():
    theirs = pytest.importorskip("torch._inductor.analysis.device_info")._device_mapping
    import torch

    names = {"NVIDIA H100": "H100 SXM", "NVIDIA A100": "A100 SXM4 80GB", "AMD MI210X": "MI210"}
    names |= {f"AMD {name}": name for name in ("MI300X", "MI300A", "MI350X")}
    for key in names.keys() & theirs.keys():
        sheet, gpu = theirs[key], find_gpu(names[key])
        dense = sheet.tops[torch.bfloat16] * 1e12 / getattr(sheet, "tops_sparsity_factor", 1)
        assert gpu.peaks.for_dtype("bfloat16") == pytest.approx(dense, rel=0.01), key
        assert gpu.peaks.bytes_per_s == pytest.approx(sheet.dram_bw_gbs * 1e9), key
        assert gpu.memory_bytes == pytest.approx(sheet.dram_gb * 2**30, rel=0.015), key


def test_the_fastest_matmul_on_a_real_gpu_comes_near_the_peak_and_stays_under_it():
    rates = {}
    for row in measured("aiconfigurator/gemm_bf16.csv"):
        m, n, k = (int(row[side]) for side in "mnk")
        if min(m, n, k) >= 4096:
            rates.setdefault(row["device"], []).append(2 * m * n * k / float(row["ms"]) * 1e3)
    assert len(rates) == 9
    for device, values in rates.items():
        assert 0.6 < max(values) / peaks_of(device).for_dtype("bfloat16") < 1, device


def test_sizes_agree_with_neusights_devices():
    for row in measured("neusight/devices.csv"):
        if row["Device"] != "Tesla P4":
            gpu = gpu_named(row["Device"])
            assert gpu.peaks.bytes_per_s == pytest.approx(float(row["Mem_Bw"]) * 1e9, rel=0.03), gpu.name
            assert gpu.memory_bytes == pytest.approx(float(row["Dev_Mem"]) * 2**30, rel=0.09), gpu.name
            assert gpu.sms == pytest.approx(int(row["Num_Sm"]), abs=2), gpu.name


@pytest.mark.parametrize(
    "name",
    [
        "a100_recsys_cuda_graphs_train.json.gz",
        "h100_mlp_adam_train.json.gz",
        "h100_qwen05b_inference.json.gz",
        "mi300x_compiled_block_inference.json.gz",
        "awkward/cold_start_linear_train.json.gz",
    ],
)
def test_memory_is_what_torch_saw_of_a_real_gpu(name):
    text = gzip.decompress(shared(f"traces/{name}").read_bytes()).decode()
    device, total = re.search(r'"name":\s*"([^"]+)",\s*"totalGlobalMem":\s*(\d+)', text).groups()
    assert gpu_named(device).memory_bytes == pytest.approx(int(total), abs=2**20)


@pytest.mark.parametrize(
    ("name", "lanes", "boost_ghz"),
    [
        ("AMD Instinct MI300X VF", 304 * 128, 2.1),
        ("NVIDIA H100", 16896, 1.98),
        ("NVIDIA H800 PCIe", 14592, 1.755),
        ("NVIDIA GB10", 6144, 2.418),
        ("Tesla P100-PCIE-16GB", 3584, 1.303),
        ("Tesla V100S-PCIE-32GB", 5120, 1.597),
        ("GeForce RTX 2080 Ti", 4352, 1.545),
        ("NVIDIA GeForce RTX 3060", 3584, 1.777),
        ("NVIDIA GeForce RTX 4060 Ti", 4352, 2.535),
        ("NVIDIA GeForce RTX 4070", 5888, 2.475),
        ("NVIDIA GeForce RTX 5070 Ti", 8960, 2.452),
        ("NVIDIA GeForce RTX 4090 D", 14592, 2.52),
        ("NVIDIA RTX A4000", 6144, 1.56),
    ],
)
def test_a_drivers_name_gets_the_rate_of_its_own_chip(name, lanes, boost_ghz):
    assert peaks_of(name).for_dtype("float32") == pytest.approx(2 * lanes * boost_ghz * 1e9, rel=0.01)


def test_one_name_for_two_amd_parts_gets_the_faster_ones_peak():
    assert peaks_of("AMD Instinct MI250X / MI250") == peaks_of("AMD Instinct MI250X")


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_similar_name_is_another_device(name):
    peaks = peaks_of(name)
    assert not peaks.flops_per_s and peaks.bytes_per_s is None


@pytest.mark.parametrize(
    ("short", "name"),
    [
        ("L40S", "NVIDIA L40S"),
        ("l40", "NVIDIA L40"),
        ("rtx 4090", "NVIDIA GeForce RTX 4090"),
        ("RTX4090", "NVIDIA GeForce RTX 4090"),
        ("5090", "NVIDIA GeForce RTX 5090"),
        ("A100-40GB", "NVIDIA A100-SXM4-40GB"),
        ("H100 SXM", "NVIDIA H100 80GB HBM3"),
        ("H100 96GB", "NVIDIA H100 96GB HBM2e"),
        ("4090", "NVIDIA GeForce RTX 4090"),
        ("RTX4090D", "NVIDIA GeForce RTX 4090 D"),
        ("4060ti 16gb", "NVIDIA GeForce RTX 4060 Ti 16GB"),
        ("MI300X", "AMD Instinct MI300X"),
        ("H800", "NVIDIA H800"),
        ("V100S", "Tesla V100S-PCIE-32GB"),
    ],
)
def test_a_short_name_finds_its_gpu(short, name):
    assert find_gpu(short).name == name


def refusal(name):
    with pytest.raises(InputError) as raised:
        find_gpu(name)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("A100", ["A100-SXM4-40GB", "A100-PCIE-40GB", "A100 80GB PCIe", "A100-SXM4-80GB"]),
        ("a100 80gb", ["A100 80GB PCIe", "A100-SXM4-80GB"]),
        ("h100", ["H100 80GB HBM3", "H100 PCIe", "H100 NVL", "H100 96GB HBM2e"]),
    ],
)
def test_an_ambiguous_name_lists_candidates_that_can_be_pasted(name, candidates):
    offered = re.findall(r'"(.+?)"', refusal(name))
    assert offered == [find_gpu(each).name for each in offered] == [f"NVIDIA {each}" for each in candidates]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("RTX 5070", "RTX 5070 Ti"), ("4060", "RTX 4060 Ti"), ("rtx2080", "RTX 2080 Ti"), ("NVIDIA H1000 80GB", "H100")],
)
def test_an_unknown_name_gets_the_nearest_one_first(name, nearest):
    assert f'no GPU that we know. The nearest names are "{nearest}"' in refusal(name)


@pytest.mark.parametrize("name", ["nope", "NVIDIA", ""])
def test_a_name_like_no_other_gets_each_model_once(name):
    models = refusal(name).removesuffix(".").partition("Choose from ")[2].split(", ")
    assert {"T4", "A100", "L40S", "RTX 4090", "MI300X"} <= set(models) and len(set(models)) == len(models)
    for model in models:
        try:
            find_gpu(model)
        except InputError as error:
            assert "fits several GPUs" in str(error)


def test_mixed_work_takes_each_dtypes_peak_and_an_override_serves_all():
    work = {"bfloat16": 312 * 10**12, "float32": 39 * 10**12}
    a100 = peaks_of("NVIDIA A100-SXM4-40GB")
    assert a100.ideal_time_s(work) == pytest.approx(1 + 2)
    assert a100.ideal_time_s(work | {"float64": 1}) is None
    assert peaks_of("unheard of", 351).ideal_time_s(work) == pytest.approx(1)


def test_tf32_runs_at_the_float32_rate_on_a_gpu_without_it():
    t4 = peaks_of("Tesla T4")
    assert t4.for_dtype("tf32") == t4.for_dtype("float32") and t4.for_dtype("bfloat16") is None
