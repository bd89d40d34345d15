"""Host synchronisations: the calls in which the host waits for the device, and the lines that made them."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.schema.diagnosis import Caller, StallSite
from lightning_gpuprof.schema.trace import Span

_SYNC = re.compile(r"(cuda|cu|hip)((Stream|Device|Ctx|Event)Synchronize|Memcpy(WithStream|DtoH|HtoD)?)(_v\d+|_pt\w\w)*")
_SEPARATOR = " in "


@functools.lru_cache(maxsize=512)
def is_sync(call: str) -> bool:
    """Whether a call of the CUDA or HIP runtime returns only when the device has caught up."""
    return _SYNC.fullmatch(call) is not None


def source_name(caller: Caller) -> str:
    """Write a caller as the name of a `Kind.SOURCE` range. It is quoted, as old Kineto does not escape its JSON."""
    parts = (caller.source, caller.library, caller.function)
    return _SEPARATOR.join(quote(part or "", safe="/:", errors="backslashreplace") for part in parts)


@dataclass(slots=True, eq=False)
class Sync:
    """One synchronisation, from the start of the copy that it waits for, if there is one."""

    start: int
    end: int
    place: Place
    operator: str
    copy: str | None = None  # its direction
    copied_ns: int = 0
    source_name: str | None = None

    @property
    def waited_ns(self) -> int:
        return max(0, self.end - self.start - self.copied_ns)

    def site(self) -> StallSite:
        """The synchronisation as the cause of idle time, with the caller that `source_name` wrote."""
        source, library, function, *_ = [*map(unquote, (self.source_name or "").split(_SEPARATOR)), "", ""]
        return StallSite(
            "sync",
            phase=self.place.phase,
            layer=self.place.layer,
            source=source or None,
            library=library,
            function=function,
            operator=self.operator,
            copy=self.copy,
        )


def name_sources(syncs: Sequence[Sync], sources: Sequence[Span]) -> None:
    """Give each source to the latest synchronisation before it that has none. `syncs` are in the order of their ends.

    torch reports a synchronisation when the Python call returns, and those of autograd's threads when backward does.
    """
    unnamed: list[Sync] = []
    seen = 0
    for source in sorted(sources, key=lambda span: span.start):
        while seen < len(syncs) and syncs[seen].end <= source.start:
            unnamed.append(syncs[seen])
            seen += 1
        if unnamed:
            unnamed.pop().source_name = source.name
