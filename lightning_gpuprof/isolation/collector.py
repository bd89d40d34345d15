"""Python's garbage collector in a trial. Importing torch and a Trainer sets off many full collections in vain."""

import gc

_RARELY = 200  # the oldest generation's threshold: once in about 1.5 million new objects, which bounds the garbage
_usual = gc.get_threshold()[2]


def put_off_full_collections() -> None:
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _RARELY)


def catch_up() -> None:
    """As training begins. No full collection is then nearly due, to fall among the few steps that are timed."""
    young, middle, old = gc.get_threshold()
    if old == _RARELY:  # else the script has set its own
        gc.set_threshold(young, middle, _usual)
        gc.collect()
