"""What ``plan -- COMMAND`` makes of a script at its first batch. Each script runs in a fork."""

import collections
import dataclasses
import functools
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import lightning
import numpy
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpuprof import GPUProfiler, estimate, methods
from lightning_gpuprof.capture.device import cuda_tf32_allowed
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.integrations.first_batch import attachment
from lightning_gpuprof.integrations.first_batch.batches import FirstBatch
from lightning_gpuprof.isolation import ending, inside, launch, layout
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.planning import planner
from lightning_gpuprof.planning.planner import plan as real_plan
from lightning_gpuprof.planning.workload import ScriptSettings
from lightning_gpuprof.schema.plan import Answer, Question
from tests.integrations.test_trl import build_tokenizer
from tests.support.forks import exit_codes, stderr_of
from tests.support.training import flops

DEVICE = "L40S"
BATCH, IN, HIDDEN, OUT = 6, 32, 64, 10
WEIGHTS = IN * HIDDEN + HIDDEN * OUT
TOKENS, VOCABULARY = 48, 512


def figures(model, step, optimizer, precision):
    summary = estimate(model, step, optimizer, precision, device=DEVICE).to_dict()
    return {
        "forward": flops(summary)[0],
        "recompute": flops(summary)[2],
        "peak": summary["memory"]["peak_bytes"],
        "time": summary["step_time_s"],
        "state": summary["memory"]["optimizer_bytes"],
    }


def estimated(workload, size=None):
    script = workload.script
    return figures(workload.model, lambda: workload.step(size or script.batch), workload.optimizer, script.precision)


@pytest.fixture
def planned(tmp_path):
    """Runs a script in an empty folder, which must stay so. Gives what `look` makes of its workload, or the message."""
    private = tempfile.TemporaryDirectory()  # with a path that is short enough for a loader's sockets
    status = Path(private.name).resolve()
    (status / layout.TEMPORARY).mkdir()
    launch._lay_out(status, [str(status)])

    def run(script, look=lambda workload: workload.script, **variables):
        folder = tmp_path / "folder"

        def plan(workload, _question, _progress):
            (status / "seen").write_bytes(pickle.dumps(look(workload)))
            return Answer(model=workload.name, params=0, sample=workload.sample)

        def job():
            sys.stderr = sys.__stderr__
            os.chdir(folder)
            os.environ.update(run_status.plan_variables(status, Question(devices=[DEVICE])), **variables)
            os.environ["LIGHTNING_GPUPROF"] = "0"
            planner.plan, ending._LAUNCHER_S = plan, 0
            os.environ[layout.VARIABLE] = str(status)
            inside.enter()
            attachment.attach()
            try:
                script()
            finally:
                Path("the script went on").touch()

        folder.mkdir(exist_ok=True)
        before = {path: path.read_bytes() for path in folder.iterdir()}
        exit_codes(job)
        outcome = run_status.outcome(status)
        assert outcome is not None, stderr_of(0)
        assert sorted(folder.iterdir()) == sorted(before)
        assert all(path.read_bytes() == content for path, content in before.items())
        assert not [*status.rglob("the script went on"), *status.rglob("a real forward ran")]
        print(stderr_of(0))
        return pickle.loads((status / "seen").read_bytes()) if isinstance(outcome, Answer) else outcome

    with private:
        yield run


