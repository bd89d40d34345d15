"""Headline figures and trends reach real loggers, and a long run keeps nothing for each step."""

import csv
import gc
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_gpuprof import GPUProfiler
from tests.support import scripts
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, Task, batches, trainer


def csv_rows(logger, key):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [(int(row["step"]), float(row[key])) for row in csv.DictReader(file) if row[key]]


def test_the_headline_is_logged_once_and_the_profile_lies_in_the_log_folder():
    logger, profiler = CSVLogger("logs", name="baseline"), GPUProfiler(steps="4-5")
    trainer(profiler, logger=logger).fit(Task(), batches(10))
    summary = profiler.result.to_dict()
    assert csv_rows(logger, "gpuprof/backward_flops") == [(10, MLP_BACKWARD)]
    assert csv_rows(logger, "gpuprof/forward_flops_per_s") == [(10, summary["phases"]["forward"]["flops_per_s"])]
    assert profiler.result.path.parent.samefile("logs/baseline/version_0/gpuprof")
    assert summary["name"] == "Task/baseline/version_0"


def test_each_window_adds_a_point_to_every_logger():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    table, board = CSVLogger("csv"), TensorBoardLogger("board")
    trainer(GPUProfiler(steps="4-5", every=10), logger=[table, board]).fit(Task(), batches(30))

    points = [(step, MLP_FORWARD) for step in (6, 16, 26, 30)]  # the last is of the whole run
    assert csv_rows(table, "gpuprof/forward_flops") == points
    scalars = events.EventAccumulator(board.log_dir).Reload().Scalars
    assert [(it.step, it.value) for it in scalars("gpuprof/forward_flops")] == points
    assert len(scalars("gpuprof/step_time_s")) == len(scalars("gpuprof/data_wait_s")) == 4
    running = csv_rows(table, "gpuprof/running_forward_flops_per_s")
    assert running[-1][1] == pytest.approx(csv_rows(table, "gpuprof/forward_flops_per_s")[-1][1])


@pytest.mark.parametrize("options", [{"steps": "0-1000000"}, {"steps": "0-2", "every": 5}, {"steps": "0-2"}])
def test_a_long_run_holds_no_more_objects_and_makes_no_new_range_names(options, tool):
    counts, names = {}, {}

    class Counting(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in (104, 404):
                names[batch_idx] = {entry["name"] for entry in tool.ranges}
                tool.ranges.clear()
                gc.collect()
                counts[batch_idx] = len(gc.get_objects())

    trainer(GPUProfiler(**options)).fit(Counting(), batches(405))
    assert counts[404] - counts[104] < 100  # against 300 steps in between
    assert names[404] <= names[104]


def test_the_hugging_face_trainers_loggers_get_the_headline_and_its_own_logs_stay():
    transformers = pytest.importorskip("transformers")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from lightning_gpuprof import TransformersProfiler

    class WantsALoss(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            control.should_training_stop |= "gpuprof/saved_bytes" in logs
            logs["train_loss" if "train_runtime" in logs else "loss"]

    options = {"logging_steps": 1, "eval_strategy": "no"}
    profiler = TransformersProfiler(steps="2-3", every=6)
    history = scripts.hugging_face(profiler, WantsALoss(), report_to="tensorboard", **options).state.log_history
    (file,) = Path().rglob("events.*")
    points = events.EventAccumulator(str(file)).Reload().Scalars("train/gpuprof/backward_flops")
    assert [(point.step, point.value) for point in points] == [(step, scripts.MATMUL) for step in (2, 5, 8, 11, 14, 16)]
    assert history[:-1] == scripts.hugging_face(**options).state.log_history[:-1]
    assert history[-1]["gpuprof/backward_flops"] == scripts.MATMUL
