"""How long a collective takes: a latency for each hop, and the bytes over the bus bandwidth of the slowest link.

Rates are in GB/s of bus bandwidth, as nccl-tests prints it. ``python -m benchmarks.prediction.collectives`` fits the
constants of `NcclCosts` and `NvSwitchFit`, to measurements published by NVIDIA's aiconfigurator (Apache-2.0).
"""

from collections.abc import Sequence
from math import ceil, log2
from typing import NamedTuple

from msgspec import Struct, structs

_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}  # of the data around a ring


class NcclCosts(NamedTuple):
    """What NCCL costs on any link. All but `network_hop_us` are fitted."""

    start_us: float = 6.93
    hop_us: float = 1.07
    half_fill: float = 0.456  # a transfer that lasts this many times `fill_us` pays half of that, having smaller chunks
    pair_share: float = 0.92  # the share of a switch's rate that two GPUs reach
    pair_gather_share: float = 0.813  # the share of their all-reduce's rate that a gather or a scatter reaches
    network_hop_us: float = 14.0  # as NCCL's own tuning assumes


class NvSwitchFit(NamedTuple):
    """The constants that are fitted for one generation of NVLink with switches."""

    rate: float  # of a ring, in GB/s
    gain: float  # how many times as fast an all-reduce is where the switch itself does the adding
    fill_us: float


class RateRange(NamedTuple):
    """A link's rate in GB/s, on a usual machine and at either extreme. Where it is known, the three are equal."""

    usual: float
    fastest: float
    slowest: float


class Topology(Struct, frozen=True):
    """How the GPUs of a usual machine are connected to each other and to the network."""

    name: str
    rings: tuple[RateRange, ...]  # the rate of a ring of 2, 3 and so on to 8 GPUs
    network: RateRange
    gpus_per_node: int = 8
    fill_us: float = 20.0  # until the pipeline of chunks is full
    contention: float = 0.2  # the share of the SMs that a running collective takes from compute
    is_switched: bool = False
    switch_gain: float = 1.0  # applies to an all-reduce among more than 4 GPUs


def _network_rates(gbit_per_s: float) -> RateRange:
    """From the total speed of a node's adapters in the maker's design. A rented node may have just one of 100 Gb/s."""
    rate = 0.9 * gbit_per_s / 8
    return RateRange(rate, rate, 10.0)


def switched(name: str, switch: NvSwitchFit, gbit_per_s: float, gpus_per_node: int = 8) -> Topology:
    """The topology of GPUs behind NVSwitches, where a ring of any size has the same rate."""
    rings = (RateRange(*[switch.rate] * 3),) * 7
    return Topology(
        name,
        rings,
        _network_rates(gbit_per_s),
        gpus_per_node,
        switch.fill_us,
        is_switched=True,
        switch_gain=switch.gain,
    )


def _mesh(name: str, wire: float, wires: Sequence[int], gbit_per_s: float, gpus_per_node: int = 8) -> Topology:
    """The topology of GPUs without a switch. A ring has only the wires between its own GPUs, which `wires` counts."""
    rings = tuple(RateRange(*[wire * count] * 3) for count in wires)
    return Topology(name, rings, _network_rates(gbit_per_s), gpus_per_node)


def _pcie(generation: int, *, bridge: float = 0.0, is_bridged: bool = False, gpus_per_node: int = 8) -> Topology:
    """The topology of cards in PCIe slots. Their rates are shares of the slot's, on a sound host and on the poorest.

    `bridge` is the rate of an NVLink bridge, which joins only two cards. Cards that are not sold with one
    (`is_bridged`) may still have it, so it is their fastest case.
    """
    slot = 2.0 ** (generation + 1)  # 16 lanes, in one direction
    sound, poor = (0.6, 0.5, 0.41, 0.4, 0.39, 0.38, 0.38), (0.08, 0.08, 0.08, 0.07, 0.06, 0.05, 0.045)
    rings = [RateRange(slot * usual, slot * 0.8, slot * slowest) for usual, slowest in zip(sound, poor, strict=True)]
    if bridge:
        rings[0] = RateRange(bridge if is_bridged else rings[0].usual, bridge, rings[0].slowest)
    name = f"PCIe {generation}.0" + (" with NVLink between pairs" if is_bridged else "")
    return Topology(
        name, tuple(rings), RateRange(usual=11.0, fastest=45.0, slowest=1.1), gpus_per_node, contention=0.03
    )


