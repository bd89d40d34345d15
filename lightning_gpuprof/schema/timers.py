"""What each timer can measure. Analysis and reports ask this table instead of comparing names."""

from msgspec import Struct


class Measures(Struct, frozen=True, kw_only=True):
    """What the figures of one timer are, and which it can give."""

    description: str  # what its times are, as a report names them
    ran: bool = True  # the model really ran; False for an estimate
    times: bool = True  # it gives times at all
    on_host: bool = False  # its times are the host's, so on a GPU they say nothing of the device's work
    operators: bool = False  # it times each operator, not only the layer around it
    kernels: bool = False  # it sees each kernel, and so also the gaps between them

    @property
    def predicts(self) -> bool:
        return self.times and not self.ran


TIMERS = {
    "kernels": Measures(description="GPU kernel durations", operators=True, kernels=True),
    "nsight": Measures(description="GPU kernel durations from Nsight", kernels=True),
    "events": Measures(description="time between CUDA events, gaps included"),
    "cpu": Measures(description="operator time on the CPU", on_host=True, operators=True),
    "predicted": Measures(description="predicted kernel durations", ran=False, operators=True, kernels=True),
    "none": Measures(description="an estimate, nothing was timed", ran=False, times=False),
}


def measures_of(timer: str) -> Measures:
    """A timer of a later release is trusted with plain times alone."""
    return TIMERS.get(timer) or Measures(description=timer)
