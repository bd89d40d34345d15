"""Each rule, where it fires and where it stays quiet. Times are made up or come from recorded traces."""

import re

import pytest
from msgspec import structs

from lightning_gpuprof import load
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.schema.collectives import DdpPass, Traffic
from lightning_gpuprof.schema.diagnosis import Idle, StallSite
from lightning_gpuprof.schema.records import FORMAT_VERSION, Cycle, Header, Load, Progress, Step, Work
from tests.support.reference import shared, shared_json

MS = 1_000_000
A100 = Header(FORMAT_VERSION, "run", "kernels", device="NVIDIA A100-SXM4-80GB", gpu=True)
CPU = Header(FORMAT_VERSION, "run", "cpu", device="CPU")
# 1.5 TFLOP that take 95 ms in float32 would run at 70% of the 312 TFLOP/s of the A100's data sheet.
HALF_PRECISION_SAVES_S = 0.095 - 1.5e12 / (0.7 * 312e12)


def advice_in(summary):
    return {finding["id"]: finding["message"] for finding in summary["findings"] if finding["level"] == "advice"}


def advice(*records, header=A100, unprofiled_ms=100):
    cycles = [Cycle(0, 1, unprofiled_ms * MS)] if unprofiled_ms else []
    run = RankRun.from_records([header, *cycles, *records])
    return {one.id: one.message for one in summarize(run, [rank_total(run)]).findings if one.level == "advice"}


def work(ms, flops=10**9, dtype="bfloat16", kernels=50, matmul_ms=None):
    counted_ms = ms if matmul_ms is None else matmul_ms
    return Work(flops, ms * MS, counted_ms * MS if flops else 0, kernels, dtype_flops={dtype: flops} if flops else {})


def step(busy_ms=95, wait_ms=0, wall_ms=100, gpu=True, forward=None, **fields):
    layers = {"forward": forward or {"net": work(busy_ms)}}
    busy_ns = busy_ms * MS if gpu else None
    return Step(0, wall_ns=wall_ms * MS, phase_wall_ns={"data": wait_ms * MS}, layers=layers, busy_ns=busy_ns, **fields)


def with_collectives(ms, exposed_ms, **fields):
    made = step(exposed_communication_ns=exposed_ms * MS, **fields)
    made.layers["communication"] = {"(communication)": work(ms, flops=0, kernels=2)}
    return made


def test_a_healthy_run_gets_no_advice():
    assert advice(step()) == {}


@pytest.mark.parametrize("header", [A100, CPU])
def test_input_bound(header):
    found = advice(step(busy_ms=35, wait_ms=60, gpu=header.gpu), header=header)
    assert list(found) == ["input-bound"]
    assert (
        "60.0 ms for data, 60% of a 100 ms profiled step" in found["input-bound"]
        and "num_workers" in found["input-bound"]
    )


def test_input_bound_when_the_workers_caught_up_during_profiling():
    slow = step(busy_ms=35, workers=2, worker_batches=1, worker_ns=190 * MS)
    assert "a batch every 95.0 ms" in advice(slow)["input-bound"]
    assert advice(structs.replace(slow, workers=8)) == {}


def test_a_wait_that_costs_nothing_is_not_input_bound():
    assert advice(step(busy_ms=35, wait_ms=10)) == {}
    assert advice(step(busy_ms=95, wait_ms=60, wall_ms=160)) == {}  # unprofiled, queued kernels cover it
    assert advice(step(busy_ms=35, wait_ms=2000, wall_ms=2100)) == {}  # workers starting up


def test_the_data_phases_own_operators_are_not_work_on_the_model():
    made = step(busy_ms=35, wait_ms=60, gpu=False)
    made.layers["data"] = {"(data)": work(60, flops=0)}
    assert "input-bound" in advice(made, header=CPU)


def tiny_kernels(busy_ms, **fields):
    waits_ms = {"data": fields.get("wait_ms", 0), "launch": 100 - busy_ms - fields.get("wait_ms", 0)}
    stalls = [Idle(StallSite(cause), ms * MS, count=1) for cause, ms in waits_ms.items()]
    return step(busy_ms, forward={"net": work(busy_ms, kernels=4000)}, stalls=stalls, **fields)


def test_launch_bound():
    message = advice(tiny_kernels(20))["launch-bound"]
    assert "20.0 ms of a 100 ms step, in 4,000 kernels that average 5.00 us" in message and "compile" in message
    assert advice(tiny_kernels(20), unprofiled_ms=None)["launch-bound"].startswith("Probably")


