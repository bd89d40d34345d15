"""The private torch APIs behind hooks and the graph walk. A feature whose API is missing is off; the rest works."""

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler as autograd_profiler
from torch.nn.modules import module as torch_module
from torch.utils.data import dataloader
from torch.utils.data._utils import worker as loader_worker

# Dynamo guards on the keys of global hooks, so ours are always the same, and none that torch hands out.
_HOOK_KEY = -0x6770
_F = TypeVar("_F", bound=Callable[..., Any])

torch_optimizer: Any = sys.modules["torch.optim.optimizer"]  # torch.optim deletes the attribute
worker_loop: Any = getattr(loader_worker, "_worker_loop", None)
record_function: Any = getattr(torch._C._profiler, "_RecordFunctionFast", autograd_profiler.record_function)
next_sequence_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", lambda: 0)
run_backward: Any = getattr(torch.autograd, "_engine_run_backward", None)
CAN_READ_SAVED = run_backward is not None and hasattr(getattr(torch._C._autograd, "SavedTensor", None), "data")


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Swap an attribute for a while, unless it is missing. A later swap by someone else is left alone."""
    original = getattr(owner, name, None)
    if original is not None:
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is not None and getattr(owner, name) is replacement:
            setattr(owner, name, original)


def backward_replaced(replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Intercept the one function that ``backward`` and ``grad`` both end in."""
    return replaced(torch.autograd, "_engine_run_backward", replacement)


def after_backward(callback: Callable[[], None]) -> None:
    """From a node's hook: call back when the running backward ends, on the thread that ends it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


_HOOK_TABLES: tuple[Any, ...] = (
    torch_module._global_forward_pre_hooks,
    torch_module._global_forward_hooks,
    torch_module._global_forward_hooks_always_called,
)


@contextlib.contextmanager
def module_hooks(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Global hooks that are absent while compiled code runs, so that its graphs and guards are as without us."""
    entries = list(zip(_HOOK_TABLES, (before, after, True), strict=True))
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    original: Any = getattr(frames, "_maybe_set_eval_frame", None)
    outermost: dict[int, Any] = {}  # thread -> the frame that switched Dynamo on

    def switch(compiler: Any) -> Any:
        # Dynamo may be watching, and would compile any Python function that this one called.
        thread, caller = threading.get_ident(), sys._getframe(1)
        if compiler is not None:
            outermost.setdefault(thread, caller)
        elif thread in outermost:
            frame = caller.f_back
            while frame is not None and frame is not outermost[thread]:
                frame = frame.f_back
            if frame is None:  # not just a pause inside the compiled code
                del outermost[thread]
        for table, hook in entries:
            if outermost:
                table.pop(_HOOK_KEY, None)
            else:
                table[_HOOK_KEY] = hook
        return original(compiler)

    if original is not None:
        frames.skip_code(switch.__code__)  # not `never_compile`, after which Dynamo undoes the switch
    try:
        for table, hook in entries:
            table[_HOOK_KEY] = hook
        with replaced(frames, "_maybe_set_eval_frame", switch):
            yield
    finally:
        remove_module_hooks()


def remove_module_hooks() -> None:
    for table in _HOOK_TABLES:
        table.pop(_HOOK_KEY, None)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """After ``module.compile()``, the module's hooks run inside the compiled code."""
    return vars(module).get("_compiled_call_impl") is not None


def compiled_call_wrapped(
    module: torch.nn.Module, wrap: Callable[[torch.nn.Module, Any], Any]
) -> contextlib.AbstractContextManager[None]:
    return replaced(module, "_compiled_call_impl", wrap(module, module._compiled_call_impl))


def hook_warning_silenced() -> contextlib.AbstractContextManager[None]:
    """Keep a compiled module from warning about our global hooks. A warnings filter would reset the user's own."""
    original: Any = getattr(torch_module, "_has_any_global_hook", None)
    return replaced(torch_module, "_has_any_global_hook", _constant(bool(original and original())))


@functools.cache
def _constant(value: bool) -> Callable[[], bool]:
    return lambda: value


@contextlib.contextmanager
def optimizer_hooks(before: Callable[..., Any] | None, after: Callable[..., None]) -> Iterator[None]:
    key = _HOOK_KEY - (before is None)
    if before is not None:
        torch_optimizer._global_optimizer_pre_hooks[key] = before
    torch_optimizer._global_optimizer_post_hooks[key] = after
    try:
        yield
    finally:
        torch_optimizer._global_optimizer_pre_hooks.pop(key, None)
        torch_optimizer._global_optimizer_post_hooks.pop(key, None)


def never_compile(functions: Iterable[Callable[..., Any]]) -> None:
    """Keep Dynamo from compiling these functions, and what they call, when eager code runs them."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    for function in functions:
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        elif hasattr(frames, "skip_code"):
            frames.skip_code(function.__code__)


def unseen_by_dynamo(function: _F) -> _F:
    """`never_compile` for a function that calls much: before torch 2.7, that spares only the function's own frame."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            frames.set_eval_frame(compiler)

    chosen: Any = function if frames is None or hasattr(frames, "set_code_exec_strategy") else call
    never_compile([chosen])
    return cast(_F, chosen)


