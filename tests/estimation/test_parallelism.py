"""Accumulation, DDP and ZeRO in estimates, against what each of them must hold and move."""

import functools

import pytest
import torch
from torch import nn

import lightning_gpuprof
from lightning_gpuprof import estimate, largest_batch
from lightning_gpuprof.errors import InputError

WIDTH, DEPTH, RANKS = 4096, 6, 8
WEIGHT_BYTES = 4 * DEPTH * WIDTH**2
H100 = "H100 80GB HBM3"


def linears():
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))


def predicted(rows=64, precision=None, device=H100, model=None, **options):
    model, data = model or linears(), torch.empty(rows, WIDTH, device="meta")
    return estimate(model, lambda: model(data).sum(), torch.optim.AdamW, precision, device=device, **options)


def moved(summary):
    return {row["name"]: row["bytes"] for row in summary["collectives"]}


@pytest.mark.parametrize(
    ("spread", "splits", "traffic"),
    [
        ({"replicas": RANKS}, (1, 1, 1), {"all_reduce": 1}),
        ({"shards": RANKS, "zero": 1}, (1, 1, RANKS), {"all_reduce": 1, "all_gather": 1}),
        ({"shards": RANKS, "zero": 2}, (1, RANKS, RANKS), {"reduce_scatter": 3, "all_gather": 1}),
        ({"shards": RANKS}, (RANKS, RANKS, RANKS), {"reduce_scatter": 3, "all_gather": 6}),
        ({"shards": 4, "replicas": 2}, (4, 4, 4), {"reduce_scatter": 3, "all_gather": 6, "all_reduce": 3 / 4}),
    ],
)
def test_what_a_rank_holds_and_moves_in_an_update_of_three_batches(spread, splits, traffic):
    summary = predicted(accumulate=3, **spread).to_dict()
    held = [summary["memory"][kind] for kind in ("param_bytes", "grad_bytes", "optimizer_bytes")]
    whole = (WEIGHT_BYTES, WEIGHT_BYTES, 2 * WEIGHT_BYTES)
    assert held == pytest.approx([size / split for size, split in zip(whole, splits, strict=True)], rel=1e-5)
    assert moved(summary) == {name: times * WEIGHT_BYTES for name, times in traffic.items()}
    assert summary["job"]["world_size"] == RANKS
    assert summary["job"]["samples_per_s"] == pytest.approx(RANKS * 64 / summary["step_time_s"])
    passes = (3 * DEPTH - 1) * 2 * 64 * WIDTH**2  # the first layer's input gets no gradient
    assert summary["job"]["flops_per_s"] == pytest.approx(RANKS * passes / summary["step_time_s"])
    assert not {finding["id"] for finding in summary["findings"]} & {"ranks-missing", "straggler", "missing-no-sync"}


@pytest.mark.parametrize(
    ("spread", "settings"),
    [
        ({"replicas": 8}, {"bf16_compress_hook"}),
        ({"shards": 8, "zero": 1}, set()),
        ({"shards": 8, "zero": 2}, {"zero=1"}),
        ({"shards": 8}, {"reshard_after_forward"}),
        ({"shards": 8, "replicas": 2, "links": {"network_gb_per_s": 0.1}}, set()),
    ],
)
def test_advice_on_communication_names_only_settings_that_the_job_has(spread, settings):
    findings = {each["id"]: each["message"] for each in predicted(device="L40S", **spread).to_dict()["findings"]}
    known = ("bf16_compress_hook", "zero=1", "reshard_after_forward")
    assert {setting for setting in known if setting in findings["communication-bound"]} == settings


def test_fsdps_copies_are_not_blamed_on_a_blocks_code():
    model = nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in linears()))
    findings = predicted(rows=8, device="L40S", model=model, shards=RANKS).to_dict()["findings"]
    assert "slow-layers" not in {finding["id"] for finding in findings}


def test_a_comparison_of_jobs_says_what_differs():
    text = " ".join(str(lightning_gpuprof.compare([predicted(), predicted(shards=RANKS, accumulate=2)])).split())
    assert "so its time has no ratio" in text and "The batch of" not in text and "communication out" not in text


def test_fsdps_mixed_precision_keeps_float32_shards_and_gathers_half():
    summary = predicted(precision="bf16-mixed", shards=RANKS).to_dict()
    assert summary["phases"]["forward"]["complete"] and summary["phases"]["backward"]["complete"]
    assert summary["memory"]["param_bytes"] == summary["memory"]["grad_bytes"] == WEIGHT_BYTES / RANKS
    assert moved(summary) == {"all_gather": 2 * WEIGHT_BYTES / 2, "reduce_scatter": WEIGHT_BYTES}
    assert set(summary["device"]["dtype_flops"]) == {"bfloat16"}


def test_mixed_precision_is_autocast_where_fsdp_has_nothing_to_cast():
    model = nn.Sequential(*linears(), nn.LayerNorm(WIDTH, device="meta")).bfloat16()
    summary = predicted(precision="bf16-mixed", model=model, shards=RANKS).to_dict()
    (norm,) = (row for row in summary["layers"] if row["type"] == "LayerNorm")
    assert norm["saved_bytes"] >= 4 * 64 * WIDTH  # its input, in float32
    assert summary["memory"]["param_bytes"] == pytest.approx(WEIGHT_BYTES / 2 / RANKS, rel=1e-3)


def test_ddp_moves_only_the_gradients_of_what_trains():
    model = linears()
    model[1:].requires_grad_(False)
    assert moved(predicted(model=model, replicas=RANKS).to_dict()) == {"all_reduce": WEIGHT_BYTES / DEPTH}


