"""Patches of a Trainer's methods leave the user's classes to resolve and pickle as they do without us."""

import contextlib

import pytest

from lightning_gpuprof.torch_internals import trainers


class Trainer:
    def training_step(self):
        return ["trainer"]

    def start(self, action_name):
        return None

    def stop(self, action_name):
        return None

    @contextlib.contextmanager
    def profile(self, action_name):
        yield


class Inheriting(Trainer):
    pass


class Mixin(Trainer):
    def training_step(self):
        return ["mixin", *super().training_step()]


class Mixed(Inheriting, Mixin):
    pass


def watching(trainer):
    unpicklable = (name for name in ["ours"])
    return trainers.method_wrapped(trainer, "training_step", lambda method, self: [next(unpicklable), *method(self)])


@pytest.mark.parametrize("kind", [Inheriting, Mixed])
def test_a_mixin_keeps_its_place(kind):
    trainer, expected, methods = kind(), kind().training_step(), dict(vars(Trainer))
    with watching(trainer):
        assert trainer.training_step() == ["ours", *expected]
        assert Mixed().training_step() == ["mixin", "trainer"]
    assert dict(vars(Trainer)) == methods


def test_a_subclass_of_lightnings_profiler_gets_no_methods():
    profiler, names, seen = Inheriting(), set(vars(Inheriting)), []
    with trainers.lightning_actions_seen(profiler, seen.append, seen.append):
        profiler.start("first")
        profiler.stop("last")
        assert set(vars(Inheriting)) == names
    assert seen == ["first", "last"]


@pytest.mark.parametrize("overrides", [False, True])
def test_dill_saves_a_scripts_class_without_us(overrides):
    dill = pytest.importorskip("dill")

    class Local(Trainer):
        if overrides:

            def training_step(self):
                return ["local", *super().training_step()]

    trainer, expected = Local(), Local().training_step()
    with watching(trainer):
        saved = dill.dumps(Local)
    assert b"lightning_gpuprof" not in saved
    assert dill.loads(saved)().training_step() == expected
