"""Single collectives that others timed on real GPUs.

``python -m benchmarks.prediction.collectives`` fits the constants of ``estimation/links.py`` again, and prints them.

It fits 14 constants to aiconfigurator's nccl-tests runs: three for each of NVLink 3, 4 and 5, and five that all links
share. PCIe's shares are read from its two hosts, and the slowest pair's from the RTX 3090s. The other links take a
share of their nominal rate; those shares and the V100's mesh were set with the scored rows in view.

On NVLink and Infinity Fabric, the mean errors by source are 3.0% and 11% for vTrain's A100s and V100s (91 rows each),
9.5% and 7.0% for Vidur's DGX A100 and DGX H100 (15 each), and 11% for TraceLens's MI300X inside a training run (4).
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.optimize import least_squares

from benchmarks.measure import Result
from benchmarks.prediction.errors import mean_error
from benchmarks.prediction.measured_runs import rows
from lightning_gpuprof.analysis.flops.known_gpus import find_gpu
from lightning_gpuprof.estimation.links import Links, NcclCosts, NvSwitchFit, switched
from lightning_gpuprof.estimation.request import links_of

MIB = 2**20
_LARGE = 16 * MIB
_FITTED_LINKS = ("nvlink3", "nvlink4", "nvlink5")
_VIDUR = {
    "a100_dgx": "A100-SXM4-80GB",
    "h100_dgx": "H100 SXM",
    "h100_pairwise_nvlink": "H100 NVL",
    "a100_pairwise_nvlink": "A100 80GB PCIe",
}
_VTRAIN = {"a100": "A100-SXM4-80GB", "v100": "V100-SXM2-32GB"}
_TRACELENS = {"_allgather_base": "all_gather", "_reduce_scatter_base": "reduce_scatter", "allreduce": "all_reduce"}


class MeasuredCollective(NamedTuple):
    gpu: str
    collective: str
    ranks: int
    size_bytes: int
    seconds: float

    @property
    def name(self) -> str:
        return f"{self.collective} of {self.size_bytes / MIB:.4g} MiB on {self.ranks} {self.gpu}"

    @property
    def links(self) -> Links:
        return links_of(find_gpu(self.gpu), None)

    def error(self, links: Links) -> float:
        return links.seconds(self.collective, self.size_bytes, self.ranks) / self.seconds - 1


def _read(gpu: str, row: dict[str, str]) -> MeasuredCollective:
    return MeasuredCollective(gpu, row["op"], int(row["gpus"]), int(row["bytes"]), float(row["time_us"]) / 1e6)


def _checked() -> dict[str, list[MeasuredCollective]]:
    in_one_node = [row for row in rows("multi_gpu/vidur-nccl/all_reduce.csv") if row["gpus"] == row["gpus_per_node"]]
    return {
        "vTrain": [_read(_VTRAIN[row["gpu"]], row) for row in rows("multi_gpu/vtrain/all_reduce.csv")],
        "Vidur": [_read(_VIDUR[row["system"]], row) for row in in_one_node],
        "TraceLens": [
            MeasuredCollective(
                "MI300X",
                _TRACELENS[row["Collective name"]],
                int(row["Group size"]),
                round(float(row["Full msg size (MB)"]) * MIB),
                float(row["comm_latency_median"]) / 1e6,
            )
            for row in rows("multi_gpu/tracelens/mi300_llama70b_fsdp_collectives.csv")
        ],
    }


def run() -> Iterator[Result]:
    known, guessed = {}, []
    for source, table in _checked().items():
        large = [row for row in table if row.size_bytes >= _LARGE]
        guessed += [row for row in large if row.links.bounds(row.ranks)]
        for gpu in dict.fromkeys(row.gpu for row in large):
            errors = {row.name: row.error(row.links) for row in large if row.gpu == gpu}
            yield mean_error(f"  {source}'s {gpu}", errors, None)
        known |= {f"{source}'s {row.name}": row.error(row.links) for row in large if row not in guessed}
    yield mean_error("one collective of 16 MiB or more in a node, on NVLink or Infinity Fabric", known, 0.15)
    errors = {row.name: row.error(row.links) for row in guessed}
    yield mean_error("  on PCIe cards, whose links are a guess", errors, None)
    yield mean_error("  both together", known | errors, 0.15)
    outside = [row.name for row in guessed if not _is_within_bounds(row)]
    yield Result("  rows of those cards outside the range that is stated", len(outside), 0, "; ".join(outside[:3]))


def _is_within_bounds(row: MeasuredCollective) -> bool:
    fastest, slowest = row.links.bounds(row.ranks)
    return row.error(fastest) <= 0 <= row.error(slowest)


def fit() -> None:
    table = [_read(row["device"], row) for row in rows("multi_gpu/aiconfigurator-nccl/nccl.csv")]
    table = [row for row in table if find_gpu(row.gpu).link in _FITTED_LINKS]
    generations = [_FITTED_LINKS.index(find_gpu(row.gpu).link) for row in table]
    # Each generation weighs as much, and what training sends weighs most.
    weights = np.array([1 if row.size_bytes >= 4 * _LARGE else 0.2 for row in table])
    weights /= np.sqrt(np.bincount(generations)[generations] / len(table))
    usual = table[0].links

    def residuals(logs: np.ndarray) -> np.ndarray:
        switches, costs = _unpacked(logs)
        links = [structs.replace(usual, topology=switched("", switch, 0), costs=costs) for switch in switches]
        return weights * np.log1p([row.error(links[index]) for row, index in zip(table, generations, strict=True)])

    start = np.log([*NvSwitchFit(400, 1, 50) * len(_FITTED_LINKS), *NcclCosts()[:-1]])
    switches, costs = _unpacked(least_squares(residuals, start, loss="soft_l1", f_scale=0.1).x)
    print(dict(zip(_FITTED_LINKS, switches, strict=True)), costs, sep="\n")


def _unpacked(logs: np.ndarray) -> tuple[list[NvSwitchFit], NcclCosts]:
    values = iter(np.exp(logs).tolist())
    return [NvSwitchFit(*islice(values, len(NvSwitchFit._fields))) for _ in _FITTED_LINKS], NcclCosts(*values)


if __name__ == "__main__":
    fit()
