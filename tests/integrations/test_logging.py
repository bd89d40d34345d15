"""Figures, trends and findings reach the loop's loggers, and a long run keeps nothing for each step."""

import csv
import gc
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest
import torch
from lightning import Fabric
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from torch import nn

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support import scripts
from tests.support.forks import on_two_ranks, stderr_of
from tests.support.training import BATCH, IN, MLP_BACKWARD, MLP_FORWARD, Task, batches, mlp, trainer

KEY = "gpuprof/findings"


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
    """The records of up to 32 steps wait to be added up, so each count is the lowest in a longer stretch."""
    early, late = range(104, 139), range(404, 439)
    counts, names = {}, {early: set(), late: set()}

    class Counting(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            names[early if batch_idx < early.stop else late].update(entry["name"] for entry in tool.ranges)
            tool.ranges.clear()
            if batch_idx in early or batch_idx in late:
                gc.collect()
                counts[batch_idx] = len(gc.get_objects())

    trainer(GPUProfiler(**options)).fit(Counting(), batches(late.stop))
    assert min(map(counts.get, late)) - min(map(counts.get, early)) < 100  # against 300 steps in between
    assert names[late] <= names[early]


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


class Figures(Logger):
    """A user's own, which takes no text."""

    name = version = "own"

    def __init__(self, experiment=None):
        super().__init__()
        self.experiment, self.rows, self.texts = experiment, [], []

    def log_metrics(self, metrics, step=None):
        assert {type(value) for value in metrics.values()} == {float}
        self.rows.append({name.removeprefix("gpuprof/"): value for name, value in metrics.items()})

    def log_hyperparams(self, params):
        pass


class Texts(Figures):
    def log_text(self, key, text, step=None):
        self.texts.append((key, text, step))


def fit(*loggers, task=None, **options):
    profiler = GPUProfiler(steps="2-3", **options)
    trainer(profiler, logger=list(loggers)).fit(task or Task(), batches(20))
    return profiler.result.to_dict()


def loop(model, backward, after=lambda: None, accumulation=1, count=6, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with profile(model, "2-3", **options) as profiler:
        for index, batch in enumerate(batches(count), 1):
            with profiler.step():
                backward(model(batch).sum())
                if index % accumulation == 0:
                    optimizer.step()
        after()
    return profiler


def under_fabric(*loggers, **options):
    fabric = Fabric(accelerator="cpu", loggers=list(loggers))
    return loop(fabric.setup(mlp()), fabric.backward, **options).result.to_dict()


def under_accelerate(*trackers):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, log_with=list(trackers), project_dir="board")
    accelerator.init_trackers("run")
    loop(accelerator.prepare(mlp()), accelerator.backward, after=lambda: accelerator.end_training())


def under_hugging_face(*callbacks, **options):
    pytest.importorskip("transformers")
    from lightning_gpuprof import TransformersProfiler

    return scripts.hugging_face(*callbacks, TransformersProfiler(steps="2-3"), eval_strategy="no", **options)


def board_texts(key):
    """The step and the text of each entry on the disk."""
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (file,) = Path().rglob("events.*")
    entries = events.EventAccumulator(str(file)).Reload().Tensors(f"{key}/text_summary")
    return [(entry.step, entry.tensor_proto.string_val[0].decode()) for entry in entries]


def test_the_whole_runs_figures_are_the_summarys():
    logger = Figures()
    summary = fit(logger)
    (row,) = logger.rows
    assert row["loss_first"] == summary["loss"]["first"] != row["loss_last"] == summary["loss"]["last"]
    assert (row["loss_finite"], row["steps_per_update"]) == (1, 1)
    assert row["job_samples_per_s"] == row["samples_per_s"] == pytest.approx(BATCH / row["step_time_s"])
    spent = {name: value for name, value in row.items() if name.startswith("spent_")}
    assert spent == {f"spent_{name}_s": value for name, value in summary["history"]["spent_s"].items()}
    assert sum(spent.values()) == pytest.approx(row["wall_s"])


def test_a_window_logs_nothing_that_needs_the_whole_run():
    """The first window comes before any update."""
    logger = Figures()
    under_fabric(logger, every=24, accumulation=8, count=48)
    *windows, whole = logger.rows
    assert (whole["steps_per_update"], whole["update_time_s"]) == (8, pytest.approx(8 * whole["step_time_s"]))
    assert len(windows) == 2
    for row in windows:
        assert row["forward_flops"] == MLP_FORWARD
        assert not [name for name in row if name.startswith(("update", "steps_", "loss", "wall", "spent", "job"))]


def test_two_ranks_log_the_jobs_rate_and_the_bus_bandwidth():
    def backward(loss):
        loss.backward()
        torch.distributed.all_reduce(torch.ones(1024))  # gloo shows a transfer's time only where the loop waits at once
        time.sleep(0.02)  # and only once its thread has closed the range

    def job(rank):
        logger = Texts()
        fabric = Fabric(accelerator="cpu", loggers=logger)
        model = nn.parallel.DistributedDataParallel(fabric.setup(mlp()))
        summary = loop(model, backward, count=12).result.to_dict()
        assert len(logger.rows) == len(logger.texts) == (rank == 0)
        for row in logger.rows:
            (reduced,) = [each for each in summary["collectives"] if each["name"] == "all_reduce"]
            assert row.get("all_reduce_bus_gb_per_s") == reduced["bus_gb_per_s"]
            assert row["job_samples_per_s"] == summary["job"]["samples_per_s"] > row["samples_per_s"]

    assert on_two_ranks(job) == [0, 0], stderr_of(0)


@pytest.mark.parametrize(
    ("train", "step"),
    [
        pytest.param(lambda: fit(CSVLogger("csv"), TensorBoardLogger("board"), every=10), 20, id="lightning"),
        pytest.param(lambda: under_fabric(CSVLogger("csv"), TensorBoardLogger("board"), every=3), 6, id="fabric"),
        pytest.param(lambda: under_accelerate("tensorboard"), 6, id="accelerate"),
        pytest.param(lambda: under_hugging_face(report_to="tensorboard"), 16, id="hugging-face"),
    ],
)
def test_tensorboard_gets_the_findings_once(train, step):
    pytest.importorskip("tensorboard")
    train()
    ((logged_at, text),) = board_texts(KEY)
    assert logged_at == step
    assert text.startswith("## Findings\n\n- ")
    assert not any("findings" in file.read_text().lower() for file in Path().rglob("*.csv"))


def test_another_stages_findings_have_its_prefix():
    logger = Texts()
    trainer(GPUProfiler(steps=2, stages=["test"]), logger=logger).test(Task(), batches(4))
    assert [key for key, _, _ in logger.texts] == ["gpuprof/test/findings"]


def test_after_an_error_the_findings_come_before_lightning_finalises_its_loggers():
    class Failing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 6:
                raise KeyError("the user's")

    class Closing(Texts):
        def finalize(self, status):
            self.at_close = status, len(self.rows), len(self.texts)

    logger = Closing()
    with pytest.raises(KeyError, match="the user's"):
        fit(logger, task=Failing())
    assert logger.at_close == ("failed", 1, 1)


def test_the_text_has_every_finding_and_note_and_a_layers_name_stays_text():
    name, logger = "*a*<b>[c](d)", Texts()
    net = nn.Sequential()
    net.add_module(name, nn.BatchNorm1d(IN).requires_grad_(False))  # frozen, while its statistics move
    findings = fit(logger, task=Task(net.append(mlp())))["findings"]
    ((_, text, _),) = logger.texts
    blocks = pytest.importorskip("markdown_it").MarkdownIt().parse(text)
    pieces = [piece for block in blocks for piece in block.children or ()]
    assert {piece.type for piece in pieces} == {"text"}
    shown = "".join(piece.content for piece in pieces)
    assert {finding["level"] for finding in findings} == {"advice", "note"}
    assert all(finding["message"] in shown for finding in findings)
    assert f"Layer: net.{name}" in shown
    assert "No findings" not in shown


def test_a_run_with_no_findings_says_so(monkeypatch):
    monkeypatch.setattr("lightning_gpuprof.analysis.totals.summary.findings_for", lambda *_: [])
    logger = Texts()
    fit(logger)
    assert logger.texts[0][1].startswith("## Findings\n\n- No findings in this run.\n")


def test_each_kind_of_text_method_gets_its_own_arguments():
    got = {}

    class Writer:
        def add_text(self, tag, text_string, global_step=None):
            got["writer"] = tag, text_string, global_step

    class CometExperiment:
        def log_text(self, text, step=None, metadata=None):
            got["comet"] = metadata["name"], text, step

    class MlflowClient:
        def log_text(self, run_id, text, artifact_file):
            got["mlflow"] = artifact_file, text, run_id

    class WithARun(Figures):
        run_id = "the run"

    class Table(Figures):
        def log_text(self, key, columns=None, data=None, dataframe=None, step=None):
            ((cell,),) = data
            got["table"] = key, cell, step

    class OtherNames(Figures):
        def log_text(self, title, body, *, step):
            got["other names"] = title, body, step

    class OfSamples(Figures):
        def log_text(self, prompts, answers, scores):
            got["samples"] = prompts

    usual = Texts()
    backends = Figures(Writer()), Figures(CometExperiment()), WithARun(MlflowClient()), Figures(object())
    fit(usual, *backends, Table(), OtherNames(), OfSamples())
    ((_, text, _),) = usual.texts
    assert usual.texts == [(KEY, text, 20)]
    assert got.pop("mlflow") == (f"{KEY}.md", text, "the run")
    assert got == dict.fromkeys(("writer", "comet", "table", "other names"), (KEY, text, 20))


@pytest.fixture
def wandb(monkeypatch):
    """As the real one, it ends a row, and so advances its step, with each log that commits."""

    class Run:
        __module__ = "wandb.sdk.wandb_run"

        def __init__(self):
            self.rows = [{}]

        def log(self, data, step=None, commit=True):
            self.rows[-1].update(data)
            self.rows += [{}] if commit else []

    module = ModuleType("wandb")
    module.run, module.Table = Run(), lambda columns, data: data
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


@pytest.fixture
def mlflow(monkeypatch):
    module = ModuleType("mlflow")
    module.run, module.files = type("ActiveRun", (), {"__module__": "mlflow.tracking.fluent"})(), {}
    module.active_run = lambda: module.run
    module.log_text = lambda text, artifact_file: module.files.update({artifact_file: text})
    monkeypatch.setitem(sys.modules, "mlflow", module)
    return module


def tracker(kind, name, backend, log):
    base = pytest.importorskip("accelerate.tracking").GeneralTracker
    members = {"name": name, "requires_logging_directory": False, "tracker": backend, "log": staticmethod(log)}
    return type(kind, (base,), members)()


def callback(log, **attributes):
    def on_log(self, args, state, control, logs, **kwargs):
        if "gpuprof/forward_flops" in logs:
            assert KEY not in logs
            log(logs)

    return type("Callback", (pytest.importorskip("transformers").TrainerCallback,), {"on_log": on_log, **attributes})()


@pytest.mark.parametrize("kind", ["lightning", "accelerate", "hugging-face"])
def test_the_findings_take_no_step_of_their_own_in_wandb(kind, wandb):
    run = wandb.run
    if kind == "lightning":
        logger = Texts(run)  # the real one's `log_text` commits
        logger.log_metrics = run.log
        fit(logger)
    elif kind == "accelerate":
        under_accelerate(tracker("WandBTracker", "wandb", run, run.log))
    else:
        under_hugging_face(callback(run.log, _wandb=wandb))
    committed, pending = run.rows
    assert committed[KEY][0][0].startswith("## Findings")
    assert "gpuprof/forward_flops" in committed
    assert pending == {}


@pytest.mark.parametrize("kind", ["accelerate", "hugging-face"])
def test_mlflows_active_run_gets_the_findings_as_a_file(kind, mlflow):
    figures = []
    if kind == "accelerate":
        under_accelerate(tracker("MLflowTracker", "mlflow", mlflow.run, lambda values, step: figures.append(values)))
    else:
        under_hugging_face(callback(figures.append, _ml_flow=mlflow))
    assert mlflow.files[f"{KEY}.md"].startswith("## Findings")
    assert len(figures) == 1


def test_an_mlflow_run_that_has_ended_gets_nothing_which_would_start_another(mlflow):
    figures, ended, mlflow.run = [], mlflow.run, None
    under_accelerate(tracker("MLflowTracker", "mlflow", ended, lambda values, step: figures.append(values)))
    assert (figures, mlflow.files) == ([], {})


@pytest.mark.parametrize("train", [fit, under_fabric])
def test_a_logger_that_fails_is_named_once_and_costs_the_others_nothing(train):
    class Offline(Figures):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError

    class BadText(Figures):
        def log_text(self, key, text):
            raise ValueError

    bad_text, sound = BadText(), Texts()
    with pytest.warns(ProfilerWarning) as caught:
        summary = train(Offline(), bad_text, sound, every=10, **({} if train is fit else {"count": 20}))
    first, second = (str(each.message) for each in caught if each.category is ProfilerWarning)
    assert "sent to Offline in this run: it failed with ConnectionError()" in first
    assert "sent to BadText" in second
    assert summary["steps"] == [2, 3, 12, 13]
    assert len(sound.rows) == 3
    assert len(sound.texts) == 1
    assert bad_text.rows == sound.rows
