"""Whatever follows an unedited script's loop gives way to a profiler that knows more of it."""

from collections.abc import Callable

_give_way: list[Callable[[], None]] = []


def offer(give_way: Callable[[], None]) -> None:
    _give_way.append(give_way)


def take_over() -> None:
    """From here on, the caller's kind of loop is the one that is profiled in this process."""
    while _give_way:
        _give_way.pop()()
