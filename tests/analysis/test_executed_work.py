"""Calls whose shapes are not their work."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from tests.support.one_step import summary_of
from tests.support.training import finding_ids, flops, rows

M, K, N = 4, 32, 16
MATMUL = 2 * M * K * N


def test_a_complex_multiply_add_is_eight_flops():
    x, weight = (torch.randn(shape, dtype=torch.complex64, requires_grad=True) for shape in ((4, 8, 5), (8, 6, 5)))
    summary = summary_of(lambda: torch.einsum("bim,iom->bom", x, weight).abs())
    assert flops(summary) == (8 * 4 * 8 * 6 * 5, 2 * 8 * 4 * 8 * 6 * 5, 0)


def test_a_complex_convolution_counts_the_three_real_ones_that_torch_runs():
    layer = nn.Conv1d(2, 3, 4, bias=False, dtype=torch.complex64).requires_grad_(False)
    assert flops(summary_of(layer, torch.ones(1, 2, 8, dtype=torch.complex64)))[0] == 3 * 2 * 5 * 2 * 3 * 4


def test_causal_attention_keeps_its_dense_flops_and_is_rated_on_the_executed_ones():
    length, size = 64, 16
    x = torch.randn(1, 2, length, size, requires_grad=True)
    summary = summary_of(lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True), peak_tflops=1)
    per_pair = 2 * 2 * (size + size)
    for phase, passes in (("forward", 1), ("backward", 2)):
        for cost in (summary["phases"][phase], rows(summary)["layer"][phase]):
            assert cost["flops"] == passes * per_pair * length * length
            assert cost["executed_flops"] == passes * per_pair * length * (length + 1) // 2
            assert cost["peak_share"] == pytest.approx(cost["executed_flops"] / cost["time_s"] / 1e12)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention_counts_its_matmuls():
    x = torch.randn(1, 2, 16, 16)
    flex_attention(x, x, x)  # the first call traces it
    summary = summary_of(lambda: flex_attention(x, x, x))
    assert flops(summary)[0] == 2 * 2 * 2 * 16 * 16 * 16 and not summary["uncounted"]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the CPU has no grouped matmul")
def test_rows_beyond_the_last_offset_are_no_work():
    x, experts = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((64, 16), (2, 16, 32)))
    ends = torch.tensor([8, 16], dtype=torch.int32)
    summary = summary_of(lambda: torch._grouped_mm(x, experts, ends)[:16])
    assert flops(summary) == (2 * 16 * 16 * 32, 2 * 2 * 16 * 16 * 32, 0)
    assert summary["gradients"]["unsplit_flops"] in (0, flops(summary)[1])
    assert "upper-bound" not in finding_ids(summary)


def on(device, function, *shapes):
    return lambda: function(*(torch.empty(shape, device=device) for shape in shapes))


def on_fake_tensors():
    with FakeTensorMode():
        for _ in range(2):  # the second comes from a cache
            torch.empty(M, K) @ torch.empty(K, N)


NO_WORK = {
    "meta mm": on("meta", torch.mm, (M, K), (K, N)),
    "meta linear": on("meta", F.linear, (2, M, K), (N, K), (N,)),
    "meta baddbmm": on("meta", torch.baddbmm, (N,), (2, M, K), (2, K, N)),
    "meta vectors": on("meta", lambda a, b: (a @ b) @ (a @ b), (M, K), (K,)),
    "meta convolution": on("meta", F.conv2d, (1, 2, 5, 5), (3, 2, 3, 3)),
    "meta attention": on("meta", F.scaled_dot_product_attention, *[(1, 2, M, K)] * 3),
    "meta backward": on("meta", lambda a, b: F.conv1d(a.requires_grad_(), b).sum().backward(), (1, 2, 5), (3, 2, 3)),
    "fake": on_fake_tensors,
    "sizes that do not fit": on("cpu", F.linear, (M, K), (K, N), (K,)),
    "batches that do not fit": on("cpu", torch.bmm, (2, M, K), (3, K, N)),
    "channels that do not fit": on("cpu", F.conv2d, (1, 4, 5, 5), (3, 2, 3, 3)),
    "a kernel larger than the image": on("cpu", F.conv2d, (1, 2, 2, 2), (3, 2, 5, 5)),
    "two dtypes": on("cpu", lambda a, b: a @ b.double(), (M, K), (K, N)),
}


@pytest.mark.parametrize("name", NO_WORK)
def test_a_matmul_that_did_not_run_is_not_counted(name):
    def beside_a_real_one():
        with contextlib.suppress(RuntimeError):
            NO_WORK[name]()
        return torch.ones(M, K) @ torch.ones(K, N)

    summary = summary_of(beside_a_real_one)
    assert flops(summary) == (MATMUL, 0, 0) and not summary["uncounted"]


def subclass(tensor, **implementations):
    """A tensor that runs the named operators in its own way."""

    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            args = tree_map_only(Wrapper, lambda _: tensor, args)
            return implementations.get(operator.overloadpacket.__name__, operator)(*args, **kwargs or {})

    return torch.Tensor._make_wrapper_subclass(Wrapper, tensor.shape, dtype=tensor.dtype)


def test_ring_attention_counts_every_chunk():
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    local = torch.randn(1, 2, 32, 16)

    def around_the_ring(query, key, value):
        return [attend(query, key, value) for _ in range(4)][-1]

    query = subclass(local, _scaled_dot_product_flash_attention_for_cpu=around_the_ring)
    assert flops(summary_of(lambda: attend(query, local, local)))[0] == 4 * 2 * 2 * 32 * 32 * (16 + 16)


def test_a_subclass_is_rated_in_the_dtype_of_the_innermost_call():
    in_int8 = subclass(torch.ones(M, K), mm=lambda a, b: torch._int_mm(a.char(), b.char()).float())
    summary = summary_of(torch.mm, in_int8, torch.ones(K, N))
    assert summary["device"]["dtype_flops"] == {"int8": MATMUL}


def test_a_subclass_that_does_less_work_counts_less():
    low_rank = subclass(torch.ones(K, N), mm=lambda a, _: a @ torch.ones(K, 2) @ torch.ones(2, N))
    assert flops(summary_of(torch.mm, torch.ones(M, K), low_rank))[0] == 2 * M * 2 * (K + N)


def test_a_dtensor_counts_its_local_work_also_while_it_works_out_its_sharding():
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (4,))
        x = DTensor.from_local(torch.ones(M, K), mesh, [Replicate()])
        weight = DTensor.from_local(torch.ones(K, N), mesh, [Shard(1)])
        assert flops(summary_of(lambda: (x @ weight).to_local()))[0] == MATMUL
    finally:
        torch.distributed.destroy_process_group()