def make_task(package=lightning):
    class Task(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(IN, HIDDEN, bias=False), nn.Linear(HIDDEN, OUT, bias=False)
            self.example_input_array = torch.ones(1, IN)

        def forward(self, x):
            hidden = self.body(x)
            if type(hidden) is torch.Tensor:
                Path("a real forward ran").touch()
            return self.head(hidden)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return Task


Task = make_task()


def loader(size=BATCH, **options):
    return DataLoader(TensorDataset(torch.ones(100, IN), torch.zeros(100, dtype=torch.long)), size, **options)


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_a_lightning_script_for_four_gpus_is_planned_as_written(planned, package):
    def script():
        with torch.device("cuda"):
            task = make_task(package)().cuda()
        task.register_buffer("scale", torch.ones(1, device="cuda:1").to(0))
        trainer = package.Trainer(
            accelerator="gpu",
            devices=4,
            strategy="fsdp",
            precision="16-mixed",
            accumulate_grad_batches=3,
            callbacks=[GPUProfiler()],
            profiler="pytorch",
        )
        trainer.logger.log_hyperparams({"rate": 1})
        print(trainer.validate(task, loader())[0]["loss"])
        trainer.fit(task, loader(pin_memory=True, num_workers=1), loader(), ckpt_path="missing.ckpt")

    task, batch = Task(), next(iter(loader()))
    direct = figures(task, lambda: task.training_step(batch, 0), task.configure_optimizers, "16-mixed")
    written, own, doubled, rest = planned(
        script, lambda load: (load.script, estimated(load), estimated(load, 2 * BATCH), (load.sample, load.notes))
    )
    assert written == ScriptSettings(trainer="lightning", precision="16-mixed", batch=BATCH, accumulate=3, gpus=4)
    assert own == pytest.approx(direct, rel=0.02)
    assert (own["forward"], doubled["forward"]) == (2 * BATCH * WEIGHTS, 4 * BATCH * WEIGHTS)
    assert rest == (str(IN), ())


@pytest.mark.parametrize(
    ("options", "variables", "gpus", "precision"),
    [
        (lambda: {"devices": [0, 2], "num_nodes": 3, "precision": 16}, {}, 6, "16-mixed"),
        (lambda: {"devices": "0,1,2", "strategy": "deepspeed_stage_2", "precision": "bf16-true"}, {}, 3, "bf16-true"),
        (lambda: {"strategy": "ddp_spawn"}, {"WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "1"}, 8, "32-true"),
        (lambda: {"plugins": lightning.pytorch.plugins.HalfPrecision("16-true")}, {}, 1, "16-true"),
        (
            lambda: {
                "devices": torch.cuda.device_count(),
                "precision": "bf16-mixed" if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else 32,
            },
            {},
            1,
            "bf16-mixed",
        ),
    ],
)
def test_devices_and_precision_in_each_spelling(planned, options, variables, gpus, precision):
    script = planned(lambda: lightning.Trainer(**options()).fit(Task(), loader()), **variables)
    assert (script.gpus, script.precision) == (gpus, precision)


def test_lightning_cli_with_its_own_optimizer_a_data_module_and_hooks(planned):
    from lightning.pytorch.cli import LightningCLI

    class Late(Task):
        def configure_model(self):
            self.extra = nn.Linear(OUT, OUT, bias=False)

        def forward(self, x):
            return self.extra(super().forward(x))

    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.previews = iter(loader(50))
            next(self.previews)

        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [torch.cat([part, part]) for part in batch]

    def script():
        sys.argv = ["train.py", "fit", "--trainer.logger=false", "--optimizer=SGD", "--optimizer.momentum=0.9"]
        LightningCLI(Late, Data, seed_everything_default=False)

    batch, found = planned(script, lambda workload: (workload.script.batch, estimated(workload)))
    assert batch == BATCH
    assert found["forward"] == 2 * 2 * BATCH * (WEIGHTS + OUT * OUT)
    assert found["state"] == 4 * WEIGHTS  # the CLI makes its optimizer before `configure_model` runs


@pytest.mark.parametrize("part", ["head", "body"])
def test_the_optimizer_follows_a_method(planned, part):
    class Partial(Task):
        def configure_optimizers(self):
            trainable = [each for each in getattr(self, part).parameters() if each.requires_grad]
            return torch.optim.SGD(trainable, momentum=0.9)

    def script():
        task = Partial().requires_grad_(False)
        getattr(task, part).requires_grad_(True)
        lightning.Trainer().fit(task, loader())

    def states(workload):
        found = {"own": estimated(workload)["state"]}
        for name in ("full", "head"):
            with methods.applied(methods.parse(name), workload.model):
                found[name] = estimated(workload)["state"]
        return found

    own = {"head": HIDDEN * OUT, "body": IN * HIDDEN}[part]
    assert planned(script, states) == {"own": 4 * own, "full": 4 * WEIGHTS, "head": 4 * HIDDEN * OUT}


def whole_plan(workload):
    return real_plan(workload, Question(devices=[DEVICE]), lambda *_: None)


def test_a_step_that_logs_and_saves_writes_nothing(planned, tmp_path):
    class Saving(Task):
        def save_pretrained(self, folder):
            os.close(os.open(folder, os.O_CREAT))

        def training_step(self, batch, batch_idx):
            with open("log.txt", "a") as log, open("labels.txt") as labels:
                log.write(Path("labels.txt").read_text())
                assert labels.read() == "an earlier run's"
            Path("new.txt").write_text("step 0")
            os.remove("last.pt")
            os.makedirs("new")
            torch.save(self.state_dict(), "new/last.pt")
            Path("new/last.pt").replace("last.pt")
            self.save_pretrained("best")
            return super().training_step(batch, batch_idx)

    (tmp_path / "folder").mkdir()
    for name in ("log.txt", "labels.txt", "last.pt"):
        (tmp_path / "folder" / name).write_text("an earlier run's")
    assert planned(lambda: lightning.Trainer().fit(Saving(), loader()), estimated)["forward"] == 2 * BATCH * WEIGHTS


def test_lazy_layers_get_their_shapes(planned):
    class Lazy(Task):
        def forward(self, x):
            return self.head(self.body(x))

    def script():
        task = Lazy()
        task.body = nn.LazyLinear(HIDDEN, bias=False)
        lightning.Trainer().fit(task, loader())

    assert planned(script, whole_plan).params == WEIGHTS


def test_what_a_script_adds_beyond_its_first_eager_step_is_told(planned):
    from lightning.pytorch.callbacks import BackboneFinetuning

    def script():
        task = Task()
        task.backbone = task.body
        task.head.compile()
        lightning.Trainer(callbacks=[BackboneFinetuning()], max_epochs=20).fit(task, loader())

    answer = planned(script, whole_plan)
    trained = {plan.method: plan.trainable_params for plan in answer.plans}
    assert (trained["script"], trained["full"]) == (HIDDEN * OUT, WEIGHTS)
    assert {"unfreezes-later", "not-compiled"} <= {note.id for note in answer.notes}


@pytest.mark.parametrize(("options", "copied"), [({"device": None}, 4 * WEIGHTS), ({}, 0)], ids=["GPU", "CPU"])
def test_a_callbacks_copy_of_the_weights_counts_if_it_is_on_the_gpu(planned, options, copied):
    def script():
        averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.1, **options)
        lightning.Trainer(callbacks=[averaging], max_epochs=20).fit(Task(), loader())

    answer, alone = planned(script, lambda workload: (whole_plan(workload), estimated(workload)))
    (own,) = (plan for plan in answer.plans if plan.as_written)
    assert own.peak_bytes - alone["peak"] == copied
    notes = {note.id: note.message for note in answer.notes}
    assert (f"{4 * WEIGHTS / 1000:.1f} kB" in notes.get("callback-weights", "")) == bool(copied)


def test_a_lightning_script_is_planned_for_its_longest_batch(planned):
    class Sequences(Task):
        def training_step(self, batch):
            return self(batch).sum()

    def script():
        samples = [torch.ones(length, IN) for length in (3, 11, 5) for _ in range(BATCH)]
        lightning.Trainer().fit(Sequences(), DataLoader(samples, BATCH))

    assert planned(script, estimated)["forward"] == 2 * BATCH * 11 * WEIGHTS


def plain_loop():
    model = nn.Linear(2, 2).to("cuda")
    try:
        model(torch.ones(2).cuda()).sum().backward()
    except BaseException:
        Path("caught").touch()


def data_parallel_loop():
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(0)
    nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda(), device_ids=[0])


def manual_optimization():
    task = Task()
    task.automatic_optimization = False
    lightning.Trainer().fit(task, loader())


def failing_loader():
    class Saving(lightning.Callback):
        def on_exception(self, *_):
            Path("saved").touch()

    lightning.Trainer(callbacks=[Saving()]).fit(Task(), loader(collate_fn=lambda _: 1 / 0))


def test_skipped_results_are_not_written_and_a_logger_takes_fake_tensors(planned, tmp_path):
    class Logging(Task):
        def training_step(self, batch, batch_idx):
            self.logger.experiment.add_histogram("inputs", self(batch[0]))
            return super().training_step(batch, batch_idx)

    def script():
        Path("results.json").write_text(str(lightning.Trainer().validate(Task(), loader())))
        lightning.Trainer().fit(Logging(), loader())

    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "results.json").write_text("an earlier run's")
    assert planned(script, estimated)["forward"] == 4 * BATCH * WEIGHTS


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (plain_loop, "a loop of its own.*estimate and largest_batch"),
        (data_parallel_loop, "a loop of its own"),
        (lambda: lightning.Fabric(accelerator="cuda", devices=2), "a loop of its own"),
        (manual_optimization, "manual optimization.*estimate and largest_batch"),
        (lambda: lightning.Trainer(precision="transformer-engine"), "Choose from 32-true"),
        (failing_loader, "failed before its first training batch: ZeroDivisionError"),
        (lambda: lightning.Trainer(max_epochs=0).fit(Task(), loader()), "finished without a training batch"),
    ],
)
def test_what_cannot_be_planned_gets_one_message(planned, script, message):
    assert re.search(message, planned(script))


