"""The job's rates and its straggler, from ranks whose times a test chooses."""

import pytest

from lightning_gpuprof import compare, load
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.schema.collectives import Traffic
from lightning_gpuprof.schema.diagnosis import Idle, StallSite
from lightning_gpuprof.schema.records import Cycle, Header, Layer, Load, Model, Step, Work
from tests.support.profiles import GIGA, H100, MS, command

SAMPLES, TOKENS = 8, 800


def on_a_gpu(compute=50, launching=5, pause=0, waiting=2, flops=GIGA, tokens=TOKENS, **fields):
    """A recorded step. Times are in milliseconds."""
    elapsed = compute + launching + pause + waiting
    step = on_a_cpu(compute, 0, waiting, flops, tokens, **fields)
    step.busy_ns, step.elapsed_ns, step.wall_ns = (compute + waiting) * MS, elapsed * MS, (30 + pause) * MS
    step.stalls = [Idle(StallSite("launch"), launching * MS), Idle(StallSite("other"), pause * MS)]
    step.paused_ns = pause * MS
    return step


def on_a_cpu(compute=20, between=8, waiting=2, flops=GIGA, tokens=TOKENS, **fields):
    layers = {"forward": {"net": Work(flops, compute * MS)}}
    if waiting:
        layers["communication"] = {"(communication)": Work(time_ns=waiting * MS)}
    return Step(
        0,
        updates=1,
        samples=SAMPLES,
        tokens=tokens,
        load=Load(SAMPLES, tokens),
        wall_ns=(compute + between + waiting) * MS,
        layers=layers,
        exposed_communication_ns=waiting * MS,
        collectives={"all_reduce": Traffic(1, waiting * MS, 10**8, bus_bytes=10**8)},
        **fields,
    )


def save(*ranks, step_ms=80, data_ms=(), world_size=None, folder="job", tmp_path):
    """Each rank is a step that is recorded three times, or a list of steps."""
    for rank, steps in enumerate(ranks):
        steps = steps if isinstance(steps, list) else 3 * [steps]
        gpu = steps[0].busy_ns is not None
        kind = {"timer": "kernels", "device": H100, "gpu": True} if gpu else {"timer": "cpu"}
        header = Header(2, folder, rank=rank, world_size=world_size or len(ranks), **kind)
        writer = Writer(tmp_path / folder, header)
        writer.write(Model({"net": Layer("Linear")}), *steps)
        wait_ns = (data_ms[rank] if data_ms else 0) * MS
        writer.write(*(Cycle(20 + index, 1, step_ms * MS, wait_ns, load=Load(SAMPLES, TOKENS)) for index in range(30)))
    return tmp_path / folder


@pytest.fixture
def job(tmp_path):
    return lambda *ranks, **options: load(save(*ranks, **options, tmp_path=tmp_path)).to_dict()


def findings(summary):
    return {finding["id"]: finding for finding in summary["findings"]}


@pytest.mark.parametrize(("ranks", "ranks_per_batch", "batches"), [(1, 1, 1), (4, 1, 4), (4, 2, 2)])
def test_rates_count_each_batch_once(job, ranks, ranks_per_batch, batches):
    figures = job(*ranks * [on_a_gpu(ranks_per_batch=ranks_per_batch)])["job"]
    assert figures["samples_per_s"] == pytest.approx(batches * SAMPLES / 0.080)
    assert figures["tokens_per_s"] == pytest.approx(batches * TOKENS / 0.080)


def test_rates_are_unknown_unless_all_ranks_record(job):
    summary = job(on_a_gpu(), on_a_gpu(), world_size=4)
    assert summary["job"]["samples_per_s"] is summary["job"]["tokens_per_s"] is None
    assert "samples and tokens a second are unknown" in findings(summary)["ranks-missing"]["message"]


WAITING = on_a_gpu(waiting=22)


