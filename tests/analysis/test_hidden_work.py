"""Work that goes past torch's operators is marked, and work that is known to hold no matmul is not."""

import ctypes

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof.analysis.flops import registry
from tests.support.one_step import summary_of
from tests.support.training import flops, rows

WEIGHT = torch.eye(8)
MATMUL = 2 * 4 * 8 * 8


def function(forward, backward=None, name="Custom"):
    methods = {"forward": lambda ctx, x: forward(x), "backward": lambda ctx, grad: (backward or forward)(grad)}
    return type(name, (torch.autograd.Function,), {key: staticmethod(value) for key, value in methods.items()}).apply


def in_numpy(x):
    return torch.from_numpy(x.detach().numpy() @ WEIGHT.numpy())


def own_kernel(x, allocate=torch.empty_like):
    x = x.contiguous()
    out = allocate(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def data():
    return torch.ones(4, 8, requires_grad=True)


@pytest.mark.parametrize(
    ("work", "seen"),
    [
        (in_numpy, 0),
        (lambda x: torch.tensor(x.detach().numpy() @ WEIGHT.numpy()), 0),
        (own_kernel, 0),
        (lambda x: own_kernel(x, torch.zeros_like), 0),
        (lambda x: own_kernel(x) @ WEIGHT, MATMUL),
        (lambda x: in_numpy(x @ WEIGHT), MATMUL),
    ],
    ids=["numpy", "copied from numpy", "kernel", "kernel that adds up", "kernel and matmul", "matmul and numpy"],
)
def test_a_function_that_hides_its_work_is_marked_and_listed_in_both_passes(work, seen):
    summary = summary_of(lambda x: function(work)(x) @ WEIGHT, data())
    assert flops(summary) == (MATMUL + seen, MATMUL + seen, 0)
    assert {entry["op"] for entry in summary["uncounted"]} == {"Custom", "CustomBackward"}
    assert all(entry["time_s"] > 0 for entry in summary["uncounted"])
    for phase in ("forward", "backward"):
        assert not summary["phases"][phase]["complete"] and not rows(summary)["layer"][phase]["complete"]


def test_a_layer_that_multiplies_in_numpy_is_marked():
    summary = summary_of(in_numpy, data())
    assert summary["uncounted"] == [{"op": "(NumPy)", "time_s": None}]
    assert rows(summary)["layer"]["forward"]["flops"] is None


@torch.library.custom_op("hidden_work_test::half_hidden", mutates_args=())
def half_hidden(x: torch.Tensor) -> torch.Tensor:
    return in_numpy(x @ WEIGHT)


def test_a_custom_operator_is_marked_although_it_shows_one_of_its_matmuls():
    summary = summary_of(half_hidden, torch.ones(4, 8))
    assert flops(summary)[0] == MATMUL
    assert [entry["op"] for entry in summary["uncounted"]] == ["hidden_work_test::half_hidden"]


def logs_and_assigns(x):
    x.detach().numpy()
    return x * torch.tensor(2.0)


def reads_sizes(x):
    first, _ = torch.tensor([1, 3]).tolist()
    x = x.clone()
    x[:first] = 0
    return x


OPEN_WORK = {
    "straight-through": function(torch.round, lambda grad: grad),
    "reversal": function(lambda x: x.view_as(x), torch.neg),
    "stop": function(torch.clone, torch.zeros_like),
    "constant": function(lambda x: x * torch.tensor(2.0)),
    "dropout": function(lambda x: x * torch.empty_like(x).bernoulli_()),
    "copy": function(lambda x: torch.empty_like(x).copy_(x)),
    "matmul into a buffer": function(lambda x: torch.mm(x, WEIGHT, out=torch.empty(4, 8))),
    "zeros to add to": function(lambda x: torch.zeros_like(x) + x),
    "checkpoint": lambda x: checkpoint(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), x, use_reentrant=True),
    "checkpoint, not reentrant": lambda x: checkpoint(nn.Linear(8, 8), x, use_reentrant=False),
    "a logged value": logs_and_assigns,
    "sizes as a list": reads_sizes,
    "a known kernel": function(own_kernel, name="LigerRMSNormFunction"),
}


@pytest.mark.parametrize("name", OPEN_WORK)
def test_work_that_torch_does_or_that_is_known_is_not_marked(name):
    summary = summary_of(OPEN_WORK[name], data())
    assert not summary["uncounted"]
    assert all(cost["complete"] for cost in summary["phases"].values())


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("bitsandbytes::dequantize_4bit", True),
        ("bitsandbytes::int8_vectorwise_quant", True),
        ("torchao::triton_fp8_blockwise_act_quant_lhs", True),
        ("torchvision::roi_align", True),
        ("triton_red_fused_add_mean_mul_pow_rsqrt_0", True),
        ("triton_red_fused_bmm_0", False),
        ("triton_tem_fused_mm_0", False),
        ("torchao::triton_rht_quantize_row_col", False),  # a Hadamard transform is a matmul
        ("torchao::quant_llm_linear", False),
        ("torchvision::deform_conv2d", False),
        ("mylib::quantize_and_multiply", False),
    ],
)
def test_which_libraries_operators_hold_no_matmul(name, known):
    assert (registry.holds_no_matmul(name), registry.hides_work(name)) == (known, not known)
