"""Lets a profiler that knows the loop take over from the session that ``run`` attaches to any script."""

from collections.abc import Callable

_waiting: list[Callable[[], None]] = []


def offer(step_aside: Callable[[], None]) -> None:
    """Register the function that ends the attached session."""
    _waiting.append(step_aside)


def take_over() -> None:
    """End that session, if there is one. From here on, only the caller profiles this process."""
    while _waiting:
        _waiting.pop()()