def test_ddp_keeps_no_bucket_for_a_sparse_gradient_and_shards_refuse_it():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(100_000, WIDTH, sparse=True), nn.Linear(WIDTH, WIDTH, bias=False))

    def step(size=4):
        return model(torch.zeros(size, dtype=torch.long)).sum()

    alone, ddp = (estimate(model, step, torch.optim.SGD, device=H100, replicas=count).to_dict() for count in (1, 2))
    assert moved(ddp) == {"all_reduce": 4 * WIDTH**2}
    assert ddp["memory"]["peak_bytes"] - alone["memory"]["peak_bytes"] == 4 * WIDTH**2
    for function in (estimate, largest_batch):
        with pytest.raises(InputError, match=r"0\.weight gets a sparse gradient"):
            function(model, step, torch.optim.SGD, device=H100, shards=2)


def test_a_block_that_runs_twice_in_a_row_is_reduced_as_its_backward_ends():
    def at_peak(calls):
        def step():
            x = torch.empty(1, WIDTH, device="meta")
            for layer in model:
                for _ in range(calls):
                    x = layer(x)
            return x.sum()

        return estimate(model, step, device=H100, shards=RANKS).to_dict()["memory"]["peak_bytes"]

    model = linears()
    assert at_peak(2) - at_peak(1) < 2.1 * WEIGHT_BYTES / DEPTH  # a second part of one gradient, and their sum


def test_without_a_device_an_update_keeps_its_length_and_the_job_gets_no_rate():
    result = predicted(device=None, replicas=RANKS, accumulate=3)
    assert result.to_dict()["steps_per_update"] == 3
    assert "Rate unknown" not in str(result) and "rate is unknown" not in str(result)


def test_a_predictions_report_has_nothing_of_a_measurements_noise():
    report = str(predicted(replicas=RANKS, accumulate=2))
    assert "Bus bandwidth" in report and "slower ranks" not in report and "Spread" not in report


def test_a_capturable_optimizer_counts_as_the_usual_one():
    def memory(**options):
        optimizer = functools.partial(torch.optim.AdamW, **options)
        return estimate(model, lambda: model(torch.ones(WIDTH)).sum(), optimizer, device=H100).to_dict()["memory"]

    model = linears()
    assert memory(capturable=True, lr=torch.tensor(0.1))["peak_bytes"] == memory()["peak_bytes"]


def test_an_update_is_shared_among_its_batches_and_survives_saving(tmp_path):
    single = predicted(8192).to_dict()
    result = predicted(8192, accumulate=50, dirpath=tmp_path)
    summary = result.to_dict()
    assert (summary["steps_per_update"], summary["steps"]) == (50, list(range(50)))
    assert summary["update_time_s"] == pytest.approx(50 * summary["step_time_s"])
    assert summary["phases"]["forward"]["flops"] == 50 * 2 * 8192 * DEPTH * WIDTH**2
    assert summary["phases"]["optimizer"]["time_s"] == single["phases"]["optimizer"]["time_s"]
    assert summary["memory"]["peak_bytes"] > single["memory"]["peak_bytes"]
    assert lightning_gpuprof.load(result.path).to_dict() == summary


def test_communication_is_hidden_behind_a_large_batch_and_exposed_beside_a_small_one():
    rate = 20
    all_reduce_s = 2 * (RANKS - 1) / RANKS * WEIGHT_BYTES / (rate * 1e9)
    small, large = (predicted(rows, replicas=RANKS, links={"node_gb_per_s": rate}).to_dict() for rows in (8, 65536))
    assert small["exposed_communication_s"] == pytest.approx(all_reduce_s, rel=0.1)
    assert large["exposed_communication_s"] == pytest.approx(all_reduce_s / DEPTH, rel=0.15)  # the last bucket
    alone = predicted(8).to_dict()
    assert small["step_time_s"] == pytest.approx(alone["step_time_s"] + all_reduce_s, rel=0.1)


def test_a_guessed_link_gives_a_range_and_a_given_one_does_not():
    guessed = predicted(device="L40S", replicas=RANKS).to_dict()
    fastest, slowest = guessed["step_time_range_s"]
    assert fastest < guessed["step_time_s"] < slowest
    given = predicted(device="L40S", replicas=RANKS, links={"node_gb_per_s": 5}).to_dict()
    assert list(given["step_time_range_s"]) == [given["step_time_s"]] * 2


def test_the_largest_batch_leaves_room_for_accumulated_gradients_and_buckets():
    model = linears()
    small_gpu = {"memory_mib": 4096, "gb_per_s": 800, "float32": 60, "bfloat16": 120}

    def largest(**options):
        def step(size):
            return model(torch.empty(size, WIDTH, device="meta")).sum()

        return largest_batch(model, step, torch.optim.SGD, device=small_gpu, **options)

    assert largest(shards=RANKS) > largest(replicas=RANKS) > largest(replicas=RANKS, accumulate=2)
    assert largest() > largest(accumulate=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accumulate": 0}, "accumulate=0 is not valid"),
        ({"accumulate": 10**6}, "from 1 to 4,096"),
        ({"replicas": 2.0}, "replicas=2.0 is not valid"),
        ({"zero": 4}, "zero=4 is not valid"),
        ({"shards": 1024, "replicas": 1024}, "the limit is 65,536"),
        ({"links": {"node_gb_per_s": 5}, "device": None}, "links needs a device"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        predicted(**options)
