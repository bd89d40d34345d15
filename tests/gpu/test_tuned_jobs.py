"""Fine-tuning with transformers and peft: ordinary jobs get no advice on the model, and advice gains what it says."""

import gc
import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_gpuprof import TransformersProfiler, profile
from tests.support.planted import advice_in

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("simulation"),
    pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable"),
]

OF_THE_HOST = {"launch-bound", "host-sync", "host-work"}  # a fast one is not to be had in a test


def language_model(family="Llama", **options):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=2, vocab_size=8000, use_cache=False, **sizes, **options
    )
    with torch.device("cuda"):
        return getattr(transformers, f"{family}ForCausalLM")(config).bfloat16().train()


def lora(reentrant=None, **options):
    model = peft.get_peft_model(language_model(), peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], **options))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def trained(model):
    gc.collect()  # the last job's model
    torch.cuda.reset_peak_memory_stats()
    ids = torch.zeros(8, 2048, dtype=torch.int64, device="cuda")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    with profile(model, 1) as profiler:
        for _ in range(2):
            with profiler.step():
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return profiler.result.to_dict()


def advice(summary):
    return {finding["id"]: finding for finding in advice_in(summary) if finding["id"] not in OF_THE_HOST}


def gained_s(before, after):
    return before["device"]["busy_s"] - after["device"]["busy_s"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_is_only_told_that_it_needs_no_checkpointing(reentrant):
    before, after = trained(lora(reentrant)), trained(lora())
    (finding,) = advice(before).values()
    assert finding["id"] == "needless-checkpointing" and "gradient_checkpointing=False" in finding["message"]
    assert advice(after) == {}
    assert finding["saves_s"] == pytest.approx(gained_s(before, after), rel=0.2)
    assert after["memory"]["peak_bytes"] <= float(re.search(r"at most about ([\d.]+) GB", finding["message"])[1]) * 1e9


def test_a_tuned_lora_job_under_the_trainer_gets_no_advice_at_all():
    """Its batches are large enough to keep the GPU busy on any host."""
    gc.collect()
    ids, profiler = torch.zeros(2048, dtype=torch.int64), TransformersProfiler(steps="2-3")
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    tuned = {"bf16": True, "logging_nan_inf_filter": False, "accelerator_config": {"non_blocking": True}}
    sizes = {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 2, "max_steps": 5}
    arguments = transformers.TrainingArguments("out", **quiet, **tuned, **sizes)
    rows = [{"input_ids": ids, "labels": ids}] * 640
    transformers.Trainer(lora(), arguments, train_dataset=rows, callbacks=[profiler]).train()
    assert advice_in(profiler.result.to_dict()) == []


@pytest.mark.parametrize("compiled", [False, True])
def test_a_head_on_a_frozen_backbone_gets_no_advice(compiled):
    model = language_model().requires_grad_(False)
    model.lm_head.requires_grad_(True)
    if compiled:
        torch.compiler.reset()
        for block in model.model.layers:
            block.compile(backend="aot_eager")
    assert advice(trained(model)) == {}


def test_lora_that_needs_its_checkpointing_gets_no_advice(request):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(trained(lora())["memory"]["peak_bytes"] / total)
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    assert advice(trained(lora(reentrant=True))).keys() <= {"memory-tight"}


def test_late_adapters_gain_what_is_said_from_an_input_without_a_gradient():
    before = trained(lora(reentrant=True, layers_to_transform=[1]))
    finding = advice(before)["backward-depth"]
    assert "use_reentrant=False. Then call disable_input_require_grads()" in finding["message"]
    model = lora(reentrant=False, layers_to_transform=[1])
    model.disable_input_require_grads()
    after = trained(model)
    assert "backward-depth" not in advice(after)
    assert after["memory"]["grad_bytes"] == before["memory"]["grad_bytes"]
    assert finding["saves_s"] == pytest.approx(gained_s(before, after), rel=0.3)


@pytest.mark.parametrize(("family", "fires"), [("Llama", True), ("Bloom", False), ("Gemma2", False)])
def test_eager_attention_is_advice_only_where_torchs_can_replace_it(family, fires):
    """Bloom has no switch, and Gemma 2 caps its scores."""
    assert ("unfused-attention" in advice(trained(language_model(family, attn_implementation="eager")))) == fires


def test_attention_that_torch_itself_runs_unfused_is_not_told_to_use_torchs():
    with sdpa_kernel(SDPBackend.MATH):
        assert "unfused-attention" not in advice(trained(language_model()))
