"""Tracing a few of many equal blocks, and writing the events of the others from them.

Of a run of equal blocks, the first three and the last two are traced. The ends may differ, as the first needs no
gradient of its input. If the three in between did the same, the middle one stands for all that were skipped.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof.estimation.events import (
    REPEAT_IDS,
    Allocation,
    BlockBoundary,
    Free,
    GradientReady,
    LogEvent,
    TracedPasses,
)
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.torch_internals.tensors import tensors_in

_TEMPLATE = 2  # the position in a run of the block that stands for the skipped ones
_SHORTEST_RUN = 7
_NUMBERS_A_BLOCK = ("idx", "index", "_id", "layer_num", "depth")  # endings of attributes in which equal blocks differ


class BlocksDifferError(Exception):
    """The blocks look equal, but the step does not treat them so."""


def runs_among(blocks: Sequence[nn.Module]) -> list[range]:
    """The indices of equal blocks that follow each other, where there are enough to skip some."""
    runs, start = [], 0
    for _, equal in itertools.groupby(blocks, key=_settings):
        end = start + len(list(equal))
        runs.append(range(start, end))
        start = end
    return [run for run in runs if len(run) >= _SHORTEST_RUN]


@contextlib.contextmanager
def skipping(blocks: Sequence[nn.Module], runs: list[range]) -> Iterator[None]:
    """Inside, the middle blocks of each run do nothing.

    Use it while the model holds its stand-ins: what is set on a module then is undone with them.
    """
    with contextlib.ExitStack() as stack:
        for run in runs:
            bypass = _Bypass()
            stack.enter_context(blocks[run[_TEMPLATE]].register_forward_hook(bypass.remember, with_kwargs=True))
            stack.enter_context(blocks[run[-2]].register_forward_pre_hook(bypass.forget))
            for index in _skipped(run):
                vars(blocks[index])["forward"] = bypass
        yield


def expanded(passes: TracedPasses, runs: list[range]) -> TracedPasses:
    """The passes as they would be if no block had been skipped. Raises BlocksDifferError if that cannot be told."""
    identities = itertools.count(REPEAT_IDS)
    for run in runs:
        passes = _RunExpander(passes, run, identities).expanded()
    return passes


def _settings(block: nn.Module) -> list[Any]:
    """Everything that may change a block's operators. A float, such as a dropout rate, does so only by being zero."""
    settings: list[Any] = []
    for module in block.modules():
        settings.append(type(module))
        for name, value in vars(module).items():
            if isinstance(value, float):
                settings.append(value == 0)
            elif isinstance(value, int | str | tuple | None) and not name.endswith(_NUMBERS_A_BLOCK):
                settings.append(repr(value))
    tensors = (*block.parameters(), *block.buffers())
    return [*settings, *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)]


def _skipped(run: range) -> range:
    return run[_TEMPLATE + 1 : -2]


