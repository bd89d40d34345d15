"""Estimates for a GPU. tests/gpu/test_estimate.py checks their memory against torch's own allocator."""

from functools import partial

import lightning
import pytest
import torch
import torchmetrics
import transformers as tf
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention

from lightning_gpuprof import compare, estimate, largest_batch, load
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals import fake
from tests.support.spies import installed
from tests.support.training import finding_ids, flops, rows

MIB = 2**20
WIDTH = 4096
CARD = {"name": "Card", "memory_mib": 2048, "gb_per_s": 1000, "float32": 50, "bfloat16": 200}
USABLE_MIB = 2048 - 512  # what the CUDA context leaves of that card


def linears(count=2, width=WIDTH, **options):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(width, width, bias=False, **options) for _ in range(count)))


def summed(model, batch, width=WIDTH):
    return model(torch.empty(batch, width, device="meta")).sum()


def predict(model, batch=8192, width=WIDTH, optimizer=None, precision="bf16-true", **options):
    options.setdefault("device", "L40S")
    return estimate(model, partial(summed, model, batch, width), optimizer, precision, **options).to_dict()


def operator_names(summary):
    return {entry["name"] for entry in summary["operators"]}


@pytest.mark.parametrize(
    ("kind", "options", "reserve"),
    [
        (nn.RNN, {}, 224_000_000),
        (nn.LSTM, {}, 736_000_000),
        (nn.GRU, {"batch_first": True}, 864_000_000),
        (nn.GRU, {"bidirectional": True}, 1_728_000_000),
        (nn.LSTM, {"proj_size": 80}, 896_000_000),
    ],
)
def test_a_recurrent_stack_keeps_cudnns_reserve_for_backward(kind, options, reserve):
    """The sizes are from cuDNN 9.24's ``cudnnGetRNNTempSpaceSizes``, less its 256 bytes of padding."""
    model, data = kind(123, 320, 4, device="meta", **options), torch.empty(1000, 25, 123, device="meta")
    summary = estimate(model, lambda: model(data)[0].sum(), device="L40S").to_dict()
    output = 4 * 1000 * 25 * options.get("proj_size", 320) * (2 if model.bidirectional else 1)
    states = 2 * 4 * 4 * (1000 if model.batch_first else 25) * 320  # the first ones, of at most two kinds or directions
    saved = sum(row["saved_bytes"] or 0 for row in summary["layers"])
    assert reserve + output <= saved <= reserve + output + data.nbytes + states
    assert summary["memory"]["peak_bytes"] > reserve + output


def test_a_large_matmul_is_bound_by_compute_and_an_activation_by_bandwidth():
    model = linears(1).append(nn.GELU())
    summary = predict(model, batch=2**16)
    matmul, activation = (rows(summary)[name]["forward"] for name in "01")

    assert (summary["timer"], summary["device"]["name"]) == ("predicted", "NVIDIA L40S")
    assert (matmul["bound"], activation["bound"]) == ("compute", "bandwidth")
    assert matmul["flops_per_s"] == pytest.approx(223e12, rel=0.2)  # the median of that GPU's large measured matmuls
    assert 0.7 < 2 * 2 * 2**16 * WIDTH / activation["time_s"] / 864e9 < 1
    kernel_time = sum(phase["time_s"] for phase in summary["phases"].values())
    assert summary["step_time_s"] == summary["profiled_step_time_s"] == pytest.approx(kernel_time, rel=0.01)
    assert summary["mfu"] == pytest.approx(sum(flops(summary)) / 362e12 / summary["step_time_s"])


def test_a_step_of_tiny_kernels_is_bound_by_launches_on_any_gpu():
    slow, fast = (predict(linears(20, 16), 4, 16, device=device) for device in ("L4", "H100 SXM"))
    assert {rows(slow)["3"][phase]["bound"] for phase in ("forward", "backward")} == {"launch"}
    assert slow["step_time_s"] == pytest.approx(fast["step_time_s"], rel=0.05)
    assert slow["device"]["busy_s"] < slow["step_time_s"] / 2


def test_tf32_follows_torchs_switch():
    plain = predict(linears(), precision=32, device="H100 SXM")
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        fast = predict(linears(), precision=32, device="H100 SXM")
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        if hasattr(torch.backends, "fp32_precision"):  # so that matmuls follow that switch again in later tests
            torch.backends.cuda.matmul.fp32_precision = "none"
    assert [list(summary["device"]["dtype_flops"]) for summary in (plain, fast)] == [["float32"], ["tf32"]]
    assert 4 < plain["step_time_s"] / fast["step_time_s"] < 12  # the peaks are 67 and 495 TFLOP/s


