"""Ending a trial. The script never runs another line, so no handler of its own can save, delete or go on."""

from typing import NoReturn

from lightning_gpuprof.formats import trial_status
from lightning_gpuprof.isolation.inside import wait_to_be_killed
from lightning_gpuprof.schema.records import encodable
from lightning_gpuprof.schema.trial import Failure, Measurement


def succeed(rank: int, measurement: Measurement) -> NoReturn:
    trial_status.note_outcome(f"{rank:06}", measurement)
    wait_to_be_killed()


def fail(message: str, *, is_refusal: bool = False) -> NoReturn:
    trial_status.note_outcome("failure", Failure(encodable(message), is_refusal))
    wait_to_be_killed()
