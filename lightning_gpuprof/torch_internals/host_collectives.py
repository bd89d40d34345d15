"""Keeping collectives that run on threads of the host, as gloo's do, out of a profiler session.

Such a thread takes the session over from the one that launched the collective, and may go on writing events after the
session has stopped and freed them. So a collective is launched with recording switched off, and the session gets only
what the loop's own thread spends on it: the launch and the wait.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import autograd, dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature, find

Range = Callable[[str], Any]  # from a name to a context manager that records it

_ON_THE_DEVICE = {"nccl", "xccl", "fake"}
_COLLECTIVE = re.compile(r"_?(all_?gather|all_?reduce|all_?to_?all|broadcast|gather|reduce|scatter)")
_FUNCTIONAL = "_c10d_functional"
_WAIT = "c10d::wait"

GROUPS = Feature(
    "torch.distributed.distributed_c10d:_world.pg_map", without="A kept trace lacks its record_function ranges"
)
LAUNCHES = Feature(
    "torch.autograd:_enable_record_function",
    "torch._C:_dispatch_get_all_op_names",
    reads=["_op", _FUNCTIONAL],
    works=lambda: find("torch.autograd:_enable_record_function")(True) is None and bool(list(_launchers())),
    without="Communication lacks the time that launching gloo's collectives takes",
)
DDP_WAIT = Feature(
    "torch.distributed:Reducer.prepare_for_backward", without="Communication lacks DDP's wait for the gradients"
)


def may_run() -> bool:
    """Whether any process group has a back end that works on threads of the host."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return False
    if not GROUPS.available():
        return True
    configs = [distributed.get_backend_config(group) for group in find(GROUPS.needs[0])]  # "cpu:gloo,cuda:nccl"
    back_ends = {entry.rpartition(":")[2] for config in configs for entry in config.split(",")}
    return not back_ends <= _ON_THE_DEVICE


@contextlib.contextmanager
def kept_out(recorded: Range) -> Iterator[None]:
    """For the length of a session."""
    with contextlib.ExitStack() as stack:
        for owner, attribute, name in _launchers() if LAUNCHES.available() else ():
            stack.enter_context(patches.wrapped(owner, attribute, _unseen_launch(name, recorded)))
        stack.enter_context(patches.wrapped(torch.distributed.Work, "wait", _recorded_wait(recorded)))
        if DDP_WAIT.available():
            stack.enter_context(_ddp_wait_recorded(recorded))
        yield


def _launchers() -> Iterator[tuple[Any, str, str]]:
    """The owner and the attribute of each function that launches a collective, and the name of its range."""
    group = torch.distributed.ProcessGroup
    for method in filter(_COLLECTIVE.match, dir(group)):
        yield group, method, f"c10d::{method}"
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = name.partition("::")
        if namespace == _FUNCTIONAL and _COLLECTIVE.match(short_name) and "." not in short_name:
            operator = getattr(getattr(torch.ops, namespace), short_name)
            yield from ((owner, "_op", name) for owner in (operator, operator.default) if callable(owner._op))


def _unseen_launch(name: str, recorded: Range) -> patches.Wrap:
    set_recording = find(LAUNCHES.needs[0])

    def wrap(launch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _goes_to_nccl(args):  # its kernels are placed by the operators around them
                return launch(*args, **kwargs)
            with recorded(name):
                set_recording(False)
                try:
                    return launch(*args, **kwargs)
                finally:
                    set_recording(True)

        dynamo.never_compile([call])
        return call

    return wrap


def _goes_to_nccl(args: tuple[Any, ...]) -> bool:
    return _holds_gpu_tensor(args) and "nccl" in torch.distributed.get_backend_config()


def _holds_gpu_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_gpu_tensor, value))
    return isinstance(value, torch.Tensor) and value.is_cuda


def _recorded_wait(recorded: Range) -> patches.Wrap:
    def wrap(wait: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with recorded(_WAIT):
                return wait(*args, **kwargs)

        dynamo.never_compile([call])
        return call

    return wrap


@contextlib.contextmanager
def _ddp_wait_recorded(recorded: Range) -> Iterator[None]:
    """DDP waits in C++, in a callback that autograd runs after the last node. Two callbacks of ours enclose it."""
    waiting = contextlib.ExitStack()
    ddp_will_wait = False

    def announcing(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal ddp_will_wait
            ddp_will_wait = True
            return prepare(*args, **kwargs)

        dynamo.never_compile([call])
        return call

    def begin_wait() -> None:
        waiting.enter_context(recorded(_WAIT))
        autograd.after_backward(waiting.close)

    def with_callbacks(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def call(roots: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal ddp_will_wait
            root = getattr(roots[0], "grad_fn", None) if ddp_will_wait and kwargs.get("accumulate_grad") else None
            if root is None:
                return run_backward(roots, *args, **kwargs)
            ddp_will_wait = False
            with waiting, root.register_prehook(lambda _: autograd.after_backward(begin_wait)):
                return run_backward(roots, *args, **kwargs)

        dynamo.never_compile([call])
        return call

    reducer = find("torch.distributed:Reducer")
    with patches.wrapped(reducer, "prepare_for_backward", announcing), autograd.engine_wrapped(with_callbacks):
        yield
