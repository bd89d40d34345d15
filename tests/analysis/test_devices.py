"""The device table, by the names that drivers really report. Figures are dense rates from public data sheets."""

import pytest

from lightning_gpuprof.analysis.flops.devices import peaks_of

DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8_e4m3fn")
# TFLOP/s for each of DTYPES, then GB/s. Without TF32 units, a product that may use them runs at the FP32 rate.
KNOWN = {
    "Tesla T4": (8.1, 8.1, 65, None, None, 320),
    "Tesla V100-SXM2-32GB": (15.7, 15.7, 125, None, None, 900),
    "Tesla V100-PCIE-16GB": (14, 14, 112, None, None, 900),
    "NVIDIA A10": (31.2, 62.5, 125, 125, None, 600),
    "NVIDIA A100-SXM4-40GB": (19.5, 156, 312, 312, None, 1555),
    "NVIDIA A100-PCIE-40GB": (19.5, 156, 312, 312, None, 1555),
    "NVIDIA A100 80GB PCIe": (19.5, 156, 312, 312, None, 1940),
    "NVIDIA A100-SXM4-80GB": (19.5, 156, 312, 312, None, 2039),
    "NVIDIA L4": (30.3, 60, 121, 121, 242, 300),
    "NVIDIA L40S": (91.6, 183, 362, 362, 733, 864),
    "NVIDIA GeForce RTX 3090": (35.6, 35.6, 71, 71, None, 936),
    "NVIDIA GeForce RTX 4090": (82.6, 82.6, 165.2, 165.2, 330.3, 1008),
    "NVIDIA H100 80GB HBM3": (66.9, 494.7, 989.4, 989.4, 1979, 3350),
    "NVIDIA H100 PCIe": (51.2, 378, 756, 756, 1513, 2000),
    "NVIDIA H100 NVL": (60, 417.5, 835.5, 835.5, 1670.5, 3900),
    "NVIDIA H200": (67, 494.5, 989, 989, 1979, 4800),
    "NVIDIA B200": (75, 1125, 2250, 2250, 4500, 7700),
    "AMD Instinct MI250X": (47.9, 47.9, 191.5, 191.5, None, 1640),
    "AMD Instinct MI300X": (163.4, 653.7, 1307.4, 1307.4, 2614.9, 5300),
}
LOOKALIKES = [
    *(f"NVIDIA {name}" for name in ("L40", "A10G", "A40", "RTX A4000", "RTX A1000", "T400", "H20", "H200 NVL", "H100")),
    *(f"NVIDIA GeForce RTX {name}" for name in ("3090 Ti", "4090 Laptop GPU", "4090 D")),
    *("NVIDIA GB200", "NVIDIA GH200 480GB", "NVIDIA L4-6Q", "Tesla V100S-PCIE-32GB", "AMD Instinct MI300A"),
    *("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", "NVIDIA", "CPU", "", None),
]


@pytest.mark.parametrize("name", KNOWN)
def test_known_devices(name):
    *rates, bandwidth = KNOWN[name]
    peaks = peaks_of(name)
    assert [peaks.for_dtype(dtype) for dtype in DTYPES] == [rate and pytest.approx(rate * 1e12) for rate in rates]
    assert peaks.bytes_per_s == bandwidth * 1e9


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_similar_name_is_another_device(name):
    peaks = peaks_of(name)
    assert [peaks.for_dtype(dtype) for dtype in DTYPES] == [None] * 5 and peaks.bytes_per_s is None


def test_mixed_work_takes_each_dtypes_peak_and_an_override_serves_all():
    work = {"bfloat16": 312 * 10**12, "float32": 39 * 10**12}
    a100 = peaks_of("NVIDIA A100-SXM4-40GB")
    assert a100.ideal_time_s(work) == pytest.approx(1 + 2)
    assert a100.ideal_time_s(work | {"float64": 1}) is None
    assert peaks_of("unheard of", 351).ideal_time_s(work) == pytest.approx(1)