# The Hugging Face Trainer


@pytest.fixture
def transformers(monkeypatch):
    """With all loaded that the forks need."""
    module = pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert module.Trainer and module.LlamaForCausalLM
    return module


def llama(transformers, vocabulary=VOCABULARY):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))


def rows_of(lengths):
    return [dict.fromkeys(("input_ids", "labels"), torch.ones(length, dtype=torch.long)) for length in lengths]


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"bf16": True, "gradient_checkpointing": True, "fsdp": "full_shard"}, "bf16-mixed"),
        ({"fp16": True, "deepspeed": "zero3.json", "push_to_hub": True}, "16-mixed"),
        ({"tf32": True, "report_to": "tensorboard"}, "32-true"),
    ],
)
def test_a_transformers_script_is_planned_as_written(planned, transformers, options, precision):
    def script():
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=BATCH, gradient_accumulation_steps=2, eval_on_start=True, **options
        )
        rows = rows_of([TOKENS] * 100)
        trainer = transformers.Trainer(llama(transformers).cuda(), arguments, train_dataset=rows, eval_dataset=rows)
        print(trainer.evaluate()["eval_loss"])
        trainer.train(resume_from_checkpoint=True)

    def look(workload):
        model, ids = llama(transformers), torch.ones(BATCH, TOKENS, dtype=torch.long)
        if options.get("gradient_checkpointing"):
            model.gradient_checkpointing_enable()
        fused, labels = functools.partial(torch.optim.AdamW, fused=True), ids.clone()
        direct = figures(model, lambda: model(ids, labels=labels).loss, fused, precision)
        return (
            workload.script,
            workload.sample,
            estimated(workload),
            direct,
            "matmul" in cuda_tf32_allowed(rocm=False),
        )

    written, sample, own, direct, tf32 = planned(script, look, WORLD_SIZE="4", RANK="0", LOCAL_RANK="0")
    assert written == ScriptSettings(trainer="transformers", precision=precision, batch=BATCH, accumulate=2, gpus=4)
    assert sample == f"{TOKENS} tokens"
    assert own | {"time": 0} == pytest.approx(direct | {"time": 0}, rel=0.02)
    assert tf32 == options.get("tf32", False)


