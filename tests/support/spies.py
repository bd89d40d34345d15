"""A stand-in that records what we ask of NVTX, and a search for all that we have installed."""

import collections
import gc
import sys
import threading
import types
from pathlib import Path

import nvtx
import pytest
import torch

from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.torch_internals import kineto, patches


class Domain:
    """Like a listening tool: keeps each range with the names of those around it."""

    def __init__(self):
        self.open = collections.defaultdict(list)
        self.ranges = []
        self.windows = []

    def get_event_attributes(self, message=None, color=None, category=None, payload=None):
        return {"name": message, "color": color, "payload": payload}

    def push_range(self, attributes):
        stack = self.open[threading.get_ident()]
        self.ranges.append({**attributes, "inside": tuple(stack)})
        stack.append(attributes["name"])

    def pop_range(self):
        self.open[threading.get_ident()].pop()

    def start_range(self, attributes):
        self.windows.append("open")

    def end_range(self, handle):
        self.windows.append("close")

    def named(self, name):
        return [entry for entry in self.ranges if entry["name"] == name]

    @property
    def steps(self):
        return [entry["payload"] for entry in self.named("step")]

    @property
    def balanced(self):
        return not any(self.open.values()) and self.windows == ["open", "close"] * (len(self.windows) // 2)


@pytest.fixture
def tool(monkeypatch):
    def forget():
        ranges.mark_of.cache_clear()
        ranges.backward_thread_mark.cache_clear()

    domain = Domain()
    monkeypatch.setattr(nvtx, "get_domain", lambda name=None: domain)
    forget()
    yield domain
    forget()


PACKAGE = str(Path(patches.__file__).parents[1]) + "/"
PATCHED_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate")


def is_ours(value):
    kind = type(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return is_ours(value.__func__)
    if kind is types.FunctionType:
        return value.__code__.co_filename.startswith(PACKAGE)
    return str(kind.__module__).startswith("lightning_gpuprof")


def _places():
    """Each attribute of the libraries' modules and classes, and what their tables, lists and closures hold."""
    for home, module in list(sys.modules.items()):
        if home.partition(".")[0] not in PATCHED_LIBRARIES or not isinstance(module, types.ModuleType):
            continue
        for name, value in list(vars(module).items()):
            kind = type(value)
            yield module, name, value
            if issubclass(kind, type) and vars(value).get("__module__") == home:
                yield from ((value, attribute, member) for attribute, member in vars(value).items())
            elif kind in (dict, collections.OrderedDict, list) and len(value) < 100:
                yield from ((module, f"{name}[]", item) for item in (value if kind is list else value.values()))
            elif kind is types.FunctionType and value.__closure__:
                yield from (
                    (module, f"{name}()", item) for cell in value.__closure__ for item in gc.get_referents(cell)
                )
            elif kind.__name__ == "CompilationCallbackHandler":
                yield from ((module, f"{name}[]", item) for item in value.start_callbacks + value.end_callbacks)


def ours_in_libraries():
    """(owner, name, value) wherever a library holds an object of ours. It needs no list of our patches."""
    return [(owner, name, value) for owner, name, value in _places() if is_ours(value)]


def installed():
    """Equal before and after a run, if nothing was left behind."""
    found = {f"{owner.__name__}.{name}" for owner, name, _ in ours_in_libraries()}
    found |= {f"{getattr(patch.owner, '__name__', 'an object')}.{patch.name}" for patch in patches._installed}
    return found, sys.getrecursionlimit(), torch.autograd._profiler_enabled()


def light_steps(monkeypatch):
    """A list that tells, for each recorded step, whether any of it was without operators."""
    steps, start, hide = [], kineto.KinetoSession.start, kineto.hide_operators
    monkeypatch.setattr(kineto.KinetoSession, "start", lambda self: (steps.append(False), start(self)))
    monkeypatch.setattr(kineto, "hide_operators", lambda: (steps.__setitem__(-1, True), hide()))
    return steps
