"""Takes a Lightning Trainer, from ``lightning`` or ``pytorch_lightning``, to its first batch, and plans it there."""

import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from torch import nn

from lightning_gpuprof import units
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.request import checked_precision
from lightning_gpuprof.integrations.first_batch import ending
from lightning_gpuprof.integrations.first_batch.batches import FURTHER_BATCHES, FirstBatch, loader_sizes
from lightning_gpuprof.integrations.first_batch.workload import NoResults, ScriptOptimizer, plan_and_end, precision_of
from lightning_gpuprof.isolation.trackers import mute_logger
from lightning_gpuprof.methods.parts import is_of_transformers
from lightning_gpuprof.planning.workload import ScriptSettings
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import launchers, patches, trainers
from lightning_gpuprof.torch_internals.dry_run import do_nothing
from lightning_gpuprof.torch_internals.loaders import Feeds

# These callbacks would train, run the model, write or draw. The others stay, as they may choose what trains.
_LEFT_OUT = {
    *("BatchSizeFinder", "LearningRateFinder", "ModelSummary", "ProgressBar"),
    *("SaveConfigCallback", "DeviceStatsMonitor", "GPUProfiler"),
}
_UNFREEZING = Note(
    "unfreezes-later",
    "A fine-tuning callback unfreezes weights in a later epoch. The script is planned as it starts, and will then "
    "need up to the memory and the time of the method full.",
)
_EVAL_MODE = Note(
    "eval-mode",
    "The Hugging Face model trains in eval mode, as from_pretrained leaves it and Lightning keeps it. So its dropout "
    "is off, and its own checkpointing saves nothing. Call its train(), as the plans that add checkpointing do.",
)
_ONE_CPU = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "sync_batchnorm": False}


class _TrainerSettings(NamedTuple):
    """What the script has asked its Trainer for, before we put that on one CPU."""

    gpus: int
    precision: str


_settings: weakref.WeakKeyDictionary[Any, _TrainerSettings] = weakref.WeakKeyDictionary()  # by the Trainer's strategy


def prepare(package: Any) -> None:
    """Patch either package, right after the script has imported it."""
    trainers.route_lightning_set_up(package, functools.partial(_on_one_cpu, package))
    patches.route(package, "Trainer.save_checkpoint", do_nothing)  # a fake step has no weights to save
    trainers.route_lightning_runs(package, _run)


def _on_one_cpu(package: Any, choose: Callable[..., None], connector: Any, **arguments: Any) -> None:
    """Note the Trainer's GPUs and precision, and set it up on one CPU. Each estimate casts the model itself."""
    plugins = arguments["plugins"] or []
    plugins = list(plugins) if isinstance(plugins, Iterable) else [plugins]
    plugins.append(trainers.own_precision_plugin(arguments["strategy"]))
    plugin = next((each for each in plugins if isinstance(each, package.plugins.Precision)), None)
    if isinstance(plugin, package.plugins.BitsandbytesPrecision):
        ending.refuse("plan cannot follow BitsandbytesPrecision. Remove that plugin, and pass --methods qlora.")
    try:
        precision = checked_precision(plugin.precision if plugin else arguments["precision"] or "32-true")
    except InputError as error:
        ending.refuse(f"for a plan, the Trainer's {error}")
    settings = _TrainerSettings(_gpus(arguments["devices"], arguments["num_nodes"]), precision)

    plain = package.plugins.Precision()
    plain.precision = settings.precision  # which `trainer.precision` shows
    alone = importlib.import_module(".plugins.environments", package.__name__).LightningEnvironment()
    choose(connector, **arguments | _ONE_CPU | {"precision": None, "plugins": [plain, alone]})
    _settings[connector.strategy] = settings


def _gpus(devices: Any, nodes: int) -> int:
    """The GPUs in the job. `devices` is a count, a list of indices, or a word for all that there are."""
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(", ").split(",")
    if not isinstance(devices, str) and isinstance(devices, Iterable):
        return len(list(devices)) * nodes
    if str(devices).isdecimal():
        return max(1, int(devices)) * nodes
    return launchers.ranks() or nodes