@pytest.mark.parametrize(
    ("ranks", "data_ms", "rank", "cause"),
    [
        ([WAITING, on_a_gpu()], (1, 21), 1, "data"),
        ([WAITING, WAITING, on_a_gpu(compute=70), WAITING], (), 2, "compute"),
        ([on_a_gpu(pause=20), WAITING], (), 0, "host"),
        ([WAITING, on_a_gpu(compute=53, pause=20)], (), 1, "host"),
        ([on_a_cpu(compute=30, waiting=22), on_a_cpu(compute=50, flops=2 * GIGA)], (), 1, "compute"),
        ([on_a_cpu(compute=10, waiting=22), on_a_cpu(compute=30)], (), 1, "compute"),
        ([on_a_cpu(waiting=22), on_a_cpu(between=28)], (), 1, "host"),
        ([on_a_cpu(between=35, waiting=22), on_a_cpu(between=55, paused_ns=20 * MS)], (), 1, "host"),
        ([[on_a_cpu(between=60), *2 * [on_a_cpu(waiting=22)]], on_a_cpu(between=28)], (), 1, "host"),
    ],
)
def test_a_lag_of_20_ms_is_named_and_is_not_called_communication(job, ranks, data_ms, rank, cause):
    summary = job(*ranks, data_ms=data_ms)
    assert summary["job"]["straggler"] == {"rank": rank, "cause": cause}
    assert summary["job"]["slowest_rank"] == rank
    assert findings(summary)["straggler"]["saves_s"] == pytest.approx(0.020)
    assert "communication-bound" not in findings(summary)


def held_up_in(layer):
    step = on_a_cpu(compute=34 if layer else 6)
    step.layers["forward"] = {name: Work(GIGA, (30 if name == layer else 2) * MS) for name in "abc"}
    return step


QUIET = {
    "equal ranks": ([on_a_gpu(), on_a_gpu()], {}),
    "all wait for data": ([on_a_gpu(), on_a_gpu()], {"data_ms": (25, 26)}),
    "a lag under a tenth of the step": ([on_a_gpu(), on_a_gpu(compute=55)], {}),
    "queued kernels cover the wait for data": ([on_a_gpu(), on_a_gpu()], {"data_ms": (0, 20), "step_ms": 53}),
    "queued kernels cover the pause": ([on_a_gpu(), on_a_gpu(pause=20)], {"step_ms": 53}),
    "a spinning collective hides the gaps of one": ([on_a_gpu(launching=0, waiting=27), on_a_gpu(launching=25)], {}),
    "each is late for its own reason": ([on_a_gpu(compute=70), on_a_gpu()], {"data_ms": (0, 20)}),
    "they take turns": ([[on_a_gpu(70), WAITING, on_a_gpu(70)], [WAITING, on_a_gpu(70), WAITING]], {}),
    "its recorded batches happen to be long": ([WAITING, on_a_gpu(75, flops=2 * GIGA, tokens=TOKENS * 3 // 2)], {}),
    "hiccups in two steps of three": ([on_a_cpu(), [on_a_cpu(between=40), on_a_cpu(60, 40), on_a_cpu()]], {}),
    "a hiccup in the only step": ([[on_a_cpu()], [on_a_cpu(between=40)]], {}),
    "another layer is held up in each step": ([held_up_in(None), list(map(held_up_in, "abc"))], {}),
    "a shared core": ([on_a_cpu(), on_a_cpu(compute=36, between=15)], {}),
    "ranks that exchange nothing": ([on_a_gpu(waiting=0), on_a_gpu(compute=70, waiting=0)], {}),
}


@pytest.mark.parametrize("case", QUIET)
def test_no_rank_holds_the_others_up(job, case):
    ranks, options = QUIET[case]
    summary = job(*ranks, **options)
    assert summary["job"]["straggler"] is None
    assert "straggler" not in findings(summary)


def test_slow_links_are_still_found_beside_a_straggler(job):
    summary = job(on_a_gpu(waiting=80), on_a_gpu(compute=70, waiting=60), step_ms=135)
    assert {"straggler", "communication-bound"} <= findings(summary).keys()
    assert "take 60.0 ms" in findings(summary)["communication-bound"]["message"]


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
def test_every_report_shows_the_job(capsys, tmp_path, form):
    folder = save(on_a_gpu(waiting=20), on_a_gpu(compute=70), tmp_path=tmp_path)
    _, output, _ = command(capsys, "report", folder, "--format", form)
    text = " ".join(output.replace("\\", "").split())
    assert "20.0 k tokens/s, 200 samples/s" in text and "rank 1 holds the others up (compute)" in text
    assert "all_reduce" in text and "100 MB" in text and "5.00 GB/s" in text


def test_a_comparison_shows_how_the_job_scales(tmp_path):
    one = save(on_a_gpu(), step_ms=60, folder="one", tmp_path=tmp_path)
    four = save(*4 * [on_a_gpu()], folder="four", tmp_path=tmp_path)
    scaling = compare([one, four])
    assert scaling.to_dict()["runs"][1]["ratio"]["job_tokens_per_s"] == pytest.approx(4 * 60 / 80)
    assert "Tokens/s, all ranks" in str(scaling)
    assert "all ranks" not in str(compare({"a": one, "b": one}))