@pytest.mark.parametrize(("trains", "notes"), [(True, ["eval-mode"]), (False, [])])
def test_a_pretrained_model_that_lightning_trains_in_eval_mode_is_told(planned, transformers, trains, notes):
    def script():
        task = Task()
        task.encoder = llama(transformers).eval().requires_grad_(trains)
        lightning.Trainer().fit(task, loader())

    assert planned(script, lambda workload: [note.id for note in workload.notes]) == notes


def test_a_subclass_gets_float32_outputs_and_keeps_the_optimizer_that_it_was_given(planned, transformers):
    dtypes = []

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(inputs.pop("input"))
            dtypes.append(output.dtype)
            return output.square().mean()

    def script():
        model = nn.Sequential(nn.Linear(IN, HIDDEN, bias=False), nn.Linear(HIDDEN, OUT, bias=False))
        optimizers = torch.optim.SGD(model.parameters(), momentum=0.9), None
        arguments = transformers.TrainingArguments("out", per_device_train_batch_size=BATCH, bf16=True)
        Own(model, arguments, train_dataset=[{"input": torch.ones(IN)}] * 4, optimizers=optimizers).train()

    batch, first, second, seen = planned(
        script, lambda load: (load.script.batch, estimated(load), estimated(load), dtypes)
    )
    assert (batch, first["forward"], first["state"]) == (4, 2 * 4 * WEIGHTS, 4 * WEIGHTS)  # the dataset is short
    assert first == second
    assert set(seen) == {torch.float32}


