"""Attaches the profiler to one process of an unedited script, once that has imported torch."""

from typing import Any

from lightning_gpuprof.config import Options, read_environment
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.unedited.session import ScriptSession
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.torch_internals import imports, trainers


def attach() -> None:
    """Follow a plain loop until a Trainer or the script's profiler takes over. Lightning adds our callback itself."""
    if read_environment() is None:
        return
    options = Options(dirpath=run_status.default_dirpath()).with_environment()
    if not options.enabled:
        return
    handover.offer(ScriptSession(options).step_aside)
    imports.when_imported("transformers.trainer", lambda: trainers.add_to_transformers_runs(_callback_for))


def _callback_for(trainer: Any) -> Any:
    """The import waits until now, as it brings in transformers."""
    from lightning_gpuprof.integrations.unedited.huggingface import callback_for

    return callback_for(trainer)
