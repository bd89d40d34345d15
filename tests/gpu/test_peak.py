"""What is alive at the peak, against the allocator's own figures and against really taking the advice."""

import contextlib
import gc
import re
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof import estimate, load, profile
from lightning_gpuprof.errors import InputError, ProfilerWarning
from lightning_gpuprof.schema.memory import LOSS_CHUNKS
from lightning_gpuprof.units import scaled
from tests.support.training import SEES_SAVED, finding_ids

pytestmark = pytest.mark.gpu

WIDTH, DEPTH = 512, 6
BLOCK_PARAMS = 2 * WIDTH + 8 * WIDTH * WIDTH
MANY, FEW = 32768, 16  # tokens


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.embed = nn.Embedding(job.vocabulary, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, job.vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.job.checkpointing else block(x)
        if not self.job.chunked:
            return self.loss(x, tokens)
        chunks = zip(x.chunk(LOSS_CHUNKS), tokens.chunk(LOSS_CHUNKS), strict=True)
        return sum(checkpoint(self.loss, *chunk, use_reentrant=False) for chunk in chunks)

    def loss(self, x, tokens):
        return functional.cross_entropy(self.head(x), tokens)


@dataclass(frozen=True)
class Job:
    tokens: int = MANY
    vocabulary: int = 256
    checkpointing: bool = False
    chunked: bool = False
    autocast: bool = False
    trained: str = ""  # only parameters with this in their names
    accumulation: int = 1
    optimizer: dict = field(default_factory=dict)


class Training:
    def __init__(self, job):
        gc.collect()
        torch.cuda.empty_cache()
        with torch.device("cuda"):
            self.job, self.model = job, Network(job)
            self.tokens = torch.zeros(job.tokens, dtype=torch.long)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad = job.trained in name
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, **job.optimizer)
        self.trained_bytes = sum(parameter.nbytes for parameter in trained)
        self.steps = 0

    def step(self):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.job.autocast):
            loss = self.model(self.tokens)
        loss.backward()
        self.steps += 1
        if self.steps % self.job.accumulation == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def cycle(self, around=contextlib.nullcontext):
        for _ in range(self.job.accumulation):
            with around():
                self.step()

    def allocators_peak(self):
        self.cycle()
        torch.cuda.reset_peak_memory_stats()
        self.cycle()
        return torch.cuda.max_memory_allocated()

    def profiled(self):
        self.cycle()
        with profile(self.model, steps=range(self.job.accumulation), timer="kernels") as prof:
            torch.cuda.reset_peak_memory_stats()
            self.cycle(prof.step)
        return prof.result


