"""A step's collectives, each with its size and its time.

One collective shows as several nested ranges on the host, of which each may tell a part of what it moves. Its time is
that of its kernels. Without kernels it is that of the back end's own thread, or else the loop's launch and wait.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import structs

from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.schema.collectives import UNNAMED, DdpPass, Message, Traffic, collective_name
from lightning_gpuprof.schema.trace import Kind, Span, in_order

_OF_A_WORKER_THREAD = "gloo:"
_FUNCTIONAL = "_c10d_functional"  # the collectives of DTensor, and so of torch's tensor parallelism
_REDUCTIONS = ("all_reduce", "reduce_scatter")
_FEW_NUMBERS_BYTES = 16  # a loss or a count, and no activation
_UNKNOWN = Message("")


@dataclass(slots=True, eq=False)
class _CollectiveCall:
    """One collective, as far as its ranges and kernels have told of it."""

    span: Span | None  # the outermost of its ranges
    message: Message
    time_ns: int = 0
    has_kernels: bool = False


def traffic_of(step: StepAccumulator, *, host_time: bool) -> dict[str, Traffic]:
    """The step's collectives, summed by name. Where kernels are timed, only those that have a kernel count."""
    found: dict[str, Traffic] = {}
    for collective in _on_the_host(step) if host_time else _on_the_device(step):
        message = collective.message
        size = message.size_bytes
        bus_bytes = message.bus_bytes if collective.has_kernels or message.blocks else None
        traffic = Traffic(
            count=1,
            time_ns=collective.time_ns,
            bytes=size or 0,
            unsized=int(size is None),
            bus_bytes=bus_bytes or 0,
            unrated=int(bus_bytes is None),
        )
        name = message.name or UNNAMED
        found[name] = found.get(name, Traffic()).plus(traffic)
    return found


def ranks_per_batch(step: StepAccumulator) -> int | None:
    """How many ranks work on the same batch. None if they exchange activations in a way that does not tell.

    Data parallelism reduces only gradients. Tensor parallelism reduces activations in forward, over the ranks that
    share the batch, and a pipeline sends them on. An all-to-all inside a layer may serve the ranks' own batches, as
    for experts, or the parts of one sequence. So may a functional all-gather, which FSDP does not use for its weights.
    """
    groups: set[int | None] = set()
    gathers_in_a_layer = False
    for launch in _launches(span for span in step.marks if span.kind is Kind.COMMUNICATION):
        span, message = launch.span, launch.message
        if message.own_bytes is not None and message.own_bytes <= _FEW_NUMBERS_BYTES:
            continue
        if message.name == "send_recv":
            return None
        if span is None or span.start not in step.forward_collectives:
            continue
        is_reduction, is_in_a_layer = message.name in _REDUCTIONS, step.forward_collectives[span.start]
        if is_reduction and span.name.startswith(_FUNCTIONAL):
            groups.add(message.ranks)
        elif is_in_a_layer and (is_reduction or message.name == "all_to_all"):
            return None
        elif is_in_a_layer and message.name == "all_gather" and span.name.startswith(_FUNCTIONAL):
            gathers_in_a_layer = True
    if not groups:
        return None if gathers_in_a_layer else 1
    return groups.pop() if len(groups) == 1 else None


def shows_ddp(step: StepAccumulator, layout: Layout) -> bool:
    """Whether DistributedDataParallel ran. With gloo a live trace lacks DDP's own range, but has ours at its wait."""
    collectives = [span for span in step.marks if span.kind is Kind.COMMUNICATION]
    return bool(collectives) and (any(map(_is_ddps_wait, collectives)) or bool(layout.ddp_forwards))


def ddp_passes(step: StepAccumulator, layout: Layout) -> list[DdpPass]:
    """The all-reduces of each pass. A pass begins with our mark of its backward, or else with DDP's forward."""
    collectives = [span for span in step.marks if span.kind is Kind.COMMUNICATION]
    if not collectives:
        return []
    if layout.marked:
        openings = [span for span in step.marks if span.kind is Kind.PHASE and span.name == "backward"]
    else:
        openings = layout.ddp_forwards
    starts = sorted(span.start for span in openings if step.span.start <= span.start < step.span.end)
    passes = [DdpPass(count=0, bytes=0, updated=False) for _ in starts]
    for launch in _sized_launches(collectives):
        index = bisect_right(starts, launch.span.start) if launch.span else 0
        if index and launch.message.name == "all_reduce":
            current, size = passes[index - 1], launch.message.own_bytes
            current.count += 1
            current.bytes = None if current.bytes is None or size is None else current.bytes + size
    for span in step.marks:
        if span.kind is Kind.PHASE and span.name == "optimizer" and (index := bisect_right(starts, span.start)):
            passes[index - 1].updated = True
    return passes


