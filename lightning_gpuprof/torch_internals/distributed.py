"""What we need of ``torch.distributed``: the job's key-value store, and keeping gloo out of a profiler session.

gloo runs its collectives on threads of the host. Such a thread takes the session over from the one that launched the
collective, and may go on writing events after the session has stopped and freed them. So a collective is launched with
recording switched off, and the session gets only what the loop's own thread spends on it: the launch and the wait.
gloo's events tell no sizes, so the names of our ranges around those carry them.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from lightning_gpuprof.formats.kineto.messages import marked
from lightning_gpuprof.schema.collectives import collective_name
from lightning_gpuprof.torch_internals import autograd, dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.tensors import tensors_in

DDP_GRADIENTS = Feature(
    "torch.nn.parallel:DistributedDataParallel._get_ddp_logging_data",
    without="The bytes of DDP's all-reduces may be unknown",
)
_USED_FLAG_BYTES = 4  # to find unused parameters, DDP also reduces one flag for each

_Range = Callable[[str], Any]  # from a name to a context manager that records it

_ON_THE_DEVICE = {"nccl", "xccl", "fake"}
_COLLECTIVE = re.compile(r"_?(all_?gather|all_?reduce|all_?to_?all|broadcast|gather|reduce|scatter|send|recv)")
_FUNCTIONAL = "_c10d_functional"
_WAIT = "c10d::wait"

GROUPS = Feature(
    "torch.distributed.distributed_c10d:_world.pg_map", without="A kept trace lacks its record_function ranges"
)
LAUNCHES = Feature(
    "torch._C:_dispatch_get_all_op_names",
    reads=["_op", _FUNCTIONAL],
    works=lambda: bool(list(_functional_collectives())),
    without="Communication lacks the time that launching gloo's collectives takes",
)
DDP_WAIT = Feature(
    "torch.distributed:Reducer.prepare_for_backward", without="Communication lacks DDP's wait for the gradients"
)

BUFFERS = Feature(
    "torch.distributed:_broadcast_coalesced", without="Communication lacks DDP's wait for the buffers of rank 0"
)

STORE = Feature(
    "torch.distributed.distributed_c10d:_get_default_store",
    reads=["_get_sequence_number_for_group"],
    works=lambda: isinstance(_default_store(), find("torch.distributed:Store")),
    without="Each rank saves its profile in a folder of its own, and the job's figures cover one rank",
)


def job_store() -> Any:
    """The default process group's store; None in a job of one process."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized() or distributed.get_world_size() == 1:
        return None
    return _default_store() if STORE.available() else None


def _default_store() -> Any:
    return find(STORE.needs[0])()


def collectives_so_far() -> int:
    """How many collectives the default group has run. Ranks at the same point of the program agree on that."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError, TypeError):  # a back end or a torch that does not count
        return 0


def has_host_collectives() -> bool:
    """Whether any process group has a back end that works on threads of the host."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return False
    back_ends = {entry.rpartition(":")[2] for entries in _back_ends().values() for entry in entries}
    return not back_ends or not back_ends <= _ON_THE_DEVICE


def _back_ends() -> dict[Any, list[str]]:
    """The back ends of each process group, as in ``["cpu:gloo", "cuda:nccl"]``."""
    groups = find(GROUPS.needs[0]) if GROUPS.available() else ()
    return {group: torch.distributed.get_backend_config(group).split(",") for group in groups}


@contextlib.contextmanager
def host_collectives_kept_out(recorded: _Range) -> Iterator[None]:
    """Keep such collectives out of the session while inside. `recorded` makes the ranges that stand for them."""
    with contextlib.ExitStack() as stack:
        if autograd.OPERATOR_SWITCH.available() and LAUNCHES.available():
            stack.enter_context(_launches_unseen(recorded))
        stack.enter_context(_method_wrapped(torch.distributed.Work, "wait", partial(_wait, recorded)))
        if DDP_WAIT.available():
            stack.enter_context(_ddp_wait_recorded(recorded))
        yield