JOBS = {
    "full": Job(),
    "few trained": Job(trained="norm"),
    "checkpointing": Job(checkpointing=True),
    "autocast": Job(autocast=True),
    "accumulation": Job(accumulation=3),
    "foreach": Job(tokens=FEW),
    "fused": Job(tokens=FEW, optimizer={"fused": True}),
    "large vocabulary": Job(vocabulary=32000),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_the_kinds_add_up_to_the_allocators_peak(job):
    training = Training(job)
    summary = training.profiled().to_dict()
    memory, sizes = summary["memory"], summary["memory"]["at_peak"]["bytes"]
    assert sum(sizes.values()) == memory["peak_bytes"] == torch.cuda.max_memory_allocated()
    assert memory["reserved_bytes"] == torch.cuda.max_memory_reserved()
    assert sizes["parameters"] == 4 * (DEPTH * BLOCK_PARAMS + 2 * job.vocabulary * WIDTH)
    assert sizes["optimizer"] == pytest.approx(2 * training.trained_bytes, rel=1e-4)
    assert summary["phases"][memory["at_peak"]["phase"]]["peak_bytes"] == memory["peak_bytes"]
    assert max(sum(moment["bytes"].values()) for moment in memory["timeline"]) == memory["peak_bytes"]
    if job.accumulation > 1:
        assert sizes["gradients"] == training.trained_bytes
    if SEES_SAVED and not job.checkpointing:
        assert max(moment["bytes"]["saved"] for moment in memory["timeline"]) == pytest.approx(
            memory["saved_bytes"], rel=0.02
        )


def test_a_foreach_update_peaks_with_a_copy_of_every_parameter():
    training = Training(JOBS["foreach"])
    at_peak = training.profiled().to_dict()["memory"]["at_peak"]
    assert (at_peak["phase"], at_peak["layer"], at_peak["bytes"]["saved"]) == ("optimizer", None, 0)
    assert at_peak["bytes"]["gradients"] == training.trained_bytes <= at_peak["bytes"]["other"]


def test_a_large_vocabulary_peaks_in_the_backward_of_the_loss():
    job = JOBS["large vocabulary"]
    memory = Training(job).profiled().to_dict()["memory"]
    assert (memory["at_peak"]["phase"], memory["at_peak"]["layer"]) == ("backward", "")
    largest = [(tensor["bytes"], tensor["kind"], tensor["layer"]) for tensor in memory["largest"]]
    logits, hidden = 4 * job.tokens * job.vocabulary, 4 * job.tokens * 4 * WIDTH
    assert sorted(largest[:3]) == [(logits, "other", ""), (logits, "other", ""), (logits, "saved", "")]
    assert largest[3] == (hidden, "saved", "blocks.0.up")


def test_recomputed_tensors_count_as_saved():
    memory = Training(JOBS["checkpointing"]).profiled().to_dict()["memory"]
    inputs, one_block = DEPTH * 4 * MANY * WIDTH, 4 * MANY * 9 * WIDTH
    assert memory["at_peak"]["layer"].startswith(f"blocks.{DEPTH - 1}")
    assert memory["at_peak"]["bytes"]["saved"] == pytest.approx(inputs + one_block, rel=0.01)


CHANGES = {
    "fused-optimizer": {"optimizer": {"fused": True}},
    "chunked-loss": {"chunked": True},
    "checkpointing": {"checkpointing": True},
}


@pytest.mark.parametrize(
    ("job", "ways"),
    [
        (JOBS["foreach"], ["fused-optimizer"]),
        (JOBS["full"], ["checkpointing"]),
        (JOBS["few trained"], ["checkpointing"]),
        (JOBS["autocast"], ["checkpointing"]),
        (JOBS["large vocabulary"], ["chunked-loss"]),
        (Job(vocabulary=32000, autocast=True), ["chunked-loss", "checkpointing"]),
    ],
)
def test_taking_the_advice_frees_what_it_promised(job, ways):
    memory = Training(job).profiled().to_dict()["memory"]
    (saving,) = [saving for saving in memory["savings"] if saving["ways"] == ways]
    changed = replace(job, **{name: value for way in ways for name, value in CHANGES[way].items()})
    assert saving["bytes"] == pytest.approx(memory["peak_bytes"] - Training(changed).allocators_peak(), rel=0.03)
    assert saving["layers"] == (["blocks.*"] if "checkpointing" in ways else [])


def test_an_8_bit_optimizer_frees_three_quarters_of_the_state():
    training = Training(JOBS["fused"])
    (saving,) = training.profiled().to_dict()["memory"]["savings"]
    assert saving["ways"] == ["8-bit-optimizer"]
    assert saving["bytes"] == pytest.approx(0.75 * 2 * training.trained_bytes, rel=0.01)


@contextlib.contextmanager
def limited_to(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_finding_speaks_only_when_memory_is_tight():
    training = Training(JOBS["full"])
    roomy = training.profiled().to_dict()
    assert "memory-tight" not in finding_ids(roomy)
    with limited_to(1.15 * roomy["memory"]["peak_bytes"]):
        findings = training.profiled().to_dict()["findings"]
    (message,) = [finding["message"] for finding in findings if finding["id"] == "memory-tight"]
    assert f"checkpointing blocks.*: about {scaled(roomy['memory']['savings'][0]['bytes'], 'B')} less" in message


@pytest.mark.parametrize("steps", [0, 5], ids=["in the first selected step", "before the selected steps"])
def test_running_out_of_memory_says_what_filled_the_card(steps):
    training = Training(JOBS["full"])
    training.cycle()
    torch.cuda.empty_cache()
    with (
        limited_to(torch.cuda.memory_reserved() + 3.5 * 4 * MANY * 10 * WIDTH),
        pytest.warns(ProfilerWarning) as warned,
        pytest.raises(torch.OutOfMemoryError),
        profile(training.model, steps=steps, dirpath="out") as prof,
    ):
        training.cycle(prof.step)
    (message,) = [str(warning.message) for warning in warned]
    assert "in the forward of layer blocks.3" in message
    assert "GB allowed" in message
    assert f"optimizer state {scaled(2 * training.trained_bytes, 'B')}" in message
    if SEES_SAVED:
        saved = 4 * MANY * WIDTH * (3 * 10 + 1)  # three blocks, and the input of the fourth's norm
        assert float(message.partition("saved for backward ")[2].partition(" GB")[0]) >= round(saved / 1e9, 2)
        assert "Checkpoint the model's blocks" in message
    if steps == 0:
        with pytest.raises(InputError, match="Tensors took"):
            load("out")


def test_the_users_memory_history_goes_on():
    training = Training(JOBS["foreach"])
    training.cycle()
    lengths = []
    for run in (lambda: training.allocators_peak(), lambda: training.profiled()):
        torch.cuda.memory._record_memory_history(context=None)
        try:
            run()
            history = torch.cuda.memory._snapshot()["device_traces"][0]
        finally:
            torch.cuda.memory._record_memory_history(None)
        lengths.append(len([event for event in history if event["action"] == "alloc" and event["size"] > 512]))
    assert lengths[0] == lengths[1] > 0


def test_only_a_step_that_goes_higher_is_explained(tmp_path):
    training = Training(JOBS["foreach"])
    training.cycle()
    with profile(training.model, steps="0-3", dirpath=tmp_path) as prof:
        for _ in range(4):
            training.cycle(prof.step)
    (saved,) = tmp_path.glob("*/rank0.jsonl")
    assert saved.read_text().count('"largest"') == 1


def test_a_foreign_trace_tells_saved_tensors_and_gradients_by_their_lifetimes():
    training = Training(JOBS["full"])
    ours = training.profiled().to_dict()["memory"]
    with torch.profiler.profile(profile_memory=True, with_stack=True) as recording:
        training.step()
    recording.export_chrome_trace("trace.json")
    memory = load("trace.json").to_dict()["memory"]
    sizes = memory["at_peak"]["bytes"]
    assert (memory["peak_bytes"], memory["reserved_bytes"]) == (ours["peak_bytes"], ours["reserved_bytes"])
    assert (sizes["parameters"], sizes["optimizer"]) == (None, None)
    assert sizes["saved"] + sizes["gradients"] + sizes["other"] == memory["peak_bytes"]
    assert sizes["saved"] == pytest.approx(ours["at_peak"]["bytes"]["saved"], rel=0.01)
    assert memory["savings"][0]["bytes"] == pytest.approx(ours["savings"][0]["bytes"], rel=0.01)


def estimated(job, **options):
    with torch.device("meta"):
        model = Network(job)
    tokens, precision = torch.zeros(job.tokens, dtype=torch.long), "bf16-mixed" if job.autocast else "32-true"
    return estimate(model, lambda: model(tokens), torch.optim.AdamW, precision, **options)


@pytest.mark.parametrize("name", ["checkpointing", "autocast", "foreach", "large vocabulary"])
def test_an_estimate_explains_the_peak_as_a_run_does(name):
    real = Training(JOBS[name]).profiled().to_dict()["memory"]
    memory = estimated(JOBS[name], device=torch.cuda.get_device_name()).to_dict()["memory"]
    at_peak, near = memory["at_peak"], 0.01 * real["peak_bytes"]
    assert sum(at_peak["bytes"].values()) == memory["peak_bytes"]
    assert (at_peak["phase"], at_peak["layer"]) == (real["at_peak"]["phase"], real["at_peak"]["layer"])
    for kind in ("parameters", "gradients", "optimizer", "saved"):
        assert at_peak["bytes"][kind] == pytest.approx(real["at_peak"]["bytes"][kind], abs=near)
    assert [saving["ways"] for saving in memory["savings"]][:1] == [saving["ways"] for saving in real["savings"]][:1]


def test_an_estimate_that_does_not_fit_names_a_change_that_makes_it_fit():
    job = Job(tokens=8 * MANY)
    result = estimated(job, device="RTX 4090")
    summary = result.to_dict()
    (message,) = [finding["message"] for finding in summary["findings"] if finding["id"] == "memory-tight"]
    assert summary["memory"]["fits"] is False
    cheapest, listed = re.search(r"cheapest way down is ([^:]+):", message), " ".join(str(result).split())
    assert re.search(rf"Ways down, the cheapest first: With {re.escape(cheapest[1])}", listed, re.IGNORECASE)
    assert "checkpointing blocks.*: about" in message and "run their forward twice" in message
    assert "Memory over the step" in result.to_html()
    after = estimated(replace(job, checkpointing=True), device="RTX 4090").to_dict()
    assert after["memory"]["fits"] is True
    assert "memory-tight" not in finding_ids(after)


def test_a_sharded_estimate_holds_its_shards():
    memory = estimated(JOBS["foreach"], device="L40S", shards=4).to_dict()["memory"]
    shard = 4 * (DEPTH * BLOCK_PARAMS + 2 * JOBS["foreach"].vocabulary * WIDTH) // 4
    most = {kind: max(moment["bytes"][kind] for moment in memory["timeline"]) for kind in memory["at_peak"]["bytes"]}
    assert (most["parameters"], most["gradients"], most["optimizer"]) == (shard, shard, 2 * shard)
