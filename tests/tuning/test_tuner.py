"""What ``tune`` makes of trials whose times and losses are given."""

import math
import random

import pytest

from lightning_gpuprof import profile
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.launcher.run_status import SHARDS_ITS_STREAM
from lightning_gpuprof.reports.tuning import sentence
from lightning_gpuprof.schema.records import Cycle
from lightning_gpuprof.schema.trial import Failure, Measurement, Proposal, Restart
from lightning_gpuprof.tuning import verdicts
from lightning_gpuprof.tuning.trials import TrialOutcome, Trials
from lightning_gpuprof.tuning.tuner import tune
from tests.support.forked_trials import Quiet
from tests.support.scripts import Regression, samples

STEPS, START_S = 60, 5.0


def trial(step_s=0.1, one_off_s=0.0, flags=(), **fields):
    times = step_s if isinstance(step_s, list) else [step_s] * STEPS
    fields = {
        "world_size": 1,
        "steps": STEPS,
        "total_steps": None,
        "cycles": [Cycle(step, 1, round(time_s * 1e9)) for step, time_s in enumerate(times)],
        "losses": [2.0] * STEPS,
        "samples_per_update": 8,
        "sample_keys": list(range(100)),
        "reads_a_stream": False,
        "peak_bytes": 1000,
    } | fields
    return TrialOutcome([Measurement(**fields)], wall_s=START_S + one_off_s + sum(times), flags=set(flags))


