"""A program that only notes which signals it gets, run from its source with ``python -I -S``.

It starts with the signals to note blocked. For each line that it reads, it prints those that came since the last one.
"""

import signal
import sys
import time

# An older signal was meant for the witness alone, as when someone signals every process that is named "python".
_RECENT_S = 5.0


def main() -> None:
    times: dict[int, float] = {}

    def note(number: int, _frame: object) -> None:
        times[number] = time.monotonic()

    watched = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    for number in watched:
        signal.signal(number, note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)
    for _question in sys.stdin:
        recent = [number for number in list(times) if time.monotonic() - times.pop(number) < _RECENT_S]
        print(*recent, flush=True)


if __name__ == "__main__":
    main()