_NVLINK3 = NvSwitchFit(rate=211, gain=1.06, fill_us=54.1)
_NVLINK4 = NvSwitchFit(rate=337, gain=1.32, fill_us=20.0)
_NVLINK5 = NvSwitchFit(rate=625, gain=1.08, fill_us=27.3)
_ALL_TO_ALL = range(1, 8)
_CUBE_MESH = (1, 2, 4, 2, 2, 4, 6)  # the rings that the first GPUs of a DGX-1 can form
# By the device table's column "link". A wire of NVLink 2 is taken to reach 0.8 of its nominal rate, and AMD's 0.7.
TOPOLOGIES = {
    "pcie3": _pcie(3),
    "pcie4": _pcie(4),
    "pcie5": _pcie(5),
    "pcie4-bridge": _pcie(4, bridge=_NVLINK3.rate),
    "pcie5-bridge": _pcie(5, bridge=_NVLINK3.rate),
    "pcie5-bridged": _pcie(5, bridge=_NVLINK3.rate, is_bridged=True),
    "alone": _pcie(5, gpus_per_node=1),  # one GPU to a node
    "nvlink2": _mesh("NVLink 2", 20, _CUBE_MESH, 400),
    "nvlink3": switched("NVLink 3", _NVLINK3, 1600),
    "nvlink3-400": switched("NVLink 3", _NVLINK3._replace(rate=_NVLINK3.rate * 400 / 600), 800),
    "nvlink4": switched("NVLink 4", _NVLINK4, 3200),
    "nvlink4-400": switched("NVLink 4", _NVLINK4._replace(rate=_NVLINK4.rate * 400 / 900), 3200),
    "nvlink5": switched("NVLink 5", _NVLINK5, 3200),
    "nvlink5-rack": switched("NVLink 5", _NVLINK5, 28800, gpus_per_node=72),
    "xgmi2": _mesh("Infinity Fabric", 35, (4, 2, 2, 2, 2, 2, 4), 800),
    "xgmi3": _mesh("Infinity Fabric", 45, _ALL_TO_ALL, 3200),
    "xgmi3-apu": _mesh("Infinity Fabric", 90, (1, 2, 3, 3, 3, 3, 3), 800, gpus_per_node=4),
    "xgmi4": _mesh("Infinity Fabric", 54, _ALL_TO_ALL, 3200),
}