@contextlib.contextmanager
def compile_callbacks(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    pairs = [(handler.start_callbacks, before), (handler.end_callbacks, after)] if handler else []
    for callbacks, callback in pairs:
        callbacks.append(callback)
    try:
        yield
    finally:
        for callbacks, callback in pairs:
            if callback in callbacks:  # torch.compiler.reset() clears them
                callbacks.remove(callback)


def other_profiler_is_active(allow_nvtx: bool = False) -> bool:
    """Starting Kineto beside another session crashes the process, even one that only waits for its steps."""
    if torch._C._autograd._profiler_enabled():
        return not (allow_nvtx and torch._C._autograd._profiler_type().name == "NVTX")  # emit_nvtx uses no Kineto
    if not getattr(autograd_profiler.KinetoStepTracker, "_step_dict", True):
        return False  # torch.profiler.profile signs in there when it is built, and out on exit
    return any(issubclass(type(item), torch.profiler.profile) and _is_stepping(item) for item in gc.get_objects())


def _is_stepping(session: Any) -> bool:
    step = getattr(session, "step_rec_fn", None)
    waiting = getattr(getattr(session, "current_action", None), "name", "") in ("NONE", "WARMUP")
    return step is not None and waiting


@contextlib.contextmanager
def before_other_profilers(callback: Callable[[], None]) -> Iterator[None]:
    """Call back just before anyone else prepares or starts a torch profiler."""

    def announced(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            callback()
            return original(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("_prepare_profiler", "_run_on_profiler_start"):
            stack.enter_context(replaced(autograd_profiler, name, announced(getattr(autograd_profiler, name, print))))
        yield


def launch_empty_kernel() -> None:
    """On the current device. It allocates nothing, and is no operator."""
    if hasattr(torch.cuda, "_sleep"):
        torch.cuda._sleep(0)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


@functools.lru_cache(maxsize=1024)
def saved_attributes(node_type: type) -> tuple[str, ...]:
    """The raw attributes: ``_saved_*`` would unpack the tensors, and so run checkpoints again."""
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_")) if CAN_READ_SAVED else ()


def checkpoint_frame(saved: Any) -> Any:
    """The non-reentrant checkpoint that a saved tensor stands in for, if any."""
    hook = getattr(saved, "unpack_hook", None)
    while variables := _closure_of(hook):
        if type(variables.get("frame")).__name__ == "_CheckpointFrame":
            return variables["frame"]
        hook = variables.get("unpack_hook")
    return None


def checkpoint_inputs(frame: Any) -> list[Any]:
    """What a checkpoint keeps in order to run again."""
    saved: list[Any]
    if hasattr(frame, "saved_args"):
        saved = [item for item in frame.saved_args if isinstance(item, torch._C._autograd.SavedTensor)]
    else:
        saved = getattr(frame.input_saver.grad_fn, "_raw_saved_tensors", [])
    return [item.data for item in saved] + list(_cached_outputs(frame))


def _cached_outputs(frame: Any) -> Iterator[Any]:
    """What a selective checkpoint's policy chose to keep."""
    context = _closure_of(frame.recompute_fn).get("recompute_context")
    pending = [getattr(context, "storage", None)]
    for item in pending:
        if isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
        else:
            yield getattr(item, "val", item)


def _closure_of(function: Any) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if not hasattr(function, "__code__"):
        return variables
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # never assigned
            variables[name] = cell.cell_contents
    return variables


def local_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's part of a tensor: its shard, or its sparse parts."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [inner for part in parts if isinstance(part, torch.Tensor) for inner in local_tensors(part)]
    if tensor.layout is torch.strided:
        return [tensor]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else []


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The identity and the size of a plain tensor's storage. Fake tensors have no address to go by."""
    storage = tensor.untyped_storage()
    return storage._cdata, storage.nbytes()


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


@contextlib.contextmanager
def workers_replaced(main: Callable[..., None], received: Callable[[object], None]) -> Iterator[None]:
    """Start DataLoader workers in `main`, and show `received` the index of each batch that they send."""
    iterator = dataloader._MultiProcessingDataLoaderIter
    get_data: Any = getattr(iterator, "_get_data", None)

    def watched(self: Any) -> Any:
        item = get_data(self)
        received(item[0])
        return item

    with replaced(loader_worker, "_worker_loop", main), replaced(iterator, "_get_data", watched):
        yield


def watch_fetchers(watch: Callable[[Any], Any]) -> None:
    """In a worker: pass each fetcher through `watch`. A persistent worker makes a new one for each epoch."""
    create = dataloader._DatasetKind.create_fetcher
    dataloader._DatasetKind.create_fetcher = staticmethod(lambda *args: watch(create(*args)))  # type: ignore[method-assign]


def rank_store() -> tuple[Any, int] | None:
    """The job's key-value store, and the count of collectives so far, which ranks at the same point agree on."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized() or distributed.get_world_size() == 1:
        return None
    try:
        collectives = distributed.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):  # a back end that does not count
        collectives = 0
    return distributed.distributed_c10d._get_default_store(), collectives