def test_not_launch_bound():
    assert advice(tiny_kernels(20), unprofiled_ms=22) == {}  # idle only while profiled
    assert advice(tiny_kernels(75), unprofiled_ms=None) == {}
    assert advice(step(busy_ms=20)) == {}  # long kernels
    assert list(advice(tiny_kernels(20, wait_ms=70))) == ["input-bound"]
    assert advice(tiny_kernels(20), header=structs.replace(A100, timer="events")) == {}
    assert advice(tiny_kernels(20, gpu=False), header=CPU) == {}


def test_idle_time_that_no_recorded_gap_shows_is_not_put_down_to_launches():
    assert advice(tiny_kernels(95), unprofiled_ms=1000) == {}


def test_an_accumulating_job_is_not_sent_to_cuda_graphs():
    message = advice(tiny_kernels(20), Progress(False, steps_per_update=4))["launch-bound"]
    assert "less accumulation" in message and "reduce-overhead" not in message


def test_more_workers_are_advised_in_the_scripts_own_terms():
    def said(header=A100, **progress):
        return advice(step(busy_ms=35, wait_ms=60), Progress(False, **progress), header=header)["input-bound"]

    assert "dataloader_num_workers from 2" in said(structs.replace(A100, trainer="transformers"), workers=2)
    assert "get_worker_info" in said(streams=True) and "get_worker_info" not in said()


@pytest.mark.parametrize(
    ("made", "progress", "until"),
    [
        (
            step(wait_ms=60, busy_ms=35, forward={"net": work(35, 5 * 10**11, "float32")}),
            {"workers": 2},
            "the loader keeps",
        ),
        (step(busy_ms=20, forward={"net": work(20, 3 * 10**11, "float32")}), {}, "the host keeps"),
    ],
)
def test_faster_kernels_promise_nothing_while_something_else_sets_the_pace(made, progress, until):
    run = RankRun.from_records([A100, Cycle(0, 1, 100 * MS), made, Progress(False, **progress)])
    (finding,) = (one for one in summarize(run, [rank_total(run)]).findings if one.id == "fp32-products")
    assert finding.saves_s is None and f"only once {until}" in finding.message


