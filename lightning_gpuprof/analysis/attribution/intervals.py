"""Arithmetic on sets of time intervals."""

from collections.abc import Iterable

from lightning_gpuprof.schema.trace import Activity, Span

Intervals = list[tuple[int, int]]


def union(items: Iterable[Activity | Span]) -> Intervals:
    merged: Intervals = []
    for start, end in sorted((item.start, item.end) for item in items):
        if not merged or start > merged[-1][1]:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
    return merged


def length(intervals: Intervals) -> int:
    return sum(end - start for start, end in intervals)


def overlap(first: Intervals, second: Intervals) -> int:
    """The length that two unions share."""
    shared = i = j = 0
    while i < len(first) and j < len(second):
        shared += max(0, min(first[i][1], second[j][1]) - max(first[i][0], second[j][0]))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return shared