class Links(Struct, frozen=True):
    """The links of one job, which time its collectives. A rate is None where the user gave none."""

    topology: Topology
    gpus_per_node: int
    node_gb_per_s: float | None = None
    network_gb_per_s: float | None = None
    rate_case: str = "usual"  # the field of each `RateRange` that applies
    costs: NcclCosts = NcclCosts()

    def seconds(self, collective: str, size_bytes: int, ranks: int, stride: int = 1) -> float:
        """The time of a collective among `ranks` ranks that lie `stride` apart. `size_bytes` is the whole buffer's."""
        if ranks < 2:
            return 0.0
        bus_bytes = size_bytes * _PASSES[collective] * (ranks - 1) / ranks
        transfer_us = bus_bytes / self._gb_per_s(collective, ranks, stride) / 1e3
        fill_us = self.topology.fill_us * transfer_us / (transfer_us + self.costs.half_fill * self.topology.fill_us)
        return (self._latency_us(collective, ranks, stride) + fill_us + transfer_us) / 1e6

    def nodes(self, world_size: int) -> int:
        return ceil(world_size / self.gpus_per_node)

    def bounds(self, world_size: int) -> "tuple[Links, Links] | None":
        """The fastest and the slowest plausible links; None if every rate that this job uses is known."""
        if not (self._guesses_node(world_size) or self._guesses_network(world_size)):
            return None
        return structs.replace(self, rate_case="fastest"), structs.replace(self, rate_case="slowest")

    def described(self, world_size: int, as_flags: bool = False) -> str:
        """Say which rates were assumed, and by which keyword or flag the user can replace a guess."""
        in_node, nodes = min(world_size, self.gpus_per_node), self.nodes(world_size)
        fastest, slowest = self.bounds(world_size) or (self, self)
        rates, guessed = [], []
        if in_node > 1:
            source = "as given" if self.node_gb_per_s else f"over {self.topology.name}"
            if self._guesses_node(world_size):
                source += (
                    f" (a guess: hosts reach {slowest._node_rate(in_node):.3g} to {fastest._node_rate(in_node):.3g})"
                )
                guessed.append("node_gb_per_s")
            rates.append(f"{self._node_rate(in_node):.3g} GB/s among the {in_node} GPUs of a node, {source}")
        if nodes > 1:
            source = ", as given"
            if self._guesses_network(world_size):
                source = f" (a guess: networks reach {slowest._network_rate():.3g} to {fastest._network_rate():.3g})"
                guessed.append("network_gb_per_s")
            rates.append(f"{self._network_rate():.3g} GB/s across the {nodes} nodes{source}")
        if not rates:
            return "One GPU needs no communication."
        assumed = f"A large all-reduce is taken to reach {', and '.join(rates)}."
        if not guessed:
            return assumed
        if as_flags:
            guessed = [f"--{key.replace('_', '-')}" for key in guessed]
        return (
            f"{assumed} Measure yours as the bus bandwidth in nccl-tests' all_reduce_perf or in a profile's "
            f"collectives, and give it as {' and '.join(guessed)}."
        )

    def _guesses_node(self, world_size: int) -> bool:
        in_node = min(world_size, self.gpus_per_node)
        return in_node > 1 and not self.node_gb_per_s and len(set(self._ring_rates(in_node))) > 1

    def _guesses_network(self, world_size: int) -> bool:
        return world_size > self.gpus_per_node and not self.network_gb_per_s

    def _ring_rates(self, gpus: int) -> RateRange:
        rings = self.topology.rings
        return rings[min(gpus - 2, len(rings) - 1)]

    def _usual_gb_per_s(self, collective: str, gpus: int) -> float:
        """The rate of a collective inside a node, where the user gave none."""
        rate: float = getattr(self._ring_rates(gpus), self.rate_case)
        if gpus == 2 and self.topology.is_switched:
            rate *= self.costs.pair_share
        if collective == "all_reduce":
            return rate * (self.topology.switch_gain if gpus > 4 else 1.0)
        return rate * (self.costs.pair_gather_share if gpus == 2 else 1.0)

    def _node_rate(self, gpus: int) -> float:
        return self.node_gb_per_s or self._usual_gb_per_s("all_reduce", gpus)

    def _network_rate(self) -> float:
        """A ring over several nodes also passes through each of them. A rate that the user measured includes that."""
        rate: float = self.network_gb_per_s or getattr(self.topology.network, self.rate_case)
        if self.gpus_per_node == 1 or (self.network_gb_per_s and not self.node_gb_per_s):
            return rate
        return min(rate, self._node_rate(self.gpus_per_node))

    def _gb_per_s(self, collective: str, ranks: int, stride: int) -> float:
        spanned = ranks * stride
        gpus = min(spanned, self.gpus_per_node)
        # The groups that lie between each other's ranks share a node's adapters.
        rate = self._node_rate(gpus) if spanned == gpus else self._network_rate() / min(stride, gpus)
        if gpus == 1:
            return rate
        # A gather falls short of an all-reduce only where the link is as fast as the usual one, or nearly.
        return min(
            rate, self._usual_gb_per_s(collective, gpus) * max(1.0, rate / self._usual_gb_per_s("all_reduce", gpus))
        )

    def _latency_us(self, collective: str, ranks: int, stride: int) -> float:
        """A ring visits every rank. Across nodes, an all-reduce goes up and down a tree."""
        costs = self.costs
        nodes = min(ranks, self.nodes(ranks * stride))
        if collective == "all_reduce":
            hops, network_hops = 2 * (ceil(ranks / nodes) - 1), 2 * log2(nodes)
        else:
            hops, network_hops = ranks - nodes, nodes - 1
        return costs.start_us + hops * costs.hop_us + network_hops * costs.network_hop_us