def updating(optimizer, kernel, operators=("aten::mul_", "aten::add_"), clips=False):
    launches = [Idle(StallSite("launch", "optimizer"), MS, count=50)]
    made = step(busy_ms=99, forward={"net": work(69)}, updates=1, optimizers=[optimizer], stalls=launches)
    made.layers["optimizer"] = {"(optimizer)": work(30, flops=0)}
    made.layers["other"] = {"(gradient clipping)": work(0, flops=0, kernels=int(clips))}
    made.kernels["optimizer"] = {kernel: work(30, flops=0)}
    made.operators["optimizer"] = {name: work(30 // len(operators), flops=0) for name in operators}
    return made


def test_an_optimizer_is_only_sent_to_a_form_that_it_has():
    def said(*arguments, header=A100, **options):
        return advice(updating(*arguments, **options), header=header).get("unfused-optimizer")

    assert "fused=True" in said("AdamW", "multi_tensor_apply_kernel")
    assert "foreach=True" in said("RMSprop", "elementwise_kernel")
    assert said("RMSprop", "multi_tensor_apply_kernel") is None
    assert said("Lion", "elementwise_kernel") is None
    assert said("SGD", "multi_tensor_apply_kernel", operators=["aten::_foreach_add_"]) is None  # one pass already
    mixed = structs.replace(A100, trainer="lightning", precision="bf16-mixed")
    assert said("AdamW", "multi_tensor_apply_kernel", header=mixed, clips=True) is None  # Lightning would raise
    assert "fused=True" in said("AdamW", "multi_tensor_apply_kernel", header=mixed)


@pytest.mark.parametrize(
    ("collective", "accumulation", "advised", "not_advised"),
    [
        ("all_reduce", 1, "gradient accumulation under no_sync", "reshard"),
        ("all_reduce", 2, "more batches for each update", "gradient accumulation"),
        ("all_gather", 1, "reshard_after_forward", "accumulation"),
    ],
)
def test_advice_on_communication_fits_the_job(collective, accumulation, advised, not_advised):
    made = with_collectives(50, exposed_ms=50, collectives={collective: Traffic(1, 50 * MS)})
    message = advice(made, Progress(False, steps_per_update=accumulation))["communication-bound"]
    assert advised in message and not_advised not in message


def test_communication_bound():
    assert "40.0 ms, 40%" in advice(with_collectives(50, exposed_ms=40))["communication-bound"]


@pytest.mark.parametrize(("unprofiled_ms", "saves_ms"), [(100, 40), (70, 70 - 55)])
def test_communication_saves_no_more_than_the_step_has_beside_compute(unprofiled_ms, saves_ms):
    run = RankRun.from_records(
        [A100, Cycle(0, 1, unprofiled_ms * MS), with_collectives(50, exposed_ms=40, busy_ms=55 + 40)]
    )
    (finding,) = (one for one in summarize(run, [rank_total(run)]).findings if one.id == "communication-bound")
    assert finding.saves_s == pytest.approx(saves_ms / 1e3)


def test_a_window_of_updates_alone_does_not_lower_what_communication_saves():
    update = with_collectives(40, exposed_ms=40, forward={"net": work(50)}, busy_ms=120, wall_ms=120, updates=1)
    update.layers["optimizer"] = {"(optimizer)": work(30, flops=0)}
    run = RankRun.from_records([A100, Cycle(0, 2, (50 + 120) * MS), update, Progress(False, steps_per_update=2)])
    (finding,) = (one for one in summarize(run, [rank_total(run)]).findings if one.id == "communication-bound")
    assert finding.saves_s == pytest.approx(0.040 / 2)


def test_hidden_or_rare_communication_is_not_a_bound():
    assert advice(with_collectives(50, exposed_ms=5)) == {}
    update_and_plain_step = with_collectives(50, exposed_ms=40, updates=1), step(exposed_communication_ns=0)
    assert "communication-bound" in advice(*update_and_plain_step, Progress(False, steps_per_update=2))
    assert advice(*update_and_plain_step, Progress(False, steps_per_update=16)) == {}


def test_the_largest_stall_comes_first():
    both = ["input-bound", "communication-bound"]
    assert list(advice(with_collectives(20, 20, busy_ms=40, wait_ms=50))) == both
    assert list(advice(with_collectives(50, 50, busy_ms=70, wait_ms=28))) == both[::-1]


def published(name):
    """A real trace's advice, and the figures that other tools worked out for it."""
    return advice_in(load(shared(f"traces/{name}")).to_dict()), shared_json("traces/expected.json")[name]


def test_a_real_perceptron_is_launch_bound_in_float32():
    found, figures = published("h100_mlp_adam_train.json.gz")
    kernels, kernel_us = figures["kernel_count"], figures["kernel_time_us"]
    assert f"the GPU works for {figures['gpu_busy_us'] / 1e3:.2f} ms" in found["launch-bound"]
    assert f"{kernels} kernels that average {kernel_us / kernels:.2f} us" in found["launch-bound"]
    assert found["fp32-products"].startswith("100% of the FLOPs run in float32")
    assert figures["nccl"]["count"] == 0 and "communication-bound" not in found


def test_a_real_job_is_communication_bound():
    found, figures = published("mi300x_resnet18_ddp_checkpointed_train.json.gz")
    # Of the steps' own work, no compute hides the time in which the GPU is busy, less that of the other kernels.
    kernels_us, collectives_us = (
        sum(row["time_us"] for name, row in figures[table].items() if name != "no_launch_record")
        for table in ("kernels_by_pass", "nccl_by_pass")
    )
    exposed_us = 3 * 1e3 * float(re.search(r"take ([\d.]+) ms", found["communication-bound"])[1])  # in three steps
    assert exposed_us == pytest.approx(figures["gpu_busy_with_launch_us"] - (kernels_us - collectives_us), rel=0.05)
    assert exposed_us < collectives_us
    assert next(iter(found)) == "communication-bound" and "fp32-products" not in found  # it runs in bfloat16


def test_a_real_block_that_keeps_the_gpu_busy_in_bfloat16_gets_no_advice():
    found, figures = published("mi300x_compiled_block_inference.json.gz")
    assert figures["kernel_time_us"] / figures["kernel_count"] > 1000
    assert found == {}


def unprofiled(step_ms, wait_ms):
    return Cycle(0, 1, step_ms * MS, data_wait_ns=wait_ms * MS)


@pytest.mark.parametrize("header", [A100, CPU])
def test_input_bound_rests_on_the_wait_of_the_unprofiled_steps(header):
    # Four workers deliver four batches at once, and the profiled step found its batch waiting.
    bursts = [unprofiled(1, 0)] * 3 + [unprofiled(597, 596)]
    found = advice(*bursts, step(busy_ms=1, wall_ms=3, gpu=header.gpu), header=header, unprofiled_ms=None)
    assert "waits 149 ms for data, 99% of a 150 ms step" in found["input-bound"]
    slow_only_while_profiled = step(busy_ms=35, wait_ms=60, gpu=header.gpu)
    assert advice(unprofiled(100, 1), slow_only_while_profiled, header=header, unprofiled_ms=None) == {}


def test_on_a_cpu_a_slow_profiled_step_does_not_hide_the_wait():
    assert "input-bound" in advice(unprofiled(100, 40), step(busy_ms=95, gpu=False), header=CPU, unprofiled_ms=None)


@pytest.mark.parametrize(("lengths", "is_fixed"), [((512, 512), True), ((512, 300), False)])
def test_batches_that_are_padded_to_their_longest_sample_are_not_told_to_be(lengths, is_fixed):
    loads = [Load(samples=4, size=4 * length, masked=4 * length, padding=2 * length) for length in lengths]
    cycles = [Cycle(index, 1, 100 * MS, load=load) for index, load in enumerate(loads)]
    message = advice(*cycles, step(), unprofiled_ms=None)["padding"]
    assert "50%" in message and "like length" in message and ('padding="longest"' in message) == is_fixed


def run_with_slow_steps(slow, *recorded, sizes=lambda _: 100):
    """Unprofiled steps of 100 ms for each 100 of their size. Those in `slow` take 400 ms longer."""
    cycles = [Cycle(n, 1, (sizes(n) + 400 * (n in slow)) * MS, 0, load=Load(size=sizes(n))) for n in range(20, 60)]
    run = RankRun.from_records([A100, *cycles, *recorded])
    return {one.id: one for one in summarize(run, [rank_total(run)]).findings}


def paused(ms, waits_ms=1):
    work = Idle(StallSite("other", source="train.py:9", is_host_work=True), ms * MS, count=1, host_ns=ms * MS)
    read = Idle(StallSite("sync", source="train.py:5", operator="aten::item"), count=1, waited_ns=waits_ms * MS)
    return step(busy_ms=99, wall_ms=100 + ms, stalls=[work, read] if ms else [read])


def test_work_at_an_interval_is_no_one_off_and_is_not_put_down_to_a_synchronisation():
    found = run_with_slow_steps(range(3, 60, 5), paused(0), paused(400), paused(0))
    assert (found["host-work"].source, found["host-work"].saves_s) == ("train.py:9", pytest.approx(0.4 / 5))
    assert not {"host-sync", "one-off"} & found.keys()


def test_slow_steps_that_were_not_recorded_say_which_to_record():
    found = run_with_slow_steps(range(3, 60, 5), paused(0), paused(0))
    assert "Once in 5 steps, the job takes 400 ms longer" in found["slow-steps"].message
    assert 'steps="23"' in found["slow-steps"].message and not {"host-sync", "host-work"} & found.keys()


def test_a_few_slow_steps_are_not_put_down_to_a_synchronisation():
    assert "host-sync" not in run_with_slow_steps([25, 45], paused(0, waits_ms=90))


def test_irregular_pauses_and_larger_batches_are_not_periodic():
    assert "slow-steps" not in run_with_slow_steps([22, 25, 33, 34, 51], paused(0))
    assert "slow-steps" not in run_with_slow_steps([], paused(0), sizes=lambda n: 100 if n % 5 else 500)


def test_a_saving_in_the_passes_is_that_of_a_usual_batch():
    def saves_s(usual_size):
        recorded = step(forward={"net": work(95, 15 * 10**11, "float32")}, load=Load(samples=4, size=100, pairs=1))
        usual = Cycle(0, 1, usual_size * MS, load=Load(samples=4, size=usual_size, pairs=1))
        run = RankRun.from_records([A100, usual, recorded])
        return next(one for one in summarize(run, [rank_total(run)]).findings if one.id == "fp32-products").saves_s

    assert [saves_s(100), saves_s(300)] == pytest.approx([HALF_PRECISION_SAVES_S, 3 * HALF_PRECISION_SAVES_S])


@pytest.mark.parametrize(
    ("optimizer", "trainer", "advised"),
    [("AdamW", None, "fused=True"), ("RMSprop", None, "bfloat16"), ("AdamW", "lightning", "bfloat16")],
)
def test_the_scalers_wait_is_met_with_a_fused_optimizer_only_where_one_runs(optimizer, trainer, advised):
    site = StallSite("sync", "optimizer", library="torch", function="torch.amp.grad_scaler._maybe_opt_step")
    made = step(busy_ms=70, optimizers=[optimizer], stalls=[Idle(site, 30 * MS, count=1, waited_ns=50 * MS)])
    made.layers["other"] = {"(gradient clipping)": work(0, flops=0)}
    assert advised in advice(made, header=structs.replace(A100, trainer=trainer, precision="16-mixed"))["host-sync"]


def test_on_a_cpu_communication_saves_its_share_of_the_step():
    run = RankRun.from_records([CPU, Cycle(0, 1, 20 * MS), with_collectives(40, exposed_ms=40, busy_ms=50, gpu=False)])
    (finding,) = (one for one in summarize(run, [rank_total(run)]).findings if one.id == "communication-bound")
    assert finding.saves_s == pytest.approx(0.4 * 0.02)


@pytest.mark.parametrize(
    ("window", "accumulation", "is_trace", "fires"),
    [("AAU", 4, False, True), ("AUAU", 1, True, True), ("UAU", 1, False, False), ("aAaU", 2, False, False)],
    ids=["no no_sync", "in a trace", "a scaler skips an update", "it skips one under no_sync"],
)
def test_gradients_that_are_averaged_without_an_update(window, accumulation, is_trace, fires):
    """U averages and updates, A only averages, and a does neither."""
    steps = [
        step(ddp="dynamic", updates=int(kind == "U"), ddp_passes=[DdpPass(1, 8 if kind == "a" else 10**6, kind == "U")])
        for kind in window
    ]
    progress = Progress(False, steps_per_update=None if is_trace else accumulation)
    assert ("missing-no-sync" in advice(*steps, progress, unprofiled_ms=None if is_trace else 100)) == fires


def test_a_saving_stands_where_the_step_time_is_unknown():
    def saves_s(wall_ms):
        run = RankRun.from_records([A100, step(wall_ms=wall_ms, forward={"net": work(95, 15 * 10**11, "float32")})])
        run.timed.steps[0] = run.timed.steps[0]._replace(elapsed_ns=wall_ms * MS or None)
        return next(one for one in summarize(run, [rank_total(run)]).findings if one.id == "fp32-products").saves_s

    assert [saves_s(0), saves_s(100)] == pytest.approx(2 * [HALF_PRECISION_SAVES_S])


@pytest.mark.parametrize(
    ("place", "has_note"),
    [
        ({"operator": "cudaStreamSynchronize"}, False),
        ({"operator": "cudaLaunchKernel"}, False),
        ({"operator": "cudaStreamSynchronize", "library": "timm", "function": "timm.optim.step"}, False),
        ({"library": "timm", "function": "timm.optim.step"}, True),
    ],
)
def test_a_line_that_synchronises_is_not_also_called_a_librarys(place, has_note):
    sync = Idle(StallSite("sync", "forward", source="train.py:24", operator="aten::item"), 20 * MS, 1, 20 * MS)
    gap = Idle(StallSite("other", "forward", source="train.py:24", is_host_work=True, **place), 20 * MS, 1)
    gap.host_ns = 20 * MS
    recorded = step(busy_ms=60, elapsed_ns=100 * MS, stalls=[sync, gap])
    run = RankRun.from_records([A100, Cycle(0, 1, 100 * MS), recorded, recorded])
    found = {finding.id: finding for finding in summarize(run, [rank_total(run)]).findings}
    assert found["host-sync"].source == "train.py:24"
    assert ("library-stall" in found) is has_note


@pytest.mark.parametrize(("batch_ms", "restarts"), [(4, True), (190, False)])
def test_fast_workers_are_kept_between_epochs_and_slow_ones_get_company(batch_ms, restarts):
    recorded = step(busy_ms=35, wait_ms=60, workers=2, worker_batches=1, worker_ns=batch_ms * MS)
    message = advice(recorded, Progress(False, workers=2))["input-bound"]
    assert ("a batch every 2.00 ms" in message and "DataLoader persistent_workers=True" in message) is restarts
    assert ("num_workers" in message) is not restarts
