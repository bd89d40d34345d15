"""Step time and data wait against a stopwatch, on a clock that moves only when the test says so."""

import contextlib
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, profile
from tests.support.training import BATCH, IN, Task, finding_ids, mlp, trainer
from tests.support.watching import watched

MS = 1_000_000
PAUSE_MS = 5000  # what a recorded step, a compilation or an evaluation takes


class Clock:
    def __init__(self):
        self.now_ns = self.waited_ns = 0

    def work(self, ms):
        self.now_ns += int(ms * MS)

    def step(self, ms):
        self.work(PAUSE_MS if torch.autograd._profiler_enabled() else ms)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("time.perf_counter_ns", lambda: clock.now_ns)
    return clock


class Workers:
    """torch's own scheme: batches go to the workers in turn, and each one that is taken lets another be asked for."""

    def __init__(self, clock, batch_ms, workers, prefetch):
        self.clock, self.batch_ms, self.workers, self.depth = clock, batch_ms, workers, workers * prefetch
        self.started, self.ready, self.taken = clock.now_ns, [], []

    def wait_for_next(self):
        clock, index = self.clock, len(self.taken)
        begins = clock.now_ns
        if self.workers:
            asked = self.taken[index - self.depth] if index >= self.depth else self.started
            begins = max(asked, self.ready[index - self.workers] if index >= self.workers else 0)
        self.ready.append(begins + int(self.batch_ms(index) * MS))
        wait = max(0, self.ready[-1] - clock.now_ns)
        clock.now_ns += wait
        clock.waited_ns += wait
        self.taken.append(clock.now_ns)


class Loader(DataLoader):
    """A real DataLoader that says it has workers, and waits as it would for them."""

    def __init__(self, clock, steps, batch_ms, workers=0, prefetch=2):
        super().__init__(torch.ones(steps * BATCH, IN), BATCH, collate_fn=self.collate)
        self.scheme = (clock, batch_ms if callable(batch_ms) else lambda _: batch_ms, workers, prefetch)

    def __iter__(self):
        self.running = Workers(*self.scheme)
        iterator = super().__iter__()
        iterator._num_workers, iterator._prefetch_factor = self.scheme[2:]
        return iterator

    def collate(self, rows):
        self.running.wait_for_next()
        return torch.stack(rows)


def stopwatch(loader, step_ms):
    """Seconds for each step and for each wait, over a long run with no profiler."""
    clock, steps = Clock(), 8400
    workers = Workers(clock, *loader.scheme[1:])
    for index in range(steps):
        workers.wait_for_next()
        clock.work(step_ms(index))
    return clock.now_ns / steps / 1e9, clock.waited_ns / steps / 1e9


def plain_loop(clock, batches, step_ms, accumulation=1, each_step=lambda index: None, **options):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, **options) as prof:
        for index, batch in enumerate(batches):
            with prof.step():
                clock.step(step_ms(index))
                model(batch).sum().backward()
                if (index + 1) % accumulation == 0:
                    optimizer.step()
            each_step(index)
    return prof.result.to_dict()


def lightning_fit(clock, loader, step_ms, accumulation=1):
    class Paced(Task):
        def training_step(self, batch, batch_idx):
            clock.step(step_ms(batch_idx))
            return super().training_step(batch, batch_idx)

    profiler = GPUProfiler()
    trainer(profiler, accumulate_grad_batches=accumulation, limit_val_batches=0).fit(Paced(), loader)
    return profiler.result.to_dict()


def transformers_train(clock, loader, step_ms, accumulation=1):
    transformers = pytest.importorskip("transformers")
    from lightning_gpuprof import TransformersProfiler

    indices = itertools.count()

    class Paced(transformers.Trainer):
        def get_train_dataloader(self):
            return loader

        def _prepare_inputs(self, inputs):
            return inputs

        def _get_num_items_in_batch(self, *_):
            return None

        def floating_point_ops(self, inputs):
            return 0

        def compute_loss(self, model, inputs, **_):
            clock.step(step_ms(next(indices)))
            return model(inputs).sum()

    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=1,
        gradient_accumulation_steps=accumulation,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    profiler = TransformersProfiler()
    Paced(mlp(), arguments, train_dataset=loader.dataset, callbacks=[profiler]).train()
    return profiler.result.to_dict()