@pytest.mark.parametrize(
    ("device", "dtype", "masked", "back_end"),
    [
        ("L40S", torch.bfloat16, False, "flash"),
        ("L40S", torch.bfloat16, True, "efficient"),
        ("L40S", torch.float32, False, "efficient"),
        ("T4", torch.float16, False, "efficient"),
    ],
)
def test_attention_with_dropout_is_fused_as_on_that_gpu(device, dtype, masked, back_end):
    model = nn.Linear(64, 64, dtype=dtype)

    def step():
        heads = model(torch.empty(2, 4, 128, 64, dtype=dtype))
        mask = torch.ones(128, 128, dtype=torch.bool) if masked else None
        return functional.scaled_dot_product_attention(heads, heads, heads, mask, dropout_p=0.1).sum()

    summary = estimate(model, step, device=device).to_dict()
    assert f"aten::_scaled_dot_product_{back_end}_attention_backward" in operator_names(summary)
    assert flops(summary)[0] == 2 * 2 * 4 * 128 * 64 * (64 + 2 * 128)


def test_the_steps_own_cuda_autocast_applies_and_the_cpu_is_left_as_it_was():
    model, before, dtypes = nn.Linear(8, 8), installed(), []

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            output = model(torch.ones(2, 8))
            dtypes.extend([output.dtype, output.softmax(-1).dtype, output.exp().dtype, output.relu().dtype])
        return output.sum()

    estimate(model, step, device="L40S")
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    assert installed() == before
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.ones(2, 8)).softmax(-1).dtype == torch.bfloat16


def test_without_a_device_the_peak_is_that_of_the_tensors():
    memory = predict(linears(1), 16, optimizer=partial(torch.optim.SGD, momentum=0.9), device=None)["memory"]
    weight, activation = 2 * WIDTH**2, 2 * 16 * WIDTH
    assert memory["peak_bytes"] == pytest.approx(3 * weight + activation, abs=2 * activation)
    assert memory["reserved_bytes"] is memory["fits"] is None


def test_a_described_gpu_is_saved_with_its_figures():
    summary = predict(linears(), device=CARD, dirpath="out")
    assert summary["device"]["peak_flops_per_s"] == {"bfloat16": 200e12} and summary["memory"]["fits"]
    assert load("out").to_dict() == summary


def test_reports_mark_predictions_and_a_comparison_leads_with_the_answer():
    model = linears()
    runs = [estimate(model, partial(summed, model, size), device=CARD, name=str(size)) for size in (8, 2**16)]
    assert [line.split()[:2] for line in str(runs[0]).splitlines()[1:3]] == [["Fits", "yes:"], ["Step", "time"]]
    for report in (str(runs[0]), runs[0].to_html()):
        assert "predicted, mean error" in report and "unprofiled" not in report
    figures = str(compare(runs)).partition("-\n")[2].splitlines()
    assert figures[0].split() == ["Fits", "yes", "no"]
    assert figures[1].split() == ["Batch", "8", "65,536"] and figures[2].startswith("Peak memory")
    assert "are predicted" in compare(runs).to_html()


@pytest.mark.parametrize(("device", "is_noted"), [("L40S", False), ("RTX 4090", True), (CARD, True)])
def test_a_gpu_without_measurements_gets_a_note_with_its_larger_error(device, is_noted):
    assert ("unmeasured-device" in finding_ids(predict(linears(), device=device))) is is_noted


def test_a_device_too_small_for_the_weights_is_named_so():
    model = linears(64)  # 2 GiB
    summary = predict(model, 1, device=CARD)
    assert summary["memory"]["fits"] is False and "weights-do-not-fit" in finding_ids(summary)
    assert largest_batch(model, partial(summed, model), None, "bf16-true", device=CARD) == 0


def test_the_largest_batch_leaves_room_for_the_last_gradients_after_three_steps():
    model, sizes = linears(4), []

    def step(size):
        sizes.append(size)
        return summed(model, size)

    batch = largest_batch(model, step, torch.optim.SGD, device=CARD)
    # Forward ends with the input and four outputs, beside the weights and their gradients.
    limit = (USABLE_MIB * MIB - 2 * 4 * 4 * WIDTH**2) / (5 * 4 * WIDTH)
    assert 0.8 * limit < batch < limit and len(sizes) == 3
    assert predict(model, batch, WIDTH, torch.optim.SGD, None, device=CARD)["memory"]["fits"]


