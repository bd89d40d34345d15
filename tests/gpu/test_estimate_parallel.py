"""One rank's predicted peak against DDP, FSDP and ``fully_shard``, under a fake process group."""

import contextlib
import gc
from functools import partial

import pytest
import torch
import transformers as tf
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from lightning_gpuprof import estimate
from lightning_gpuprof.estimation.blocks import repeated_blocks

pytestmark = pytest.mark.gpu
RANKS = 4
FUSED = partial(torch.optim.AdamW, fused=True)


def llama(device, checkpointing=False, frozen=False):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
    with torch.device(device):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, vocab_size=8000, use_cache=False)).train()
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or "q_proj" in name)
    return model


def alone(model, mixed):
    return model


def ddp(model, mixed):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, noop_hook)  # a fake group's all-reduce gives no result
    return wrapped


def fully_shard(model, mixed, mesh=None):
    policy = fsdp.MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) if mixed else ())
    for unit in (*repeated_blocks(model), model):
        fsdp.fully_shard(unit, mp_policy=policy, mesh=mesh)
    return model


def hybrid(model, mixed):
    mesh = torch.distributed.init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, mixed, mesh)


def flat_fsdp(model, mixed):
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy(set(map(type, repeated_blocks(model)))),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32) if mixed else None,
        use_orig_params=True,
    )


SPREAD = {
    alone: {},
    ddp: {"replicas": RANKS},
    fully_shard: {"shards": RANKS},
    flat_fsdp: {"shards": RANKS},
    hybrid: {"shards": 2, "replicas": 2},
}


@contextlib.contextmanager
def fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def real_peak(wrap, shape, mixed, accumulate, optimizer, build):
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    floor = torch.cuda.memory_allocated()
    model, tokens = wrap(build("cuda"), mixed), torch.zeros(shape, dtype=torch.long, device="cuda")
    update = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        for batch in range(accumulate):
            skips_sync = wrap is ddp and batch < accumulate - 1
            with model.no_sync() if skips_sync else contextlib.nullcontext():
                with torch.autocast("cuda", torch.bfloat16, enabled=mixed and "shards" not in SPREAD[wrap]):
                    loss = model(tokens, labels=tokens).loss
                loss.backward()
        update.step()
        update.zero_grad()
    return torch.cuda.max_memory_allocated() - floor


def peaks(wrap, shape, mixed, accumulate, optimizer=FUSED, build=llama):
    """The predicted one, and the allocator's."""
    model, tokens = build("meta"), torch.zeros(shape, dtype=torch.long)
    options = {"device": torch.cuda.get_device_name(), "accumulate": accumulate, **SPREAD[wrap]}
    result = estimate(
        model, lambda: model(tokens, labels=tokens).loss, optimizer, "bf16-mixed" if mixed else None, **options
    )
    with fake_group():
        return result.to_dict()["memory"]["peak_bytes"], real_peak(wrap, shape, mixed, accumulate, optimizer, build)


@pytest.mark.simulated()
def test_peaks_are_within_three_percent():
    cases = [
        (alone, (4, 512), True, 3),
        (alone, (1, 128), True, 1, torch.optim.Adafactor),
        (ddp, (4, 512), True, 2),
        (fully_shard, (4, 512), True, 2),
        (fully_shard, (1, 128), False, 1, torch.optim.AdamW),
        (fully_shard, (4, 512), True, 1, FUSED, partial(llama, checkpointing=True, frozen=True)),
        (flat_fsdp, (4, 512), True, 2),
        (hybrid, (4, 512), True, 1),
    ]
    for case in cases:
        predicted, real = peaks(*case)
        assert predicted == pytest.approx(real, rel=0.03), case


@pytest.mark.simulated()
def test_a_lightning_module_peaks_as_under_its_trainer():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))

        def training_step(self, batch, index):
            return self.layers(batch).sum()

        def configure_optimizers(self):
            return FUSED(self.parameters())

    task, batch = Task(), torch.zeros(2048, 2048)  # as many bytes are saved as the gradients take
    device = torch.cuda.get_device_name()
    memory = estimate(task, lambda: task.training_step(batch, 0), task.configure_optimizers, device=device).to_dict()[
        "memory"
    ]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(accelerator="gpu", devices=1, max_epochs=1, **quiet).fit(
        task, torch.utils.data.DataLoader([batch] * 3, batch_size=None)
    )
    assert memory["peak_bytes"] == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.03)
    assert memory["at_peak"]["bytes"]["gradients"] == 4 * 16 * (2048 + 1) * 2048
