"""The first code to run in each Python of a command that ``lightning-gpuprof`` has started.

The launcher puts this folder first on ``PYTHONPATH``. Next to nothing happens in a process until it imports torch by
itself. That Python may be of any version and may lack our package, so this file uses no new syntax, and repeats the
names of the variables and files that it shares with `launcher.run_status` and `isolation.layout`.
"""

import contextlib
import importlib
import os
import sys
import time

# We attach when the first of these has been imported. Our own packages are listed because they import torch too:
# attaching at the end of that inner import would find them only half loaded.
_TRIGGERS = ("torch", "lightning_gpuprof.capture", "lightning_gpuprof.estimation", "lightning_gpuprof.integrations")
# We patch these as we attach, and one of them may be what imports torch. Watching them tells us if it is half loaded.
_PATCHED = (
    *("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"),
    *("transformers.trainer", "transformers.training_args", "accelerate.accelerator"),
)
_LAUNCHER_S = 10  # the launcher of a plan or a trial kills the whole program well within this time
_has_attached = False


def _attach() -> None:
    """Attach the profiler, once. A trial must not train without it, while under ``run`` the script goes on."""
    global _has_attached
    if _has_attached:
        return
    _has_attached = True
    is_a_trial = "LIGHTNING_GPUPROF_RUN_TRIAL" in os.environ
    try:
        if is_a_trial:
            importlib.import_module("lightning_gpuprof.integrations.trial.attachment").attach()
        importlib.import_module("lightning_gpuprof.integrations.unedited.attachment").attach()
    except Exception as error:
        _stop(error) if is_a_trial else _note_fault(error)


def _stop(error: Exception) -> None:
    _note_fault(error)
    _tell_launcher("stopped", "")
    time.sleep(_LAUNCHER_S)
    os._exit(1)


def _note_fault(error: Exception) -> None:
    """Leave the error for the launcher, which shows it if no process has trained."""
    message = sys.executable + " cannot load lightning-gpuprof: " + repr(error)
    _tell_launcher("fault", message)


def _tell_launcher(name: str, text: str) -> None:
    with contextlib.suppress(KeyError, OSError):
        path = os.path.join(os.environ["LIGHTNING_GPUPROF_RUN"], name)
        with open(path, "wb") as file:
            file.write(os.fsencode(text))


def _unpack_variables() -> None:
    """Restore our variables on a node to which the job's launcher has passed only those that begin with PYTHON."""
    packed = os.environ.get("PYTHON_GPUPROF_VARIABLES")
    if packed and "LIGHTNING_GPUPROF_RUN" not in os.environ:
        for assignment in os.fsdecode(bytes.fromhex(packed)).split("\0"):
            name, _, value = assignment.partition("=")
            os.environ[name] = value


def _wait_for_torch() -> None:
    try:
        from lightning_gpuprof.torch_internals.imports import when_imported
    except Exception as error:
        _note_fault(error)
    else:
        for name in _TRIGGERS:
            when_imported(name, _attach)
        for name in _PATCHED:
            when_imported(name, lambda: None)


def _prepare_isolated() -> None:
    """Isolate this process before it runs any of the script, and then prepare the plan or the trial."""
    try:
        from lightning_gpuprof import garbage_collector
        from lightning_gpuprof.isolation import inside

        inside.enter()
        if "LIGHTNING_GPUPROF_RUN_QUESTION" in os.environ:
            importlib.import_module("lightning_gpuprof.integrations.first_batch.attachment").attach()
        elif "LIGHTNING_GPUPROF_RUN_TRIAL" in os.environ and "LIGHTNING_GPUPROF_RUN_DETACHED" not in os.environ:
            garbage_collector.put_off_full_collections()
            _wait_for_torch()
    except Exception as error:
        sys.meta_path.insert(0, _StopAtTorch(error))


class _StopAtTorch:
    """In a plan or a trial, a Python that cannot load us is stopped if it imports torch, as it might really train."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            _stop(self._error)


def _run_the_users_own() -> None:
    """Run the ``sitecustomize`` that ours hides, since Python imports only the first one on its path."""
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
try:
    _run_the_users_own()  # first, as it may be what puts our package on the path
finally:
    _unpack_variables()
    if "LIGHTNING_GPUPROF_ISOLATED" in os.environ:
        _prepare_isolated()
    else:
        _wait_for_torch()