def test_trl_with_peft_and_texts_of_several_lengths(planned, transformers, tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ["trl", "peft", "datasets"])
    tokenizer, trainer_class, rank = build_tokenizer(), trl.SFTTrainer, 4
    llama(transformers).save_pretrained(tmp_path / "model")

    def script():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", device_map={"": 0}, attn_implementation="flash_attention_2"
        )
        texts = datasets.Dataset.from_dict({"text": [" ".join(["w1"] * words) for words in (9, 19, 29, 39)]})
        arguments = trl.SFTConfig("out", per_device_train_batch_size=2, train_sampling_strategy="sequential")
        adapters = peft.LoraConfig(r=rank, target_modules=["q_proj"], task_type="CAUSAL_LM")
        trainer_class(model, arguments, train_dataset=texts, processing_class=tokenizer, peft_config=adapters).train()

    def look(workload):
        return workload.script, whole_plan(workload), estimated(workload)

    written, answer, found = planned(script, look)
    assert written == ScriptSettings(trainer="transformers", precision="bf16-mixed", batch=2, accumulate=1, gpus=1)
    notes = {note.id: note.message for note in answer.notes}
    assert set(notes) == {"batches-vary", "attention-as-sdpa", "guessed-values"}  # TRL reads its metrics
    assert re.search("from 20 tokens to 40 tokens.*samples of 40 tokens", notes["batches-vary"])
    adapters = 2 * 2 * rank * 64
    assert found["state"] == pytest.approx(2 * 4 * adapters, abs=4 * 4)  # and a count of steps for each
    (own,) = [each for each in answer.plans if each.checkpointing]  # which is TRL's default
    assert found["recompute"] > 0
    assert (answer.model, own.trainable_params) == ("LlamaForCausalLM", adapters)
    assert (own.peak_bytes, own.step_time_s) == pytest.approx((found["peak"], found["time"]), rel=0.02)


# Batches at other sizes


@dataclasses.dataclass(frozen=True)
class Pair:
    image: torch.Tensor
    names: list


Named = collections.namedtuple("Named", "x y")