@pytest.fixture(scope="module")
def saved_profile(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("profile"), Regression()
    with profile(model, steps=1, dirpath=folder) as profiler:
        for batch in samples().split(4):
            with profiler.step():
                model(batch).sum().backward()
    return folder


@pytest.fixture
def tuned(saved_profile):
    """`outcomes` has those of each set of changes, in turn; the last one repeats."""

    def run(outcomes, proposals=None, only=(), total_steps=None):
        names = dict.fromkeys(name for changes in outcomes for name in changes.split())
        proposals = proposals or [Proposal(id=name, edit=f"Do {name}.", sources=["train.py:3"]) for name in names]

        class Given(Trials):
            def run(self, label, request, extra_patience_s=0):
                self.progress.finished(label, "")
                run.patience_s[" ".join(change.id for change in request.changes)] = extra_patience_s
                if request.proposes:
                    return TrialOutcome(
                        trial(proposals=proposals, total_steps=total_steps).ranks, profile=saved_profile
                    )
                coming = ({"": [trial()]} | outcomes)[" ".join(change.id for change in request.changes)]
                outcome = coming.pop(0) if len(coming) > 1 else coming[0]
                outcome.flags |= {change.id for change in request.changes if change.id != "unreached"}
                return outcome

        run.patience_s = {}
        with Given([], Quiet()) as trials:
            tuning = tune(trials, None, only)
        run.lines = trials.progress.lines
        return tuning

    return run


def verdicts_of(tuning):
    return {change.id: change.verdict for change in tuning.trials}


def test_the_speed_up_is_that_of_the_kept_changes_together(tuned):
    tuning = tuned(
        {
            "workers": [trial(0.05)],
            "bf16": [trial(0.08)],
            "tf32": [trial(0.098)],
            "compile": [TrialOutcome(failure=Failure("it ran out of memory: no room"))],
            "unreached": [trial(0.01)],
            "workers bf16": [trial(0.025, peak_bytes=700)],
        }
    )
    assert list(verdicts_of(tuning).values()) == ["kept", "kept", "no-gain", "failed", "failed"]
    assert [change.speedup for change in tuning.trials] == pytest.approx([2, 1.25, 100 / 98, None, None])
    assert (tuning.speedup, tuning.tuned_peak_bytes) == (pytest.approx(4), 700)
    assert tuning.trials[3].reason == "It ran out of memory: no room"
    assert (tuning.trials[0].edit, tuning.trials[0].source) == ("Do workers.", "train.py:3")
    assert "There will be 9 trials of 60 steps" in tuned.lines[2] and tuned.lines[-1].startswith("trial 9 of 9")


def test_a_gain_must_beat_the_baselines_own_spread(tuned):
    tuning = tuned({"": [trial(0.1), trial(0.12), trial(0.11)], "bf16": [trial(0.09)]})
    assert tuning.noise == pytest.approx(1.5 * 0.2) and tuning.step_time_s == pytest.approx(0.11)
    assert verdicts_of(tuning) == {"bf16": "no-gain"} and tuning.speedup == 1


def test_batches_of_different_sizes_are_no_noise():
    times = [0.05 * (1 + step // 20) for step in range(STEPS)]
    assert verdicts.noise_of([trial(times)] * 3, gpu=True) == 0.03


def test_a_lucky_time_is_not_kept(tuned):
    tuning = tuned({"bf16": [trial(0.08), trial(0.1)]})
    assert verdicts_of(tuning) == {"bf16": "no-gain"} and tuning.speedup == 1 and tuning.tuned_step_time_s is None


def test_changes_that_fail_together_are_added_one_by_one(tuned):
    clash = [TrialOutcome(failure=Failure("it failed with RuntimeError: no clipping"))]
    alone = {"workers": [trial(0.09)], "bf16": [trial(0.05)], "fused": [trial(0.08)]}
    tuning = tuned(alone | {"workers bf16 fused": clash, "bf16 fused": clash, "workers bf16": [trial(0.04)]})
    assert verdicts_of(tuning) == {"workers": "kept", "bf16": "kept", "fused": "failed"}
    assert "beside bf16: it failed with RuntimeError: no clipping" in tuning.trials[2].reason
    assert tuning.speedup == pytest.approx(2.5)


def test_workers_that_start_in_each_epoch_are_no_one_off_cost(tuned):
    restarting = trial(0.02, one_off_s=15, restart=Restart(epoch_steps=150, time_s=15, in_cycles_s=0))
    [workers] = tuned({"workers": [restarting]}, [Proposal(id="workers", workers=4)]).trials
    assert workers.step_time_s == pytest.approx(0.02 + 15 / 150) and workers.one_off_s is None
    assert workers.verdict == "no-gain" and "15.0 s to start in each epoch of 150 steps" in workers.reason


def test_a_one_off_cost_pays_back(tuned):
    tuning = tuned({"compile": [trial(0.075, one_off_s=30.01)]}, total_steps=500)
    assert tuning.trials[0].one_off_s == pytest.approx(30.01)
    assert tuning.trials[0].pays_back_at_step == math.ceil(30.01 / (0.1 - 0.075))
    assert "500 steps, too few for compile" in tuning.notes[0]


def test_a_trial_may_wait_for_the_one_off_costs_of_all_its_changes(tuned):
    proposals = [Proposal(id="cudnn-benchmark", extra_patience_s=300), Proposal(id="compile", extra_patience_s=1800)]
    tuned({name: [trial(0.05)] for name in ("cudnn-benchmark", "compile", "cudnn-benchmark compile")}, proposals)
    assert tuned.patience_s == {"": 0, "cudnn-benchmark": 300, "compile": 1800, "cudnn-benchmark compile": 2100}


@pytest.mark.parametrize(("only", "tried"), [((), []), (("tf32", "bf16"), ["bf16"])])
def test_only_overrules_a_doubt_and_no_obstacle(tuned, only, tried):
    proposals = [Proposal(id="tf32", obstacle="No GPU."), Proposal(id="bf16", doubt="Little to gain.")]
    tuning = tuned({"bf16": [trial()]}, proposals, only)
    assert list(verdicts_of(tuning)) == tried and tuning.speedup == 1
    assert [change.reason for change in tuning.not_tried] == ["No GPU.", "Little to gain."][: 2 - len(tried)]


def test_a_trial_without_steady_steps_is_refused(tuned):
    with pytest.raises(InputError, match="60 steps is too short"):
        tuned({"": [trial(cycles=[])], "bf16": [trial()]})


def falling(seed=0, scatter=0.3, floor=0.5, rate=0.05):
    noise = random.Random(seed)
    return [(floor + 2 * math.exp(-rate * step)) * noise.lognormvariate(0, scatter) for step in range(STEPS)]


def difference(outcome, adds_workers=False, **baseline):
    return verdicts.how_training_differs(outcome, [trial(**baseline)] * 3, adds_workers)


def test_rounding_and_other_batches_change_no_training():
    rounded = [loss * 1.01 for loss in falling()]
    for losses in (rounded, *map(falling, range(1, 100))):
        assert difference(trial(losses=losses), losses=falling()) == ""


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (falling(rate=0), "the loss is"),
        (falling(floor=0.6), "the loss is"),  # the same batches show a small difference
        ([loss * 10 ** (step % 2) for step, loss in enumerate(falling())], "Over steps 0 to 19"),
        ([*falling()[:-1], math.inf], "is inf at step 59"),
        ([1.0, math.nan], "is nan at step 1"),
    ],
)
def test_a_loss_that_departs(losses, message):
    assert message in difference(trial(losses=losses), losses=falling())


def test_steps_in_which_the_scripts_own_loss_is_not_finite_are_passed_over():
    losses = [math.nan, None, *falling()[2:]]
    assert difference(trial(losses=losses), losses=losses) == ""


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (trial(reads_a_stream=True), "not sharded"),
        (trial(reads_a_stream=True, flags=[SHARDS_ITS_STREAM], sample_keys=[*range(50)] * 2), "50% of the samples"),
        (trial(samples_per_update=4), "4 samples, against 8"),
        (trial(steps=10), "ended after 10 steps"),
    ],
)
def test_other_samples_change_the_training(outcome, message):
    assert message in difference(outcome, adds_workers=True)


@pytest.mark.parametrize(
    ("slowest_s", "change_s", "reason"),
    [
        (0.17, 0.16, "The machine was too noisy to tell."),
        (0.17, 0.3, "It is slower."),
        (0.11, 0.105, "It differs by less than the noise."),
    ],
)
def test_much_noise_is_no_evidence_that_a_change_does_nothing(tuned, slowest_s, change_s, reason):
    tuning = tuned({"": [trial(0.1), trial(slowest_s), trial(0.1)], "bf16": [trial(change_s)]})
    assert tuning.noise == pytest.approx(1.5 * (slowest_s / 0.1 - 1))
    assert tuning.trials[0].reason == reason
    assert ("too noisy to tell" in sentence(tuning)) is (slowest_s == 0.17)