def test_the_largest_batch_is_found_where_the_operators_depend_on_it():
    model = linears(1, 64)

    def step(size):
        chunks = torch.empty(size, 2**14, 64).split(16)
        return sum(model(chunk).square().sum() for chunk in chunks)

    # Each sample's input and output are saved, at 4 MiB each. The backward of a square then makes two results of a
    # chunk's size. The safe margin and fragmentation cost some of the rest.
    limit = (USABLE_MIB - 2 * 16 * 4) / (2 * 4)
    assert 0.85 * limit < largest_batch(model, step, device=CARD) < limit


@pytest.mark.parametrize(("storage", "bits"), [("nf4", 4.127), ("int8", 8)])  # the QLoRA paper's 4 + 0.127
def test_quantized_layers_are_packed_but_the_head_is_not(storage, bits):
    model = linears(4).requires_grad_(False)
    model[0].requires_grad_()
    plain, packed = predict(model, 64), predict(model, 64, quantize=storage)

    sizes = [rows(packed)[name]["param_bytes"] * 8 / WIDTH**2 for name in "0123"]
    assert sizes == pytest.approx([16, bits, bits, 16], rel=2e-3)
    matmul = 2 * 64 * WIDTH**2  # backward has three for inputs, and one for the weight that trains
    assert flops(packed) == (4 * matmul, 4 * matmul, 0) and "quantized" in finding_ids(packed)
    assert packed["memory"]["peak_bytes"] < plain["memory"]["peak_bytes"]
    assert "forward" not in vars(model[1])


@pytest.mark.parametrize("storage", ["nf4", "int8"])
def test_the_backward_of_a_quantized_layer_is_an_input_gradient(storage):
    model = linears(4).requires_grad_(False)
    model[0].requires_grad_()
    matmul = 2 * 64 * WIDTH**2
    gradients = predict(model, 64, quantize=storage)["gradients"]
    assert gradients == {"input_flops": 3 * matmul, "weight_flops": matmul, "unsplit_flops": 0}


def test_a_dequantised_weight_counts_in_the_peak():
    model = linears(3).requires_grad_(False)
    memory = predict(model, 1, quantize="nf4", device=None)["memory"]
    assert memory["peak_bytes"] - memory["param_bytes"] == pytest.approx(2 * WIDTH**2, rel=0.01)


def test_shards_divide_the_state_and_combine_with_quantization():
    model = linears(8)
    shard = predict(model, 64, optimizer=torch.optim.AdamW, shards=4)
    weight_bytes, matmul = 8 * 2 * WIDTH**2 / 4, 2 * 64 * WIDTH**2
    held = [shard["memory"][size] for size in ("param_bytes", "grad_bytes", "optimizer_bytes")]
    assert held == pytest.approx([weight_bytes, weight_bytes, 2 * weight_bytes], rel=1e-5)
    assert flops(shard) == (8 * matmul, 15 * matmul, 0) and "sharded" in finding_ids(shard)

    model[1:].requires_grad_(False)
    bits = 2 * 16 + 6 * 4.127  # the layer that trains and the head are not packed
    shard = predict(model, 64, quantize="nf4", shards=4)
    assert shard["memory"]["param_bytes"] == pytest.approx(bits / 8 * WIDTH**2 / 4, rel=2e-4)


@pytest.mark.parametrize("device", [None, "L40S"])
def test_eager_experts_share_the_tokens_evenly(device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=99, experts_implementation="eager")
    model, tokens = tf.MixtralForCausalLM(config), torch.zeros(2, 32, dtype=torch.long)
    summary = estimate(model, lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW, device=device).to_dict()

    experts = [row for name, row in rows(summary).items() if ".experts" in name]
    assert sum(row["forward"]["flops"] for row in experts) == 2 * (64 * 2) * 3 * 64 * 96  # two for each token
    assert summary["memory"]["grad_bytes"] == summary["memory"]["param_bytes"]
    assert "even-routing" in finding_ids(summary)


@pytest.mark.filterwarnings("ignore:.*(flex_attention|compile)")
@pytest.mark.parametrize("device", [None, "L40S"])
def test_flex_attention_counts_as_its_fused_kernel(device):
    model, attend = nn.Linear(64, 64), torch.compile(flex_attention.flex_attention)

    def step():
        heads = model(torch.empty(2, 4, 512, 64))
        mask = flex_attention.create_block_mask(lambda b, h, query, key: query >= key, None, None, 512, 512, "cuda")
        return attend(heads, heads, heads, block_mask=mask).sum()

    summary = estimate(model, step, precision="bf16-true", device=device).to_dict()
    dense = 2 * 2 * 4 * 512 * 512 * 2 * 64
    outside = rows(summary)["(outside modules)"]
    assert (outside["forward"]["flops"], outside["backward"]["flops"]) == (dense, 2 * dense)
    assert outside["forward"]["executed_flops"] == dense * 513 // 1024
    assert outside["saved_bytes"] == pytest.approx(2 * 2 * 4 * 512 * (2 * 64 + 2), rel=0.01)