class _Bypass:
    """The ``forward`` of skipped blocks. It hands on the output of the last one that ran."""

    def __init__(self) -> None:
        self._output: Any = None
        self._arguments: list[Any] = []

    def remember(self, _module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._output, self._arguments = output, _outline(args, kwargs)

    def forget(self, *_: Any) -> None:
        self._output = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = set(map(id, tensors_in(self._output)))
        if outputs.isdisjoint(map(id, tensors_in((args, kwargs)))) or _outline(args, kwargs) != self._arguments:
            raise BlocksDifferError
        return self._output


def _outline(args: Any, kwargs: Any) -> list[Any]:
    return [len(args), *kwargs, *((tensor.shape, tensor.dtype) for tensor in tensors_in((args, kwargs)))]


class _BlockEvents(NamedTuple):
    """The events of a pass from the start of one block to that of the next."""

    block: int | None
    events: list[LogEvent]


class _AllocationSite(NamedTuple):
    """Where an allocation is made: by which block, in which pass, and as which of its allocations there."""

    block: int
    in_backward: bool
    order: int


class _RunExpander:
    """Copies the template block's events for each skipped block of one run.

    A block frees what its neighbours allocated, so each copy must refer to the copies beside it. That is why
    allocations are named by their `_AllocationSite`, and not by their identity.
    """

    def __init__(self, passes: TracedPasses, run: range, identities: Iterator[int]) -> None:
        self._passes, self._run, self._new_identities = passes, run, identities
        self._template, self._skipped = run[_TEMPLATE], _skipped(run)
        traced = [block for block in run if block not in self._skipped]
        self._position = {block: position for position, block in enumerate(traced)}
        self._segments = {False: self._split(passes.forward), True: self._split(passes.backward)}
        self._identities: dict[_AllocationSite, int] = {}
        for in_backward, segments in self._segments.items():
            for block, events in segments:
                if block is not None and block in run:
                    made = (event for event in events if type(event) is Allocation)
                    self._identities |= {
                        _AllocationSite(block, in_backward, n): each.identity for n, each in enumerate(made)
                    }
        self._sites = {identity: site for site, identity in self._identities.items()}
        self._weights: dict[int | None, list[int]] = {}
        for index, weight in enumerate(passes.weights):
            self._weights.setdefault(weight.block, []).append(index)

    def _split(self, events: list[LogEvent]) -> list[_BlockEvents]:
        segments = [_BlockEvents(None, [])]
        for event in events:
            if type(event) is BlockBoundary:
                if event.block in self._skipped:
                    continue
                if event.starts and event.block != segments[-1].block:
                    segments.append(_BlockEvents(event.block, []))
            segments[-1].events.append(event)
        return segments

    def expanded(self) -> TracedPasses:
        return replace(self._passes, forward=self._pass(in_backward=False), backward=self._pass(in_backward=True))

    def _pass(self, in_backward: bool) -> list[LogEvent]:
        """The events of one pass, expanded, after a check that the three middle blocks did the same."""
        segments, direction = self._segments[in_backward], -1 if in_backward else 1
        before, after = self._run[1], self._run[-2]
        middle = [segment for segment in segments if segment.block in (before, self._template, after)]
        if middle or not in_backward:  # backward may stop short of frozen blocks
            patterns = [[self._pattern(event, segment) for event in segment.events] for segment in middle]
            in_order = [segment.block for segment in middle][::direction] == [before, self._template, after]
            if not (in_order and patterns[0] == patterns[1] == patterns[2]):
                raise BlocksDifferError
        events: list[LogEvent] = []
        for segment in segments:
            if segment.block == self._template:
                for block in [self._template, *self._skipped][::direction]:
                    events += self._moved(segment, block)
            elif segment.block in (before, after):
                events += self._moved(segment, segment.block)
            else:
                events += self._with_frees_for_all(segment.events)
        return events

    def _distance(self, block: int, segment: _BlockEvents) -> int:
        """How far a block is from the segment's own. A block may deal only with itself and its two neighbours."""
        assert segment.block is not None
        if block not in self._position or abs(distance := self._position[block] - self._position[segment.block]) > 1:
            raise BlocksDifferError
        return distance

    def _site(self, identity: int | None) -> _AllocationSite:
        if identity is None or identity not in self._sites:
            raise BlocksDifferError
        return self._sites[identity]

    def _pattern(self, event: LogEvent, segment: _BlockEvents) -> Hashable:
        """An event without what tells equal blocks apart, so that theirs can be compared."""
        if type(event) is Allocation:
            return event.size
        if type(event) is BlockBoundary:
            return self._distance(event.block, segment), event.starts
        if type(event) is Free or type(event) is GradientReady:
            site = self._site(event.identity)
            distance = self._distance(site.block, segment)
            return type(event), distance, site.in_backward, None if distance else site.order
        if type(event) is Operation:
            return event.name, *event.inputs, *event.outputs
        return event

    def _moved(self, segment: _BlockEvents, to_block: int) -> list[LogEvent]:
        """The segment's events as those of another block, or of the same one with its true neighbours."""

        def block_for(block: int) -> int:
            return to_block + self._distance(block, segment)

        def identity_for(identity: int | None) -> int:
            block, in_backward, order = self._site(identity)
            return self._identity(_AllocationSite(block_for(block), in_backward, order))

        moved: list[LogEvent] = []
        for event in segment.events:
            if type(event) is Allocation:
                event = Allocation(identity_for(event.identity), event.size)
            elif type(event) is Free:
                event = Free(identity_for(event.identity))
            elif type(event) is BlockBoundary:
                event = BlockBoundary(block_for(event.block), event.starts)
            elif type(event) is GradientReady:
                if (owner := self._passes.weights[event.weight].block) is None:
                    raise BlocksDifferError
                weight = self._weights[block_for(owner)][self._weights[owner].index(event.weight)]
                event = GradientReady(weight, identity_for(event.identity))
            moved.append(event)
        return moved

    def _identity(self, site: _AllocationSite) -> int:
        if site not in self._identities:
            self._identities[site] = next(self._new_identities)
        return self._identities[site]

    def _with_frees_for_all(self, events: list[LogEvent]) -> Iterator[LogEvent]:
        """Where something far away frees an allocation of the template, as autocast's cache does, free each copy's."""
        for event in events:
            yield event
            if type(event) is Free and (site := self._sites.get(event.identity)) and site.block == self._template:
                yield from (Free(self._identity(site._replace(block=block))) for block in self._skipped)
