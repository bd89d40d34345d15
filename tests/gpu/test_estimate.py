"""Predicted memory against torch's own allocator, and a prediction beside a real run."""

import random
from functools import partial
from math import ceil

import pytest
import torch
from torch import nn

from lightning_gpuprof import compare, estimate, profile
from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.events import Allocation, Free
from lightning_gpuprof.estimation.request import capacity_bytes, gpu_of
from tests.support import memory_cases
from tests.support.memory_cases import CASES, SCRIPTS, Case, predicted_batch, predicted_memory, real_peaks, really_fits

pytestmark = pytest.mark.gpu
ADA = {"name": "NVIDIA GeForce RTX 4080", "capability": 89, "memory_mib": capacity_bytes(gpu_of("RTX 4080")) // 2**20}
ADA_24_GB = ADA | {"name": "NVIDIA GeForce RTX 4090", "memory_mib": capacity_bytes(gpu_of("RTX 4090")) // 2**20}
# The estimate orders some allocations of one operator otherwise than CUDA does. In older releases of torch that puts
# the encoder off by one segment, of at most this size.
RESERVED_SLACK_BYTES = 64 * 2**20 if torch.__version__ < "2.14" else 0
CHECKED = ["Llama, bf16-mixed", "Llama, LoRA, checkpointing", "ResNet-18, 16-mixed", "Transformer encoder"]


@pytest.mark.simulated()
def test_the_replay_follows_the_allocator_to_the_byte():
    generator, events, alive = random.Random(0), [], []
    for identity in range(400):
        events.append(Allocation(identity, int(2 ** generator.uniform(6, 26))))
        alive.append(identity)
        while alive and generator.random() < 0.48:
            events.append(Free(alive.pop(generator.randrange(len(alive)))))
    events += map(Free, alive)

    tensors = {}
    for event in events * 3:
        if event is events[0]:
            torch.cuda.reset_peak_memory_stats()
        if isinstance(event, Free):
            del tensors[event.identity]
        else:
            tensors[event.identity] = torch.empty(event.size, dtype=torch.uint8, device="cuda")

    replay = allocator.replay([], events, 2**40)
    assert replay.peak_bytes == torch.cuda.max_memory_allocated()
    assert replay.reserved_bytes == torch.cuda.max_memory_reserved()


@pytest.mark.simulated()
def test_peaks_are_within_two_percent():
    for name in CHECKED:
        memory = predicted_memory(CASES[name], torch.cuda.get_device_name())
        allocated, reserved = real_peaks(CASES[name], CASES[name].batch)
        assert memory["peak_bytes"] == pytest.approx(allocated, rel=0.02), name
        assert memory["reserved_bytes"] == pytest.approx(reserved, rel=0.05, abs=RESERVED_SLACK_BYTES), name


@pytest.mark.simulated(**ADA)
def test_the_largest_batch_fits_and_twelve_percent_more_does_not():
    case = CASES["Transformer encoder"]
    batch = predicted_batch(case, ADA["name"])
    assert really_fits(case, batch) and not really_fits(case, ceil(batch * 1.12))


@pytest.mark.simulated(**ADA_24_GB)
def test_the_largest_batch_runs_however_the_script_casts_and_loops():
    sizes = {"num_hidden_layers": 8, "hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 5632}
    case = Case(partial(memory_cases.llama, 32000, **sizes), memory_cases.text, 1, memory_cases.FUSED, "bf16-true")
    batch = predicted_batch(case, ADA_24_GB["name"])
    assert [name for name, script in SCRIPTS.items() if not really_fits(case, batch, script)] == []
    assert not really_fits(case, ceil(batch * 1.25))


@pytest.mark.simulated()
def test_shards_are_within_five_percent_of_fully_shard():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    case = Case(partial(memory_cases.llama, num_hidden_layers=4), memory_cases.text, 1)
    model = memory_cases.on_meta(case)
    step = partial(case.loss, model, 1, "cpu")
    predicted = estimate(model, step, case.optimizer, device=torch.cuda.get_device_name(), shards=4).to_dict()["memory"]

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    mesh = torch.distributed.init_device_mesh("cuda", (4,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cuda")
    optimizer = case.optimizer(model.parameters())
    for _ in range(2):
        case.loss(model, 1, "cuda").backward()
        optimizer.step()
        optimizer.zero_grad()
    assert predicted["peak_bytes"] == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.05)


class Slow(nn.Module):
    def forward(self, data):
        torch.cuda._sleep(10**7)
        return data.relu()


def test_a_real_run_beside_its_prediction_shows_the_slow_layer():
    def build(activation):
        return nn.Sequential(nn.Linear(4096, 4096, device="cuda"), activation)

    data, model = torch.ones(4096, 4096, device="cuda"), build(nn.ReLU())
    predicted = estimate(model, lambda: model(data).sum(), device=torch.cuda.get_device_name(), name="predicted")
    slow = build(Slow())
    with profile(slow, steps=0, name="real") as profiler, profiler.step():
        slow(data).sum().backward()

    assert profiler.result.to_dict()["timer"] == "kernels"
    table = str(compare([predicted, profiler.result])).partition("Layers of real that are slower than predicted")[2]
    assert table.splitlines()[3].split()[:2] == ["1", "forward"]
