"""The callback for the Hugging Face Trainer."""

import functools
from collections.abc import Callable, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from lightning_gpuprof.capture.device import device_of
from lightning_gpuprof.capture.faults import warn_stopped
from lightning_gpuprof.capture.observer import call_in_phase
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.capture.timers import check_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.integrations.loggers import SUMMARY_KEY, Loggers, TrainerCallbacks
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import StepPlan
from lightning_gpuprof.torch_internals import trainers

_FETCH = "get_batch_samples"  # it fetches the batches of a whole update cycle, and copies them to the device
_ITEMS_POSITION = 2  # of num_items_in_batch in training_step, after the model and its inputs


class TransformersProfiler(transformers.TrainerCallback):
    """Profiles ``transformers.Trainer.train``, with the options of `GPUProfiler`.

    A step is one batch here too, not one optimizer step. ``dirpath`` defaults to ``gpuprof`` in ``output_dir``.

    Attributes:
        result: The latest run's profile; None if nothing was recorded.
    """

    def __init__(self, steps: Any = None, **options: Any) -> None:
        self.result: Profile | None = None
        self._options = Options().updated({"steps": steps, **options})
        self._session: Session | None = None
        self._loggers = Loggers()

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer that is pickled in mid-run gets a copy of this callback that has not begun."""
        return {**vars(self), "result": None, "_session": None, "_loggers": Loggers()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._conclude()
        self.result, options, model = None, self._options.with_environment(), kwargs["model"]
        if not options.enabled:
            return
        check_timer(options.timer, device_of(model))
        try:
            self._start(options, args, _plan(args, state, kwargs.get("train_dataloader")), model)
        except Exception as error:
            if self._session is None:
                warn_stopped(error)
            else:
                self._session.give_up(error)

    def _start(self, options: Options, args: Any, plan: StepPlan, model: torch.nn.Module) -> None:
        trainer = trainers.calling_object(transformers.Trainer)  # callbacks do not get it
        session, root = self._new_session(options, model)
        self._session, self._loggers = session, Loggers()
        if trainer is not None:
            self._loggers = TrainerCallbacks(trainer, ours=TransformersProfiler)
            session.keep(trainers.method_wrapped(trainer, _FETCH, functools.partial(_fetch_in_step, session)))
            session.keep(trainers.method_wrapped(trainer, "training_step", functools.partial(_tell_loss, session)))
            session.keep(trainers.method_wrapped(trainer, trainers.epoch_method(trainer), self._concluding_on_error))
        sees_fetches = hasattr(trainer, _FETCH)
        run = RunInfo(
            model=root,
            device=lambda: device_of(model),
            name=options.name or class_name(model),
            root=options.dirpath or Path(args.output_dir or ".").absolute() / "gpuprof",
            trainer="transformers",
            precision=_precision(args),
            plan=replace(plan, fetches_ahead=sees_fetches),
            marked_phases=("data", "transfer") if sees_fetches else (),
            tells_loss=trainer is not None,
            on_trend=functools.partial(final_report.log_trend, self._loggers),
            conclude=self._conclude,
        )
        session.start(run)

    def _new_session(self, options: Options, model: torch.nn.Module) -> tuple[Session, torch.nn.Module]:
        """Return the session and the root of its layer tree. The callback for unedited scripts overrides this."""
        return Session(options, options.stages[0]), model

    def _concluding_on_error(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run around the Trainer's loop, to report after an exception, for which it has no hook."""
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._conclude(error)
            raise

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.begin_step()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._session:  # the next batch of the cycle follows at once, with no hook of its own
            session.end_step()
            session.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.end_step(updated=True)

    def _spent_on(self, activity: str) -> None:
        """Book the time since the last step to this activity. The Trainer calls its hooks only afterwards."""
        if self._session:
            self._session.drop_step(activity)
            self._session.switch_to("steps")

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._spent_on("evaluation")

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._spent_on("checkpoints")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._spent_on("other")

    on_epoch_end = on_epoch_begin

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and SUMMARY_KEY in logs:  # by `on_train_end`, the loggers before us have closed
            self._conclude()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._conclude()

    def _conclude(self, error: BaseException | None = None) -> None:
        session, self._session = self._session, None
        if session is not None:
            self.result = final_report.conclude(session, self._loggers, error) or final_report.open_run(session)


def _fetch_in_step(session: Session, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    session.begin_step()
    return call_in_phase("transfer", fetch, *args, **kwargs)  # the waits for the loader inside it are the data phase


def _tell_loss(session: Session, train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run around ``training_step`` to note the batch's loss, undoing the Trainer's scaling for accumulation."""
    loss = train(trainer, *args, **kwargs)
    batches = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    if _weights_batches(trainer, args, kwargs):
        session.note_loss(loss, is_share=True)
    else:
        session.note_loss(loss, factor=batches)
    return loss


def _weights_batches(trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the Trainer may weight each batch's loss by its tokens, judging by the arguments of ``training_step``."""
    items = args[_ITEMS_POSITION] if len(args) > _ITEMS_POSITION else kwargs.get("num_items_in_batch")
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled is not None:
        return bool(is_scaled)
    return items is not None or getattr(trainer, "compute_loss_func", None) is not None


def _precision(args: Any) -> str | None:
    if args.bf16:
        return "bf16-mixed"
    return "16-mixed" if args.fp16 else None


def _plan(args: Any, state: Any, loader: Any) -> StepPlan:
    """The coming steps, counted in batches. The Trainer's own counters count optimizer updates."""
    accumulation = args.gradient_accumulation_steps
    try:
        epoch_steps = len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a loader of an iterable dataset
        epoch_steps = None
    plan = StepPlan(accumulation=accumulation, epoch_steps=epoch_steps)
    first = plan.steps_for(state.global_step)
    total = plan.steps_for(state.max_steps) - first
    position = first % epoch_steps if epoch_steps else 0
    return StepPlan(
        first_step=first,
        total_steps=total,
        accumulation=accumulation,
        epoch_steps=epoch_steps,
        position_in_epoch=position,
    )
