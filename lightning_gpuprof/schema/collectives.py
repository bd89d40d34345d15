"""What a collective moves, by the definitions of nccl-tests, and what a saved step holds of its collectives."""

import functools
import re

from msgspec import Struct

UNNAMED = "other"
# Tried in this order on the names that torch, NCCL and their kernels use, such as `_allgather_base` or `AllGather`.
_SPELLINGS = {
    "barrier": "barrier",
    "all_reduce": "all_?reduce",
    "all_gather": "all_?gather",
    "reduce_scatter": "reduce_?scatter",
    "all_to_all": "all_?to_?all",
    "broadcast": "broadcast",
    "send_recv": "send|recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
_ONE_PART_EACH = ("all_gather", "gather", "scatter")
_KEEPING_A_PART = (*_ONE_PART_EACH, "reduce_scatter", "all_to_all")


class Message(Struct, frozen=True, gc=False):
    """What one event of a trace tells of a collective. None means unknown."""

    name: str
    own_bytes: int | None = None  # this rank's input; of a scatter, its output
    ranks: int | None = None  # the size of its group
    blocks: bool = False  # the caller waits for it at once

    @property
    def size_bytes(self) -> int | None:
        """The size that nccl-tests prints: where each rank has one part, that of all parts."""
        if self.name == "barrier":
            return 0
        if self.name not in _ONE_PART_EACH:
            return self.own_bytes
        return None if self.own_bytes is None or self.ranks is None else self.own_bytes * self.ranks

    @property
    def bus_bytes(self) -> int | None:
        """The bytes that each rank's link has to carry. Divided by the time, they give the bus bandwidth."""
        size, ranks = self.size_bytes, self.ranks
        if size is None or ranks is None or ranks < 2:
            return None
        if self.name == "all_reduce":
            return 2 * size * (ranks - 1) // ranks
        return size * (ranks - 1) // ranks if self.name in _KEEPING_A_PART else size


class Traffic(Struct, omit_defaults=True, gc=False):
    """The totals of the collectives that have one name, such as "all_reduce"."""

    count: int = 0
    time_ns: int = 0
    bytes: int = 0
    unsized: int = 0  # calls whose bytes are unknown
    bus_bytes: int = 0
    unrated: int = 0  # calls whose size, group or time in transfer is unknown

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


class DdpPass(Struct, array_like=True, gc=False):
    """The all-reduces from one pass through the model to the next, or to the step's end."""

    count: int
    bytes: int | None
    updated: bool  # an optimizer stepped in that time


@functools.lru_cache(maxsize=4096)
def collective_name(text: str) -> str | None:
    """Our name for the collective that an operator, a range or a kernel is named after."""
    return next((name for name, spelling in _SPELLINGS.items() if re.search(spelling, text, re.IGNORECASE)), None)