def described(value):
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return "x".join(map(str, value.shape))
    if isinstance(value, Pair):
        return described(vars(value))
    if isinstance(value, Mapping):
        return {key: described(part) for key, part in value.items()}
    return list(map(described, value)) if isinstance(value, list | tuple) else value


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "sizes", "sample", "at_three"),
    [
        ([torch.ones(2, 3, 8, 8), ids(2)], [2], "3x8x8", ["3x3x8x8", "3"]),
        (Named(ids(2, 7), numpy.ones(2)), [2], "7 tokens", ["3x7", "3"]),
        (Pair(torch.ones(2, 5), ["a", "b"]), [2], "5", {"image": "3x5", "names": ["a", "b", "a"]}),
        (collections.UserDict(x={"ids": ids(2, 7)}, rate=0.5), [2], "7 tokens", {"x": {"ids": "3x7"}, "rate": 0.5}),
        ((ids(8, 2), torch.ones(5)), [2], "8 tokens", ["8x3", "5"]),
        (
            ([torch.ones(3, 4, 4), torch.ones(3, 5, 5)], [{"boxes": ids(1, 4)}, {"boxes": ids(5, 4)}]),
            [2],
            "3x5x5",
            [["3x4x4", "3x5x5", "3x4x4"], [{"boxes": "1x4"}, {"boxes": "5x4"}, {"boxes": "1x4"}]],
        ),
        ({"ids": ids(1, 20)}, [2], "10 tokens", {"ids": "1x30"}),
        ({"pairs": ids(4, 9), "label": ids(2)}, [2], "18 tokens", {"pairs": "6x9", "label": "3"}),
        ({"a": torch.ones(2, 5), "b": torch.ones(4, 5)}, [2, 4], "5", {"a": "1x5", "b": "2x5"}),
        (torch.ones(2, 5), [16], "5", "3x5"),
        (torch.ones(2, 5), [], "5", "3x5"),
        (["one text", "another"], [2], "no known shape", ["one text", "another", "one text"]),
    ],
    ids=[
        *("images", "named tuple", "dataclass", "nested", "time first", "detection", "packed", "two rows each"),
        *("two loaders", "short stream", "no loader", "texts"),
    ],
)
def test_a_batch_at_another_size(batch, sizes, sample, at_three):
    first = FirstBatch(batch, sizes)
    assert (first.sample(), described(first.of_size(3))) == (sample, at_three)
    assert type(first.of_size(3)) is type(batch)
    assert described(first.of_size(first.samples)) == described(batch)


@pytest.mark.parametrize(
    ("further", "shape", "varies"),
    [
        ([], (4, 7), False),
        ([ids(4, 7), ids(1, 7)], (4, 7), False),
        ([ids(4, 7), ids(3, 7)], (4, 7), False),
        ([ids(4, 7), ids(4, 9)], (4, 9), True),
        ([ids(4, 9), ids(4, 5)], (4, 9), True),
        ([ids(4, 7), ids(2, 9)], (4, 9), True),
        ([ids(2, 15), ids(3, 9)], (2, 15), True),
    ],
    ids=["alone", "one left", "three left", "longer last", "longer between", "longer and fewer", "a budget of tokens"],
)
def test_the_largest_batch_counts_and_a_short_last_one_is_no_other_shape(further, shape, varies):
    largest, notes = FirstBatch(ids(4, 7), [4]).largest_with(further)
    assert (largest.of_size(largest.samples).shape, bool(notes)) == (shape, varies)


def test_a_batch_that_hides_its_tensors_has_only_its_own_size():
    first = FirstBatch(graphs := object(), [4])
    assert first.of_size(4) is graphs
    with pytest.raises(InputError, match="change the script's own batch size"):
        first.of_size(2)


def test_a_tokenizers_batch_keeps_its_class_and_its_masks(transformers):
    batch = build_tokenizer()(["w1 w2 w3", "w1"], padding=True, return_tensors="pt")
    resized = FirstBatch(batch, [2]).of_size(3)
    assert type(resized) is transformers.BatchEncoding
    assert (resized.attention_mask.sum(1).tolist(), batch.attention_mask.sum(1).tolist()) == ([3, 1, 3], [3, 1])
