"""Options, step selections and the environment variable."""

import pickle

import lightning
import pytest
import pytorch_lightning
from hypothesis import given
from hypothesis import strategies as st

from lightning_gpuprof import GPUProfiler, load, profile
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.selection import Selection, parse_ranges
from tests.support.training import Task, batches, mlp, trainer

VARIABLE = "LIGHTNING_GPUPROF"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"step": 3}, ["step=3", "Did you mean 'steps'", "every"]),
        ({"timer": "kernel"}, ["'kernel'", "Did you mean 'kernels'", "events"]),
        ({"stages": "train"}, ["'train'", "fit, validate"]),
        ({"stages": []}, ["stages=[]"]),
        ({"steps": "12-10"}, ["'12-10'", "backwards"]),
        ({"steps": "10:12"}, ["'10:12'", "'-', not ':'"]),
        ({"steps": -1}, ["-1", "10-12"]),
        ({"steps": []}, ["selects nothing"]),
        ({"steps": True}, ["True"]),
        ({"steps": 1.5}, ["1.5"]),
        ({"steps": "10-20", "every": 5}, ["every=5", "every=11"]),
        ({"every": 0}, ["every=0", "1 or more"]),
        ({"enabled": "maybe"}, ["'maybe'", "true or false"]),
        ({"peak_tflops": 989e12}, ["TFLOP/s"]),
        ({"ranks": "first"}, ["ranks='first'"]),
        ({"dirpath": "s3://bucket/x"}, ["local folder"]),
        ({"dirpath": f"{__file__}/below"}, ["is a file"]),
    ],
)
@pytest.mark.parametrize("build", [GPUProfiler, lambda **options: profile(mlp(), **options)])
def test_a_wrong_option_names_the_value_and_the_fix(build, options, words):
    with pytest.raises(ValueError) as caught:
        build(**options)
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_gpu_timer_on_a_cpu_fails_before_training():
    run = trainer(GPUProfiler(timer="kernels"))
    with pytest.raises(ValueError, match="needs a CUDA or ROCm GPU"):
        run.fit(Task(), batches())
    assert run.global_step == 0


spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 5)), min_size=1, max_size=4)


@given(spans, st.none() | st.integers(1, 40), st.sampled_from(["-", " - ", "\N{EN DASH}"]))
def test_a_selection_holds_exactly_the_steps_written(parts, every, dash):
    text = ", ".join(f"{first:03}{dash}{first + extra}" for first, extra in parts)
    once = {step for first, extra in parts for step in range(first, first + extra + 1)}
    expected = {step + shift for step in once for shift in (range(0, 200, every) if every else [0])}
    assert parse_ranges("steps", text) == parse_ranges("steps", sorted(once))
    selection = Selection(parse_ranges("steps", text), every)
    for step in range(120):
        assert selection.next_from(step) == min((it for it in expected if it >= step), default=None)


@given(
    st.sampled_from(sorted(vars(Options()))), st.text(max_size=12) | st.floats() | st.lists(st.integers() | st.none())
)
def test_any_value_is_taken_or_refused_with_our_error(key, value):
    try:
        options = Options().updated({key: value})
    except InputError as error:
        assert key in str(error)
    else:
        assert isinstance(options, Options)


def from_variable(text, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    return Options().with_environment()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\xef\xbb\xbfsteps: 10 - 12\r\nevery: 100\r\n", {"steps": ((10, 12),), "every": 100}),
        ("steps: 010\n".encode("utf-16"), {"steps": ((10, 10),)}),
        (b"# off for now\nenabled: off\n", {"enabled": False}),
        (b'enabled: "false"\nsteps: [1, 2]\nevery:\n', {"enabled": False, "steps": ((1, 2),)}),
        (b"steps: 10-12,500-502\nname: no\n", {"steps": ((10, 12), (500, 502)), "name": "no"}),
        (b"stages:\n  - fit\n  - test\npeak_tflops: 9.894e2\n", {"stages": ("fit", "test"), "peak_tflops": 989.4}),
        (b"", {}),
    ],
)
def test_config_files_mean_what_was_meant(content, expected, tmp_path, monkeypatch):
    (tmp_path / "profile.yaml").write_bytes(content)
    assert from_variable("profile.yaml", monkeypatch) == Options(**expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{steps: 10-12,500-502}", '{steps: "10-12,500-502"}'),
        ("{stages: fit,test}", '{stages: "fit,test"}'),
        ("{steps:10}", "steps: 10"),
        ("{steps: 10:12}", "not ':'"),
        ("{steps: 1, steps: 2}", "twice"),
        ("{stpes: 1}", "Did you mean 'steps'"),
        ("{gpuprof: {steps: 1}}", "top level"),
        ("{steps: 1", "not valid YAML"),
        ("missing.yaml", "No such file"),
    ],
)
def test_a_wrong_variable_fails_as_the_trainer_is_built(text, words, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ValueError, match=VARIABLE) as caught:
        trainer()
    assert words in str(caught.value)


def ours(run):
    return [callback for callback in run.callbacks if isinstance(callback, GPUProfiler)]


@pytest.mark.parametrize("cls", [lightning.Trainer, pytorch_lightning.Trainer])
@pytest.mark.parametrize(
    ("text", "count"), [("1", 1), ("true", 1), ("0", 0), ("off", 0), ("", 0), ("{enabled: no}", 0)]
)
def test_the_variable_adds_a_profiler(cls, text, count, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    assert len(ours(trainer(cls=cls))) == count


def test_the_variable_switches_on_and_overrides_the_scripts_own(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "{steps: 2-3}")
    own = GPUProfiler(steps=9, enabled=False, dirpath="mine", name="kept")
    run = trainer(own)
    run.fit(Task(), batches(5))
    assert ours(run) == [own]
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
    assert (own.result.to_dict()["steps"], own.result.to_dict()["name"]) == ([2, 3], "kept")


def test_a_reused_list_of_callbacks_gives_one_profiler(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "{steps: 2, dirpath: out}")
    shared = [lightning.Callback()]
    for _ in range(3):
        run = lightning.Trainer(callbacks=shared, accelerator="cpu", max_epochs=1, barebones=True)
        run.fit(Task(), batches(4))
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert load("out").to_dict()["steps"] == [2]


def test_zero_switches_off_everywhere(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "0")
    trainer(GPUProfiler(steps=1)).fit(Task(), batches(3))
    model = mlp()
    with profile(model, steps=0) as prof, prof.step():
        model(next(iter(batches())))
    assert (prof.result, list(tmp_path.iterdir())) == (None, [])


class Pickling(Task):
    def training_step(self, batch, batch_idx):
        self.pickled = pickle.dumps(ours(self.trainer))
        return super().training_step(batch, batch_idx)


def test_the_callback_pickles_in_mid_step_and_keeps_out_of_checkpoints():
    trainer(profiler := GPUProfiler(steps=1)).fit(task := Pickling(), batches(2))
    assert pickle.loads(task.pickled)[0].result.to_dict()["steps"] == [1]
    assert profiler.state_dict() == {}