def assert_agrees(summary, expected):
    step_s, wait_s = expected
    assert summary["step_time_s"] == pytest.approx(step_s, rel=0.15)
    assert summary["data_wait_s"] == pytest.approx(wait_s, rel=0.15, abs=0.02 * step_s)
    assert summary["samples_per_s"] == pytest.approx(BATCH / summary["step_time_s"])


@pytest.mark.parametrize("prefetch", [1, 2, 5])
@pytest.mark.parametrize("workers", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("step_ms", [1, 50, 80, 200])
def test_workers_that_give_a_batch_every_100_ms(clock, workers, prefetch, step_ms):
    loader = Loader(clock, 60 + 12 * workers * prefetch, 100 * workers, workers, prefetch)
    summary = plain_loop(clock, loader, lambda _: step_ms)
    assert_agrees(summary, stopwatch(loader, lambda _: step_ms))
    assert "short-run" not in finding_ids(summary)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("integration", [plain_loop, lightning_fit, transformers_train])
def test_four_workers_that_cannot_keep_up_in_every_integration(clock, integration, accumulation):
    summary = integration(clock, Loader(clock, 72, 600, workers=4), lambda _: 1, accumulation)
    assert_agrees(summary, (0.150, 0.149))
    assert "input-bound" in finding_ids(summary)


def test_our_own_pause_does_not_hide_the_wait(clock):
    assert_agrees(lightning_fit(clock, Loader(clock, 30, 100, workers=1), lambda _: 10), (0.100, 0.090))


@pytest.mark.parametrize("period", [4, 7, 10, 25, 50])
@pytest.mark.parametrize("where", ["loader", "worker", "step"])
def test_periodic_stalls(clock, period, where):
    def stalling(index):
        return 10 + (1000 if index % period == 3 else 0)

    step_ms = stalling if where == "step" else lambda _: 10
    loader = Loader(clock, 160, 1 if where == "step" else stalling, workers=2 if where == "worker" else 0)
    assert_agrees(plain_loop(clock, loader, step_ms), stopwatch(loader, step_ms))


def test_warm_up_and_recompilation_are_left_out(clock):
    def slow_backend(graph, _):
        clock.work(PAUSE_MS)
        return graph

    torch.compiler.reset()
    scaled = torch.compile(lambda x, name: x * len(name), backend=slow_backend)
    names = {index: "n" * index for index in (6, 8, 15, 22, 30)}

    def recompiling(index):
        with contextlib.suppress(KeyError):
            scaled(torch.ones(1), names[index])

    loader = Loader(clock, 60, 0)
    summary = plain_loop(clock, loader, lambda index: 300 if index < 5 else 2, each_step=recompiling)
    assert summary["step_time_s"] == pytest.approx(0.002)


def test_an_evaluation_between_plain_steps_is_no_part_of_them(clock):
    def evaluating(index):
        if index == 30:
            list(Loader(clock, 5, PAUSE_MS))

    assert_agrees(plain_loop(clock, Loader(clock, 60, 5), lambda _: 10, each_step=evaluating), (0.015, 0.005))


@pytest.mark.parametrize("period", [1, 25, 70])
@pytest.mark.parametrize("source", ["loader", "list"])
def test_an_evaluation_that_only_the_models_mode_shows(clock, source, period):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    batches = Loader(clock, 80, 5) if source == "loader" else [torch.ones(BATCH, IN)] * 80
    with profile(model) as prof:
        for index, batch in enumerate(batches):
            with prof.step():
                model.train()
                clock.step(10)
                model.eval()  # inside a step, it is part of the step
                clock.work(2)
                model.train()(batch).sum().backward()
                optimizer.step()
            if index % period == 0:
                model.eval()(batch)
                clock.work(PAUSE_MS)
                if source == "loader":
                    model.train()
    wait_s = 0.005 if source == "loader" else 0
    assert_agrees(prof.result.to_dict(), (0.012 + wait_s, wait_s))


def test_batches_from_no_loader_are_waited_for_between_the_steps(clock):
    def batches():
        for _ in range(40):
            clock.work(30)
            yield torch.ones(BATCH, IN)

    summary = plain_loop(clock, batches(), lambda _: 10)
    assert_agrees(summary, (0.040, 0.030))
    assert "data-wait-inferred" in finding_ids(summary)


def unedited_loop(clock, source, each_step=lambda model, index: None, afterwards=lambda model: None, **options):
    """40 steps, each with 30 ms of waiting and 10 ms of work."""

    def generated():
        while True:
            clock.work(30)
            yield torch.ones(BATCH, IN)

    batches = Loader(clock, 100, 30) if source == "loader" else generated()
    model = mlp()
    with watched(**options) as loop:
        optimizer = torch.optim.SGD(model.parameters())
        for index, batch in enumerate(itertools.islice(batches, 40)):
            loss = model(batch).sum()
            clock.step(10)
            loss.backward()
            optimizer.step()
            each_step(model, index)
        afterwards(model)
    return loop.result.to_dict()


def evaluate_slowly(clock, model):
    with torch.no_grad():
        model.eval()(torch.ones(BATCH, IN))
    clock.work(PAUSE_MS)
    model.train()


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("tail_ms", [0, PAUSE_MS])
@pytest.mark.parametrize("source", ["loader", "generator"])
def test_what_an_unedited_script_does_after_its_loop_is_no_step(clock, source, tail_ms, saves):
    def afterwards(model):
        clock.work(tail_ms)
        if saves:
            torch.save(model.state_dict(), "weights.pt")

    summary = unedited_loop(clock, source, afterwards=afterwards)
    assert (summary["step_time_s"], summary["data_wait_s"]) == pytest.approx((0.040, 0.030))


@pytest.mark.parametrize(("steps", "is_noted"), [("36-38", False), ("37-39", True), ("38-45", True)])
def test_a_recorded_step_that_lasts_until_the_script_ends_is_noted(clock, steps, is_noted):
    summary = unedited_loop(clock, "generator", afterwards=lambda _: clock.work(PAUSE_MS), steps=steps)
    assert ("open-ended-step" in finding_ids(summary)) == is_noted


@pytest.mark.parametrize(
    ("source", "advice"),
    [("loader", "Raise the DataLoader's num_workers"), ("generator", "Load the batches ahead in a DataLoader")],
)
def test_advice_on_input_fits_where_the_batches_come_from(clock, source, advice):
    messages = {finding["id"]: finding["message"] for finding in unedited_loop(clock, source)["findings"]}
    assert advice in messages["input-bound"]


@pytest.mark.parametrize("period", [2, 5, 25])
@pytest.mark.parametrize("source", ["loader", "generator"])
def test_evaluations_take_no_wait_from_an_unedited_loop(clock, source, period):
    def each_step(model, index):
        if (index + 1) % period == 0:
            evaluate_slowly(clock, model)

    summary = unedited_loop(clock, source, each_step)
    assert (summary["step_time_s"], summary["data_wait_s"]) == pytest.approx((0.040, 0.030))


def test_a_wait_that_evaluation_always_hides_is_unknown(clock):
    summary = unedited_loop(clock, "generator", lambda model, _: evaluate_slowly(clock, model))
    assert (summary["step_time_s"], summary["data_wait_s"]) == (pytest.approx(0.010), None)
    assert "data-wait-inferred" in finding_ids(summary)


def test_a_late_window_is_timed_before_it(clock):
    loader = Loader(clock, 303, 400, workers=4)
    assert_agrees(plain_loop(clock, loader, lambda _: 1, steps="300-302"), (0.100, 0.099))


def test_a_short_run_says_so(clock):
    summary = plain_loop(clock, Loader(clock, 16, 5), lambda _: 10)
    assert_agrees(summary, (0.015, 0.005))
    assert "short-run" in finding_ids(summary)


def test_steps_that_all_lived_off_prefetched_batches_give_no_step_time(clock):
    summary = plain_loop(clock, Loader(clock, 12, 600, workers=8), lambda index: 1 if index else PAUSE_MS, steps=2)
    assert (summary["step_time_s"], summary["data_wait_s"]) == (None, None)
    assert "short-run" in finding_ids(summary)