@contextlib.contextmanager
def _launches_unseen(recorded: _Range) -> Iterator[None]:
    """Launch each collective with recording off, inside a range of ours. NCCL's on a GPU stay in sight."""
    on_nccl = {group for group, entries in _back_ends().items() if "cuda:nccl" in entries}
    on_nccl |= {group.group_name for group in on_nccl}  # a functional collective is given the name
    sizes = {key: group.size() for group in _back_ends() for key in (group, group.group_name)}
    group_type = torch.distributed.ProcessGroup

    def launch(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        group = next((value for value in given if isinstance(value, str | group_type) and value in sizes), None)
        with recorded(_with_size(name, args, sizes.get(group))):
            if group in on_nccl and _holds_gpu_tensor(given):  # its kernels are placed by the operators around them
                return original(*args, **kwargs)
            autograd.record_operators(False)
            try:
                return original(*args, **kwargs)
            finally:
                autograd.record_operators(True)

    def with_its_wait(broadcast: Callable[..., Any]) -> Callable[..., Any]:
        """DDP broadcasts its buffers from C++, and waits there."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if args and args[0] in on_nccl:
                return broadcast(*args, **kwargs)
            return launch("c10d::broadcast", broadcast, *args, **kwargs)

        dynamo.never_compile([call])
        return call

    dynamo.never_compile([launch])
    with contextlib.ExitStack() as stack:
        if BUFFERS.available():
            stack.enter_context(patches.wrapped(torch.distributed, "_broadcast_coalesced", with_its_wait))
        for method in filter(_COLLECTIVE.match, dir(group_type)):
            stack.enter_context(_method_wrapped(group_type, method, partial(launch, f"c10d::{method}")))
        for name, operator in _functional_collectives():
            stack.enter_context(patches.replaced(operator, "_op", _HashedAsOriginal(launch, name, operator._op)))
        yield


def _functional_collectives() -> Iterator[tuple[str, Any]]:
    """Yield each functional collective twice: as its packet of overloads, and as its only overload."""
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = name.partition("::")
        if namespace == _FUNCTIONAL and _COLLECTIVE.match(short_name) and "." not in short_name:
            packet = getattr(getattr(torch.ops, namespace), short_name)
            yield from ((name, operator) for operator in (packet, packet.default) if callable(operator._op))


class _HashedAsOriginal(partial[Any]):
    """An operator has the hash of the function that it calls, and must still be found in sets and tables."""

    def __hash__(self) -> int:
        return hash(self.args[-1])


def _method_wrapped(owner: type, name: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Have a C++ class's method run as ``around(original, self, ...)``.

    pybind tells ``super().method()`` in a Python subclass by the calling frame's name and first argument, and would
    otherwise run the override again. So the original is called from a frame that has both.
    """

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call_original(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return original(self, *args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return around(call_original, *args, **kwargs)

        call_original.__code__ = call_original.__code__.replace(co_name=name)
        dynamo.never_compile([call])
        return call

    return patches.wrapped(owner, name, wrap)


def _holds_gpu_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_gpu_tensor, value))
    return isinstance(value, torch.Tensor) and value.is_cuda


def _wait(recorded: _Range, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with recorded(_WAIT):
        return original(*args, **kwargs)


@contextlib.contextmanager
def _ddp_wait_recorded(recorded: _Range) -> Iterator[None]:
    """Put a range around DDP's wait, which is in a C++ callback after the last node. Two of ours enclose it."""
    waiting = contextlib.ExitStack()
    ddp_will_wait = False
    modules: dict[int, Any] = {}  # those that will wait

    def announcing(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal ddp_will_wait
            ddp_will_wait = True
            frame = inspect.currentframe()
            caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None  # a reducer tells no sizes
            if isinstance(caller, torch.nn.parallel.DistributedDataParallel):
                modules[id(caller)] = caller
            return prepare(*args, **kwargs)

        dynamo.never_compile([call])
        return call

    def begin_wait() -> None:
        name = _with_gradient_size(_WAIT, list(modules.values()))
        modules.clear()
        waiting.enter_context(recorded(name))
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


def _with_size(name: str, arguments: Sequence[Any], ranks: int | None) -> str:
    """Add its size to the name of a collective. Among its arguments, outputs come before inputs."""
    groups = [tensors for argument in arguments if (tensors := list(tensors_in(argument)))]
    if not groups or ranks is None:
        return name
    own = groups[0] if collective_name(name) == "scatter" else groups[-1]
    if any(tensor.layout is not torch.strided for tensor in own):
        return name
    own_bytes = sum(tensor.numel() * tensor.element_size() for tensor in own)
    blocks = any(getattr(argument, "asyncOp", True) is False for argument in arguments[1:])
    return marked(name, own_bytes, ranks, blocks) if isinstance(own_bytes, int) else name  # symbolic in a compiler


def _with_gradient_size(name: str, modules: Sequence[Any]) -> str:
    """Add the size of these DDP modules' gradients to the name of the wait at the end of backward."""
    if not modules or not DDP_GRADIENTS.available():
        return name
    with DDP_GRADIENTS.attempted():
        facts = [module._get_ddp_logging_data() for module in modules]
        groups = {module.process_group.size() for module in modules}
        has_hook = any(each.get("comm_hook") for each in facts)  # it may compress them
        is_sparse = any(getattr(layer, "sparse", False) is True for module in modules for layer in module.modules())
        if len(groups) == 1 and not has_hook and not is_sparse:
            return marked(name, sum(map(_reduced_bytes, facts)), groups.pop())
    return name


def _reduced_bytes(facts: dict[str, Any]) -> int:
    has_flags = facts["find_unused_parameters"] and not facts.get("static_graph")
    return int(facts["total_parameter_size_bytes"] + has_flags * _USED_FLAG_BYTES * facts["num_parameter_tensors"])
