"""How training libraries save, load and report. As a script, it does each in its folder and tells what it saw."""

import functools
import importlib
import mmap
import os
import re
import shutil
from pathlib import Path

import numpy
import torch
from torch import nn

from tests.isolation import file_cases

CASES = {}
NEW = torch.arange(4.0)


def case(function):
    CASES[function.__name__] = function
    return function


def furnish():
    os.makedirs("out/checkpoint-1")
    for name in ("out/file", "out/last.ckpt", "out/checkpoint-1/model.safetensors", "out/tokenizer.json"):
        Path(name).write_bytes(bytes(16))
    torch.save(torch.zeros(4), "out/weights.pt")


def names():
    """Some hold the time or a random word."""
    return sorted(re.sub(r"(tfevents|cache-).*", "", str(path)) for path in Path().rglob("*"))


@case
def torch_save():
    os.mkdir("new")
    for name in ("out/file", Path("new/file")):
        torch.save(NEW, name)
    os.rename("out/weights.pt", "new/old.pt")
    return [torch.load(name, mmap=maps).tolist() for name in ("out/file", "new/file", "new/old.pt") for maps in (0, 1)]


@case
def tensors_that_share_a_file():
    torch.from_file("out/file", shared=True, size=4).copy_(NEW)
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        torch.load("out/weights.pt", mmap=True).copy_(NEW)
    return torch.from_file("out/file", size=4).tolist(), torch.load("out/weights.pt").tolist()


@case
def torchscript():
    torch.jit.save(torch.jit.trace(nn.ReLU(), NEW), "out/file")
    torch.jit.trace(lambda x: x + 1, NEW).save("out/last.ckpt")
    return [torch.jit.load(name)(NEW).tolist() for name in ("out/file", "out/last.ckpt")]


@case
def a_distributed_checkpoint_after_a_rendezvous_in_a_file():
    from torch.distributed import checkpoint

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
    checkpoint.save({"weights": NEW}, checkpoint_id="out")
    checkpoint.load(loaded := {"weights": torch.zeros(4)}, checkpoint_id="out")
    torch.distributed.destroy_process_group()
    return loaded["weights"].tolist()


@case
def a_profilers_trace():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        NEW.sum()
    profiler.export_chrome_trace("out/file")
    return "aten::sum" in Path("out/file").read_text()


@case
def safetensors_files():
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    save_file({"weights": NEW}, "out/file")
    with safe_open(Path("out/file"), "pt") as file:
        return isinstance(file, safe_open), file.get_tensor("weights").tolist(), list(load_file("out/file"))


@case
def numpy_files():
    numpy.save("out/new.npy", NEW.numpy())
    NEW.numpy().tofile("out/last.ckpt")
    numpy.memmap("out/file", "float32")[:] = NEW.numpy()
    raw = [numpy.fromfile(name, "float32").tolist() for name in ("out/file", "out/last.ckpt")]
    return raw, numpy.load("out/new.npy", mmap_mode="r").tolist()


@case
def arrow_files():
    import pyarrow.parquet

    table = pyarrow.table({"x": [1, 2]})
    pyarrow.parquet.write_table(table, "out/file")
    with pyarrow.OSFile("out/last.ckpt", "wb") as file, pyarrow.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    return pyarrow.parquet.read_table("out/file") == pyarrow.ipc.open_file("out/last.ckpt").read_all() == table


@case
def a_data_sets_cache():
    import datasets

    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("data")
    return datasets.load_from_disk("data").map(lambda row: {"y": 2 * row["x"]})[:]


@case
def a_tokenizer():
    import tokenizers

    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("out/tokenizer.json")
    return tokenizers.Tokenizer.from_file("out/tokenizer.json").get_vocab()


def fit(package_name, make_logger, **options):
    package = importlib.import_module(package_name)

    class Task(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch, _index):
            self.logger.experiment.add_scalar("rate", 1)
            self.log("epoch number", self.current_epoch)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saver = package.callbacks.ModelCheckpoint("out", monitor="epoch number", mode="max", save_last=True)
    options |= {"callbacks": [saver, package.callbacks.LearningRateMonitor()], "logger": make_logger(package)}
    trainer = package.Trainer(
        accelerator="cpu", max_epochs=3, log_every_n_steps=1, enable_progress_bar=False, **options
    )
    trainer.fit(Task(), torch.utils.data.DataLoader([NEW]))
    Task.load_from_checkpoint(saver.best_model_path)
    return trainer


def lightning_checkpoints_and_logs(package_name):
    def local_loggers(package):
        return [package.loggers.TensorBoardLogger("out"), package.loggers.CSVLogger("out", "csv")]

    return os.path.relpath(fit(package_name, local_loggers).logger.log_dir)