def _run(run: Callable[..., Any], trainer: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run around each of the Trainer's stages: a fit is planned at its first batch, and an evaluation is skipped."""
    stage = trainer.state.fn.value
    if stage == "predict":  # the training data may come from it
        return run(trainer, module, *args, **kwargs)
    if stage != "fit":
        trainer.state.status = type(trainer.state.status).FINISHED
        return [NoResults()]
    _check_automatic(module)
    trainer.num_sanity_val_steps = 0
    trainer.callbacks = [each for each in trainer.callbacks if not _is_one_of(each, _LEFT_OUT)]
    for logger in trainer.loggers:
        mute_logger(type(logger))  # the local ones too, which would fail on a fake step's tensors
    feeds = Feeds()

    def at_first_batch(transfer: Callable[..., Any], strategy: Any, batch: Any, *_args: Any, **_kwargs: Any) -> Any:
        if batch is not None:  # Lightning skips those
            _plan(trainer, batch, feeds, functools.partial(transfer, strategy))

    intercepted = trainers.method_wrapped(trainer.strategy, "batch_to_device", at_first_batch)
    with ending.expecting_first_batch(), feeds.indices_noted(), intercepted:
        run(trainer, module)  # without a checkpoint to resume from, which changes no shape


def _is_one_of(callback: Any, classes: set[str]) -> bool:
    """Classes are compared by name, as the two packages have the same names for different classes."""
    return any(kind.__name__ in classes for kind in type(callback).__mro__)


def _check_automatic(module: Any) -> None:
    if not module.automatic_optimization:
        ending.refuse(f"plan cannot follow a LightningModule with manual optimization. {ending.IN_PYTHON}")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        ending.refuse(f"plan cannot follow a training_step that fetches its own batches. {ending.IN_PYTHON}")


def _plan(trainer: Any, fetched: Any, feeds: Feeds, transfer: Callable[[Any], Any]) -> NoReturn:
    module, settings = trainer.lightning_module, _settings[trainer.strategy]
    _check_automatic(module)  # its `setup` may have switched that off
    first = FirstBatch(fetched, loader_sizes(feeds, trainers.combined_loader(trainer, "fit").flattened))
    batch, notes = first.largest_with(trainers.further_batches(trainer, FURTHER_BATCHES))
    copies = [(each, size) for each in trainer.callbacks if (size := _copied_bytes(each, module))]
    for callback, size in copies:
        message = f"Each peak includes the {units.scaled(size, 'B')} of weights that {type(callback).__name__} holds."
        notes.append(Note("callback-weights", message))
    if unfreezes := any(_is_one_of(each, {"BaseFinetuning"}) for each in trainer.callbacks):
        notes.append(_UNFREEZING)
    if any(map(_trains_in_eval_mode, module.modules())):
        notes.append(_EVAL_MODE)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    vars(module).update(log=do_nothing, log_dict=do_nothing)  # they work only inside Lightning's own calls

    def loss_of(batch: Any) -> Any:
        batch = transfer(batch)
        module.on_train_batch_start(batch, 0)
        return module.training_step(batch, 0) if takes_index else module.training_step(batch)

    script = ScriptSettings(
        trainer="lightning",
        precision=precision_of(module, settings.precision),
        batch=batch.samples,
        accumulate=trainer.accumulate_grad_batches,
        gpus=settings.gpus,
        unfreezes=unfreezes,
        callback_bytes=sum(size for _, size in copies),
    )
    optimizer = ScriptOptimizer(module, trainer.optimizers[0], module.configure_optimizers)
    plan_and_end(module, batch, loss_of, optimizer, script, notes)


def _copied_bytes(callback: Any, module: nn.Module) -> int:
    """The bytes of the weights that a callback holds on the GPU beside the module's own, as to average them.

    Here they are all on the CPU, so they count unless the callback names that as their device, as SWA does by default.
    """
    attributes = vars(callback)
    if any(str(attributes.get(name)) == "cpu" for name in ("device", "_device")):
        return 0
    held = nn.ModuleList(each for each in attributes.values() if isinstance(each, nn.Module))
    copied = {*held.parameters(), *held.buffers()} - {*module.parameters(), *module.buffers()}
    return sum(each.nbytes for each in copied)


def _trains_in_eval_mode(part: nn.Module) -> bool:
    return is_of_transformers(part) and not part.training and any(each.requires_grad for each in part.parameters())
