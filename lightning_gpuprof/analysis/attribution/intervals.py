"""Arithmetic on sets of time intervals."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from math import inf
from operator import itemgetter
from typing import TypeVar

from lightning_gpuprof.schema.trace import Activity, Span

_T = TypeVar("_T")
Intervals = list[tuple[int, int]]
Labelled = tuple[int, int, _T]  # a start, an end, and what holds between them


def union(items: Iterable[Activity | Span]) -> Intervals:
    """The times that any of these cover, as intervals that are sorted and do not overlap."""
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
    """The length that two unions share. It is quickest if the first has fewer intervals."""
    shared = 0
    for start, end in first:
        index = bisect_right(second, start, key=itemgetter(1))
        while index < len(second) and second[index][0] < end:
            since, until = second[index]
            shared += min(end, until) - max(start, since)
            index += 1
    return shared


def holds(intervals: Intervals, span: Span) -> bool:
    """Whether one interval of a union holds all of the span."""
    index = bisect_right(intervals, span.start, key=itemgetter(0))
    return index > 0 and span.end <= intervals[index - 1][1]


def contains(intervals: Intervals, time: int) -> bool:
    """Whether a time lies in a union. An interval has its start, but not its end."""
    index = bisect_right(intervals, (time, inf))
    return index > 0 and time < intervals[index - 1][1]


def innermost(nested: Iterable[Labelled[_T]]) -> list[Labelled[_T]]:
    """Flatten nested intervals into sorted ones that do not overlap, each with the innermost one's label."""
    flat: list[Labelled[_T]] = []
    stack: list[Labelled[_T]] = []

    def cover(since: int, until: int) -> None:
        while stack and since < until:
            _, end, label = stack[-1]
            if end > since:
                flat.append((since, min(end, until), label))
                since = min(end, until)
            if end <= until:
                stack.pop()

    now = 0
    for interval in sorted(nested, key=lambda interval: (interval[0], -interval[1])):
        cover(now, interval[0])
        now = interval[0]
        stack.append(interval)
    cover(now, max((end for _, end, _ in stack), default=now))
    return flat


def label_at(flat: Sequence[Labelled[_T]], time: int) -> _T | None:
    """The label at that time, if there is one. `flat` is a result of `innermost`."""
    index = bisect_right(flat, time, key=lambda interval: interval[1])
    return flat[index][2] if index < len(flat) and flat[index][0] <= time else None