PACKAGES = ("lightning.pytorch", "pytorch_lightning")
CASES |= {f"{name}_checkpoints": functools.partial(lightning_checkpoints_and_logs, name) for name in PACKAGES}


def transformers_trainer(callbacks=(), **options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    rows = [dict.fromkeys(("input_ids", "labels"), torch.ones(4, dtype=torch.long))]
    arguments = transformers.TrainingArguments("out", max_steps=3, use_cpu=True, disable_tqdm=True, **options)
    return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))


@case
def transformers_checkpoints():
    trainer = transformers_trainer(save_steps=1, save_total_limit=2, report_to="none")
    trainer.train()
    shutil.move("out/checkpoint-3", "best")
    return torch.equal(type(trainer.model).from_pretrained("best").lm_head.weight, trainer.model.lm_head.weight)


# These run only in isolation. Each gives what has reached a tracker or a server.
REPORTS = {}


def report(function):
    REPORTS[function.__name__] = function
    return function


def own_logger(package_name):
    sent = []

    class Posting:
        def log_metrics(self, metrics, step):
            sent.append(metrics)

    def make(package):
        class Own(Posting, package.loggers.Logger):
            name, version = "own", 1
            experiment = property(lambda _: sent.append("a run"))

            def log_hyperparams(self, *args):
                sent.append(args)

            def after_save_checkpoint(self, saver):
                sent.append(saver.best_model_path)

        return Own()

    trainer = fit(package_name, make, profiler="simple")
    assert (type(trainer.logger).__name__, type(trainer.profiler).__name__) == ("Own", "PassThroughProfiler")
    return sent


REPORTS |= {f"{name}_logger": functools.partial(own_logger, name) for name in PACKAGES}


@report
def a_fabric_logger():
    from lightning import fabric

    sent = []

    class Own(fabric.loggers.CSVLogger):
        def log_metrics(self, metrics, step):
            sent.append(metrics)

    fabric.Fabric(accelerator="cpu", loggers=Own("out")).log("loss", 1)
    return sent


@report
def transformers_integrations_and_the_hub():
    import huggingface_hub
    from transformers.integrations import WandbCallback

    from lightning_gpuprof import TransformersProfiler

    class Own(WandbCallback):
        pass

    options = {"report_to": ["wandb", "mlflow"], "push_to_hub": True, "save_steps": 3}
    trainer = transformers_trainer([Own, TransformersProfiler()], **options)
    trainer.train()
    # The Hub is offline here, so each of these would fail if it were tried.
    trainer.push_to_hub()
    trainer.model.push_to_hub("user/model")
    huggingface_hub.upload_folder(repo_id="user/model", folder_path="out")
    huggingface_hub.HfApi().delete_repo("user/model")
    kinds = {type(each).__name__ for each in trainer.callback_handler.callbacks}
    return sorted(kinds ^ {"DefaultFlowCallback", "PrinterCallback", "TransformersProfiler"})


@report
def an_accelerate_tracker():
    import accelerate

    sent = []

    class Own(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "own", False, None

        def log(self, values, **_options):
            sent.append(values)

        store_init_configuration = log

    accelerator = accelerate.Accelerator(cpu=True, log_with=Own())
    accelerator.init_trackers("project", {"rate": 1})
    accelerator.log({"loss": 1})
    accelerator.get_tracker("own", unwrap=True).log({"loss": 1})
    return sent


@report
def a_remote_file_system():
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    fsspec.filesystem("memory").pipe("/bucket/last.ckpt", b"earlier")
    fsspec.filesystem("memory").pipe("/bucket/data", b"data")
    strip = classmethod(lambda _, path: "/" + path.removeprefix("remote://").strip("/"))
    remote = type("Remote", (MemoryFileSystem,), {"protocol": "remote", "_strip_protocol": strip})
    fsspec.register_implementation("remote", remote)

    with fsspec.open("remote://bucket/last.ckpt", "wb") as file:
        file.write(b"new")
    remote().put("out/file", "bucket/file")
    remote().mv("bucket/data", "bucket/moved")
    remote().rm("bucket", recursive=True)
    assert [remote().open(f"bucket/{name}").read() for name in ("last.ckpt", "data")] == [b"new", b"data"]
    stored = {(name, file.getvalue().decode()) for name, file in remote.store.items()}
    return sorted(stored ^ {("/bucket/last.ckpt", "earlier"), ("/bucket/data", "data")})


if __name__ == "__main__":
    file_cases.main(CASES | REPORTS, names)
