"""What ``tune`` finds, as its JSON has it. None means unknown."""

from typing import Literal

from msgspec import Struct

Verdict = Literal["kept", "no-gain", "changes-training", "failed"]


class TriedChange(Struct, kw_only=True):
    """One change, measured alone against the script as it is."""

    id: str
    verdict: Verdict
    speedup: float | None = None
    edit: str  # sentences, with the code in backticks
    source: str | None  # ``file:line`` in the user's code
    reason: str = ""  # for any verdict but "kept"
    step_time_s: float | None = None
    peak_bytes: int | None = None
    one_off_s: float | None = None  # None too where it is lost in the noise of starting the script
    pays_back_at_step: int | None = None


class UntriedChange(Struct):
    id: str
    reason: str


class Tuning(Struct, kw_only=True):
    speedup: float  # measured with all kept changes together; 1 if there are none
    trials: list[TriedChange]
    not_tried: list[UntriedChange]
    name: str  # of the model
    device: str | None
    gpu: bool  # if not, a peak is of the training process's host memory, without its loader's workers
    ranks: int
    steps: int  # of each trial
    noise: float | None  # the share by which a change must beat the script as it is; None if nothing was tried
    step_time_s: float | None  # of the script as it is
    peak_bytes: int | None
    tuned_step_time_s: float | None = None  # these two are with the kept changes, if there are any
    tuned_peak_bytes: int | None = None
    notes: list[str] = []