def _on_the_device(step: StepAccumulator) -> list[_CollectiveCall]:
    """The collectives that have kernels. A kernel belongs to the collective whose range holds its launch."""
    if not step.collective_kernels:
        return []
    launches = _sized_launches([span for span in step.marks if span.kind is Kind.COMMUNICATION])
    launched_at = {id(queued.activity): queued.launch.start for queued in step.queued}
    found: dict[_CollectiveCall, None] = {}
    for kernel in step.activities:
        if kernel.copy is not None or kernel.name not in step.collective_kernels:
            continue
        time = launched_at.get(id(kernel))
        collective = None if time is None else _latest(launches, time)
        if collective is None or time is None or collective.span is None or collective.span.end < time:
            collective = _CollectiveCall(None, _UNKNOWN)
        known = (kernel.message, collective.message, Message(collective_name(kernel.name) or ""))
        collective.message = _combined(known)
        collective.time_ns += kernel.end - kernel.start
        collective.has_kernels = True
        found[collective] = None
    return list(found)


def _on_the_host(step: StepAccumulator) -> list[_CollectiveCall]:
    """The collectives of a step without kernels, timed on gloo's own thread or else by the launch and the wait."""
    transfers = [
        _CollectiveCall(span, structs.replace(_message_of(span), blocks=True), span.end - span.start)
        for span in step.collectives
        if span.name.startswith(_OF_A_WORKER_THREAD)
    ]
    of_the_loop = [span for span in step.collectives if not span.name.startswith(_OF_A_WORKER_THREAD)]
    launches = _sized_launches(of_the_loop)
    counted_until = None
    for span in in_order(of_the_loop):  # a wait counts for the collective that was launched last
        start = span.start if counted_until is None else max(span.start, counted_until)
        if span.end > start and (collective := _latest(launches, span.start)):
            collective.time_ns += span.end - start
            counted_until = span.end
    transferred = {transfer.message.name for transfer in transfers}
    return transfers + [launch for launch in launches if launch.message.name not in transferred]


def _launches(spans: Iterable[Span]) -> list[_CollectiveCall]:
    """The outermost ranges that are no waits, in order, each with what all the ranges inside it tell."""
    launches: list[_CollectiveCall] = []
    end = None
    for span in in_order(spans):
        if "wait" in span.name or span.name.startswith(_OF_A_WORKER_THREAD):
            continue
        if end is not None and span.end <= end:
            launches[-1].message = _combined((launches[-1].message, _message_of(span)))
        else:
            launches.append(_CollectiveCall(span, _message_of(span)))
            end = span.end
    return [launch for launch in launches if launch.message.name]


def _sized_launches(spans: list[Span]) -> list[_CollectiveCall]:
    """As `_launches`, with sizes for DDP's buckets.

    DDP launches them from C++, where their size may be hidden. Our range around its wait tells their sum, of which each
    gets an even part.
    """
    launches = _launches(spans)
    for wait in in_order(filter(_is_ddps_wait, spans)):
        whole = _message_of(wait)
        buckets = [
            launch
            for launch in launches
            if launch.span is not None and launch.span.start < wait.end
            if launch.message.name == "all_reduce" and launch.message.own_bytes is None
        ]
        for index, bucket in enumerate(buckets):
            even_part = len(range(index, whole.own_bytes or 0, len(buckets)))
            bucket.message = Message("all_reduce", even_part, whole.ranks)
    return launches


def _is_ddps_wait(span: Span) -> bool:
    return "wait" in span.name and span.message is not None


def _latest(launches: list[_CollectiveCall], time: int) -> _CollectiveCall | None:
    """The last collective that had begun by that time."""
    index = bisect_right(launches, time, key=lambda launch: launch.span.start if launch.span else 0)
    return launches[index - 1] if index else None


def _message_of(span: Span) -> Message:
    return _combined((span.message, Message(collective_name(span.name) or "")))


def _combined(messages: Iterable[Message | None]) -> Message:
    """One message that takes each fact from the first of these that knows it."""
    known = [message for message in messages if message is not None]
    return Message(
        name=next((message.name for message in known if message.name), ""),
        own_bytes=next((message.own_bytes for message in known if message.own_bytes is not None), None),
        ranks=next((message.ranks for message in known if message.ranks is not None), None),
        blocks=any(message.blocks for message in known),
    )
