"""Keeps a script from reporting to experiment trackers and from uploading. Downloads still work.

A logger that only writes local files is left as it is: its files go to the view, and its cost stays in the step time.
To mute another tracker, add a row to `_MUTED`.
"""

import functools
import os
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.isolation import ending, patching

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_WRITE_METHODS = r"(create|delete|update|upload|preupload|rename|move|copy|duplicate|restore|merge|edit|add|remove)_\w+"
_MLFLOW_METHODS = (
    rf"{_WRITE_METHODS}|log_\w+|set_(?!tracking_uri|registry_uri)\w+|(start|end|active|last_active)_run"
    r"|register_\w+|transition_\w+|autolog"
)
_HUB_METHODS = rf"{_WRITE_METHODS}|super_squash_history|batch_bucket_files|sync_bucket|run_(uv_)?job"
_NEPTUNE_METHODS = r"init_\w+|Run|Model|ModelVersion|Project"
# By module, or module and class: a pattern of the functions and classes to mute. They then return a `NullTracker`.
_MUTED = {
    "wandb": r"login|sweep",
    "swanlab": r"login|sync\w*",
    "mlflow": _MLFLOW_METHODS,
    "mlflow.tracking.fluent": _MLFLOW_METHODS,
    "mlflow.tracking.client:MlflowClient": _MLFLOW_METHODS,
    "mlflow.models.model:Model": r"log",
    "mlflow.pytorch": r"autolog|log_\w+",
    "comet_ml": r"start|login|init|(Existing)?(Offline)?Experiment|get_(global|running)_experiment",
    "comet_ml.integration.pytorch": r"log_model|watch",
    "neptune": _NEPTUNE_METHODS,
    "neptune_scale": _NEPTUNE_METHODS,
    "clearml": r"OutputModel",
    "clearml:Task": r"init|create|current_task|clone|enqueue",
    "clearml:Logger": r"current_logger",
    "clearml:Dataset": r"create|delete",
    "clearml:StorageManager": r"upload_\w+",
    "trackio": r"init|log\w*|save|alert|finish|sync|delete_project",
    "aim": r"Run",
    "litlogger": r"init|log\w*|finalize|Experiment",
    "accelerate.accelerator:Accelerator": r"init_trackers|get_tracker",
    "transformers.trainer:Trainer": r"push_to_hub",
    "transformers.utils.hub:PushToHubMixin": r"push_to_hub",
    "diffusers.utils.hub_utils:PushToHubMixin": r"push_to_hub",
    "datasets:Dataset": r"push_to_hub",
    "datasets:DatasetDict": r"push_to_hub",
    "huggingface_hub.hf_api": _HUB_METHODS,
    "huggingface_hub.hf_api:HfApi": _HUB_METHODS,
}
_HAVE_A_DISABLED_MODE = ("wandb", "swanlab")  # in which a run's `config` still works
_LIGHTNING = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
# The modules of the loggers that write only files, or that report through a library in its disabled mode.
_HARMLESS_LOGGERS = r"(lightning\.\w+|pytorch_lightning|lightning_fabric)\.loggers\.(logger|csv_logs|tensorboard|wandb)"
_LOGGER_METHODS = r"log(_\w+)?|save|finalize|after_save_checkpoint|watch"


def install() -> None:
    """Mute each tracker as soon as the script imports it."""
    os.environ.update(_VARIABLES)
    for place, names in _MUTED.items():
        module, _, owner = place.partition(":")
        patching.when_imported(module, functools.partial(_mute, owner, names))
    for module in _HAVE_A_DISABLED_MODE:
        patching.route(module, "init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))
    patching.route("wandb", "agent", _refuse_sweep)
    for package, fabric in _LIGHTNING.items():
        patching.when_imported(f"{fabric}.loggers.logger", _mute_loggers)
        patching.route(package, "Trainer.__init__", _without_profiler)
    patching.route("transformers.training_args", "TrainingArguments.__post_init__", _without_reports)
    patching.route("transformers.trainer_callback", "CallbackHandler.add_callback", _unless_it_reports)


def _mute(inside: str, names: str, module: Any) -> None:
    """Replace the members that match `names`, in a module or in its class that is named `inside`."""
    owner = getattr(module, inside, None) if inside else module
    for name in filter(re.compile(names).fullmatch, dir(owner)):
        if callable(original := getattr(owner, name)):
            setattr(owner, name, NullTracker if isinstance(original, type) else _muted(original))


def _muted(function: Any) -> Callable[..., "NullTracker"]:
    return functools.wraps(function)(lambda *_args, **_kwargs: NullTracker())


def _refuse_sweep(*_args: Any, **_kwargs: Any) -> None:
    ending.stop("the script was stopped, as wandb.agent would use up runs of your sweep. Start one training directly.")


def _mute_loggers(module: Any) -> None:
    """Mute Lightning's loggers, present and future. Changing classes lets each logger keep its name and its folder."""

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(module.Logger, kind).__init_subclass__(**options)
        mute_logger(kind, _HARMLESS_LOGGERS)

    module.Logger.__init_subclass__ = classmethod(on_subclass)
    kinds = module.Logger.__subclasses__()
    for kind in kinds:
        mute_logger(kind, _HARMLESS_LOGGERS)
        kinds += kind.__subclasses__()


def mute_logger(kind: type, but: str = "") -> None:
    """Make a class of Lightning loggers log nothing, except by methods from the modules that match `but`."""
    for name in dir(kind):
        definer = next(base for base in kind.__mro__ if name in vars(base))
        if re.fullmatch(but, definer.__module__):
            continue
        if name == "experiment" and isinstance(vars(definer)[name], property):
            setattr(kind, name, property(NullTracker, lambda _logger, _experiment: None))
        elif re.fullmatch(_LOGGER_METHODS, name) and isinstance(vars(definer)[name], types.FunctionType):
            setattr(kind, name, _muted(vars(definer)[name]))


def _without_profiler(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    initialize(*args, **kwargs | {"profiler": None})


def _without_reports(finish: Callable[[Any], None], arguments: Any) -> None:
    vars(arguments).update(report_to="none", push_to_hub=False)
    finish(arguments)


def _unless_it_reports(add: Callable[..., None], handler: Any, callback: Any) -> None:
    """Keep a Hugging Face Trainer from adding its reporting callbacks, or the script's subclasses of them."""
    kind = callback if isinstance(callback, type) else type(callback)
    if not any(base.__module__.startswith("transformers.integrations") for base in kind.__mro__):
        add(handler, callback)


class NullTracker:
    """Takes the place of a tracker's run. It accepts any attribute, call or index, and returns itself."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "NullTracker":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_args: Any, **_kwargs: Any) -> "NullTracker":
        return self

    __getitem__ = __setitem__ = __delitem__ = __enter__ = __call__

    def __exit__(self, *_error: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __str__(self) -> str:
        return "trial"  # a script may name a folder after its run

    __fspath__ = __str__

    def connect(self, settings: Any = None, *_args: Any, **_kwargs: Any) -> Any:
        """ClearML's ``connect`` returns the settings, which the script goes on to use."""
        return settings

    connect_configuration = connect
