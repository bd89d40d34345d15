"""One job in each kind of loop, with room for every change of ``tune``: ``python -m tests.support.tunable LOOP``.

After each update it prints what it sees of each change, by torch's own state.
"""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

BATCH = 4
seen = {"pin-memory": False, "compile": False}


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        image = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(index))
        return {"images": image, "labels": image[:, 0, 0].argmax()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 3)

    def forward(self, images, labels):
        features = checkpoint(self.mix, self.stem(images), use_reentrant=False)
        return {"loss": F.cross_entropy(self.head(features.mean((2, 3))), labels)}

    def mix(self, features):
        return self.block(features).relu()


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def plain():
    net = Net().to(device())
    optimizer = torch.optim.AdamW(net.parameters(), foreach=False)
    for batch in DataLoader(Images(), BATCH):
        loss = net(**{name: tensor.to(device()) for name, tensor in batch.items()})["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fabric():
    import lightning

    fabric = lightning.Fabric(devices=1)
    net = Net()
    net, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    for batch in fabric.setup_dataloaders(DataLoader(Images(), BATCH)):
        fabric.backward(net(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def accelerate():
    import accelerate

    accelerator = accelerate.Accelerator()
    net = Net().to(accelerator.device)
    loader = DataLoader(Images(), BATCH)
    net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.01, momentum=0.9), loader)
    for batch in loader:
        accelerator.backward(net(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def train_dataloader(self):
            return DataLoader(Images(), BATCH)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = Task()
    trainer = lightning.Trainer(devices=1, max_epochs=1, enable_progress_bar=False)
    trainer.fit(task)


def transformers():
    import transformers

    net = Net()
    arguments = transformers.TrainingArguments(
        "outputs", per_device_train_batch_size=BATCH, optim="adamw_torch", dataloader_pin_memory=False
    )
    transformers.Trainer(net, arguments, train_dataset=Images()).train()


def has_hooks(saved_tensor):
    """A checkpoint hooks each tensor that is saved inside it, and torch refuses a second pair of hooks."""
    try:
        saved_tensor.register_hooks(lambda tensor: tensor, lambda tensor: tensor)
    except RuntimeError:
        return True
    return False


def watch():
    """Compiles with a back end that only notes the call, as Inductor would take a minute."""
    pin, compile_, backward = torch.Tensor.pin_memory, torch.compile, torch.autograd.backward

    def pinning(tensor, *args):
        seen["pin-memory"] = True
        return pin(tensor, *args)

    def back_end(graph, _inputs, **_):
        seen["compile"] = True
        seen["checkpoints in a graph"] = "checkpoint" in graph.code
        return graph

    def before_backward(loss, *args, **kwargs):
        node = loss.grad_fn
        while not node.name().startswith("Convolution"):
            node = node.next_functions[1 if node.name().startswith("Addmm") else 0][0]
        # In a compiled graph, torch 2.6 only tags a checkpoint's operators for the back end.
        seen["no-checkpointing"] = not (has_hooks(node._raw_saved_input) or seen.get("checkpoints in a graph"))
        seen["bf16"] = node._input_metadata[0].dtype is torch.bfloat16
        return backward(loss, *args, **kwargs)

    def after_update(optimizer, *_):
        seen["workers"] = bool(torch.multiprocessing.active_children())
        seen["tf32"] = torch.get_float32_matmul_precision() == "high"
        seen["cudnn-benchmark"] = torch.backends.cudnn.benchmark
        seen["fused-optimizer"] = bool(optimizer.param_groups[0]["fused"])
        seen["channels-last"] = optimizer.param_groups[0]["params"][0].is_contiguous(memory_format=torch.channels_last)
        print("\nseen", json.dumps(seen), flush=True)

    torch.Tensor.pin_memory, torch.autograd.backward = pinning, before_backward
    torch.compile = lambda model, **_: compile_(model, backend=back_end)
    register_optimizer_step_post_hook(after_update)


def main(loop):
    watch()
    globals()[loop]()


if __name__ == "__main__":
    main(sys.argv[1])
