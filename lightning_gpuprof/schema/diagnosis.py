"""The parts of a saved step that say what slows it. They belong to the saved format, as `records` does."""

from collections.abc import Iterable

from msgspec import Struct, structs

BETWEEN_STEPS = "between steps"  # the phase of a site that lies in no step


class Caller(Struct, frozen=True, gc=False):
    """The code that is running, as a Python stack shows it."""

    source: str | None = None  # the user's innermost line, as ``file:line``
    # The package of the trainer, layer or optimizer that the line has handed over to. Empty where the line does the
    # work or calls a helper for it, and None where the stack does not tell.
    library: str | None = ""
    function: str = ""  # the innermost function of a library, as ``torch.optim.adam.step``


OUR_WORK = Caller(library="lightning_gpuprof")


class StallSite(Struct, frozen=True, omit_defaults=True, gc=False):
    """Why the device was idle, and where the host was."""

    cause: str
    phase: str = ""  # "profiler" for our own work
    # Of a synchronisation, or of a long gap:
    layer: str | None = None
    source: str | None = None
    library: str = ""  # these three are as in `Caller`
    function: str = ""
    operator: str = ""  # or the call of the device's runtime
    # Of a synchronisation:
    copy: str | None = None  # the direction of the copy that it waits for
    # Of a long gap:
    is_host_work: bool = False  # the host was at something other than dispatching the model's operators
    between: tuple[str, str] | None = None  # the work on either side, unless the user's own line says it all

    @property
    def line(self) -> tuple[str | None, str]:
        """A key that is the same for all sites of one line of code, which may run in many layers."""
        return self.source, self.function if self.library else ""


PROFILER = StallSite("other", phase="profiler", layer="(profiling)")
NOT_THE_PROGRAMS = ("data", "communication", "compile")  # the causes of idle time in which the program only waits


class Idle(Struct, omit_defaults=True, gc=False):
    """The device's idle time that one site caused."""

    site: StallSite
    idle_ns: int = 0
    count: int = 0  # gaps, or synchronisations
    waited_ns: int = 0  # the host's time in those synchronisations, less that of their copies
    copied_ns: int = 0  # the device's time in those copies
    host_ns: int = 0  # of host work: all of its gaps, with the part that a synchronisation before them is blamed for


class Stretch(Struct, array_like=True, gc=False):
    """A part of a step's timeline. Its times count from the step's start."""

    name: str  # a phase, or the cause of a gap
    start_ns: int
    duration_ns: int
    idle_ns: int = 0  # in gaps too short to be listed
    layer: str | None = None
    source: str | None = None
    between: tuple[str, str] | None = None


class StepTimeline(Struct):
    """One step as reports draw it: the host's phases, the device's work, and the longest gaps in that work."""

    step: int
    duration_ns: int
    updated: bool
    host: list[Stretch]
    device: list[Stretch]
    gaps: list[Stretch]


class Pattern(Struct, omit_defaults=True, gc=False):
    """One layer's kernels of a kind that may have a faster alternative."""

    kind: str  # "attention", "layout", "unaligned", or "operator" for a slow one that is no matmul
    layer: str | None
    time_ns: int = 0
    flops: int = 0
    count: int = 0  # of attention, its calls in forward; else kernels
    size: int = 0  # the longest sequence, a size that is not aligned, or a converted tensor's axes; 0 if unknown
    moved_bytes: int = 0  # by its matmuls
    dtype: str = ""  # of their arithmetic
    operator: str = ""


class CompileEvent(Struct, frozen=True, omit_defaults=True):
    """A graph break, or the recompilations of a function for one reason."""

    kind: str  # "break" or "recompile"
    reason: str  # in Dynamo's words
    function: str
    source: str | None = None
    layer: str | None = None
    count: int = 1
    at_limit: bool = False  # Dynamo compiles the function no more
    in_library: bool = False  # it comes from a library's layer, whose code the user cannot edit


def summed_stalls(stalls: Iterable[Idle]) -> list[Idle]:
    """Sum the idle times that have the same site."""
    by_site: dict[StallSite, Idle] = {}
    for stall in stalls:
        summed = by_site.setdefault(stall.site, Idle(stall.site))
        summed.idle_ns += stall.idle_ns
        summed.count += stall.count
        summed.waited_ns += stall.waited_ns
        summed.copied_ns += stall.copied_ns
        summed.host_ns += stall.host_ns
    return list(by_site.values())


def summed_patterns(patterns: Iterable[Pattern]) -> list[Pattern]:
    """Sum the patterns that have the same kind, layer and operator."""
    by_place: dict[tuple[str, str | None, str], Pattern] = {}
    for pattern in patterns:
        place = pattern.kind, pattern.layer, pattern.operator
        summed = by_place.get(place)
        if summed is None:
            by_place[place] = structs.replace(pattern)
            continue
        summed.time_ns += pattern.time_ns
        summed.flops += pattern.flops
        summed.moved_bytes += pattern.moved_bytes
        summed.count += pattern.count
        summed.size = max(summed.size, pattern.size)
    return list(by_place.values())


def describe_between(sides: tuple[str, str]) -> str:
    """Where a gap lies, by the work before and after it."""
    before, after = sides
    return f"within {before}" if before == after else f"between {before} and {after}"