class Classifier(lightning.LightningModule):
    def __init__(self, configure):
        super().__init__()
        self.body, self.head, self.configure = nn.Linear(8, 8), nn.Linear(8, 4), configure
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def training_step(self, batch, index):
        scores = self.head(self.body(batch[0]))
        self.log("accuracy", self.accuracy(scores, batch[1]), prog_bar=True)
        return {"loss": functional.cross_entropy(scores, batch[1])}

    def configure_optimizers(self):
        return self.configure(self, torch.optim.AdamW(self.head.parameters()))


def with_scheduler(module, optimizer):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, module.trainer.estimated_stepping_batches)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("configure", [lambda _, optimizer: optimizer, lambda _, one: ([one], []), with_scheduler])
def test_a_lightning_modules_own_methods_serve(configure):
    module, batch = Classifier(configure), (torch.ones(2, 8), torch.tensor([0, 1]))
    result = estimate(module, lambda: module.training_step(batch, 0), module.configure_optimizers, device="L40S")
    summary = result.to_dict()

    assert flops(summary)[0] == 2 * 2 * 8 * (8 + 4)
    assert [rows(summary)[name]["optimizer_bytes"] for name in ("body", "head")] == [0, 2 * 4 * 36 + 2 * 4]
    assert module._trainer is None and "log" not in vars(module)


class LogsItsRate(Classifier):
    def training_step(self, batch, index):
        self.print("step", index)
        rates = [each.param_groups[0]["lr"] for each in (self.optimizers(), self.trainer.optimizers[0])]
        rates += self.lr_schedulers().get_last_lr()
        assert rates == pytest.approx([0.1 / 25] * 3)  # where OneCycleLR starts
        return super().training_step(batch, index)


def test_a_training_step_may_read_its_learning_rate_but_not_optimize():
    module, batch = LogsItsRate(with_scheduler), (torch.ones(2, 8), torch.tensor([0, 1]))
    run = partial(estimate, module, lambda: module.training_step(batch, 0), module.configure_optimizers)
    assert flops(run().to_dict())[0] == 2 * 2 * 8 * (8 + 4)
    assert not {"optimizers", "lr_schedulers", "print"} & set(vars(module))

    module.automatic_optimization = False
    with pytest.raises(InputError, match="manual optimization"):
        run()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "H100"}, "fits several GPUs"),
        ({"device": "cuda"}, "no GPU that we know.*a mapping of its figures"),
        ({"device": 0}, "Give a GPU's name"),
        ({"device": {"memory_gb": 24}}, "lacks 'memory_mib'.*unknown key 'memory_gb'"),
        ({"device": CARD | {"gb_per_s": -1}}, "positive number for 'gb_per_s'"),
        ({"device": CARD | {"memory_mib": 24}}, "has 24 MiB of memory, but the CUDA context alone takes 512"),
        ({"device": CARD | {"architecture": "sm_90"}}, "such as 'sm89'"),
        ({"shards": 0}, "shards=0 is not valid"),
        ({"shards": 2.5}, "shards=2.5 is not valid"),
        ({"quantize": "int4"}, "Choose from nf4, int8"),
        ({"optimizer": lambda: torch.optim.SGD(nn.Linear(1, 1).parameters())}, "parameters that are not the model's"),
    ],
)
def test_wrong_arguments(given, message):
    with pytest.raises(InputError, match=message):
        predict(linears(), **given)


def test_largest_batch_needs_a_step_that_uses_its_size():
    model = linears()
    with pytest.raises(InputError, match="must take the batch size"):
        largest_batch(model, lambda: summed(model, 2), device="L40S")
    with pytest.raises(InputError, match="does not grow with its argument"):
        largest_batch(model, lambda size: summed(model, 2), device="L40S")


def test_no_batch_fits_where_two_samples_are_too_many_and_batch_norm_refuses_one():
    width = 2**15  # 4 GiB of weights
    model = linears(1, width).append(nn.BatchNorm1d(width))
    assert largest_batch(model, lambda size: summed(model, size, width), device=CARD) == 0


def test_a_missing_private_api_is_named(monkeypatch):
    monkeypatch.setattr(fake.ESTIMATES, "needs", (*fake.ESTIMATES.needs, "torch._C:_gone"))
    with pytest.raises(InputError, match=r"estimate needs torch\._C\._gone, a private API"):
        predict(linears())
