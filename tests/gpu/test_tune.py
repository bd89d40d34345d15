"""Each change of ``tune`` takes effect in each kind of loop, and its edit names the script's own line."""

import json
import linecache
import os
import subprocess
import sys

import pytest

from lightning_gpuprof.schema.trial import CHANGES
from tests.support.reference import python_path

pytestmark = pytest.mark.gpu

LOOPS = ("plain", "fabric", "accelerate", "lightning", "transformers")
# By change: a part of the edit and a part of its line, in a plain loop and then wherever they differ.
EDITS = {
    "workers": {"plain": ("`num_workers=", "DataLoader("), "transformers": ("`dataloader_num_workers=", "Arguments(")},
    "pin-memory": {
        "plain": ("`pin_memory=True`", "DataLoader("),
        "transformers": ("`dataloader_pin_memory=True`", "Arguments("),
    },
    "tf32": {"plain": ('set_float32_matmul_precision("high")', ""), "transformers": ("`tf32=True`", "Arguments(")},
    "bf16": {
        "plain": ('torch.autocast("cuda", dtype=torch.bfloat16)', "net(**"),
        "fabric": ('`precision="bf16-mixed"`', "Fabric("),
        "accelerate": ('`mixed_precision="bf16"`', "Accelerator("),
        "lightning": ('`precision="bf16-mixed"`', "Trainer("),
        "transformers": ("`bf16=True`", "Arguments("),
    },
    "fused-optimizer": {
        "plain": ("`fused=True`", "torch.optim."),
        "transformers": ('`optim="adamw_torch_fused"`', "Arguments("),
    },
    "channels-last": {"plain": ("`net.to(memory_format=", ""), "lightning": ("`task.to(memory_format=", ".fit(")},
    "cudnn-benchmark": {"plain": ("cudnn.benchmark = True", ""), "lightning": ("`benchmark=True`", "Trainer(")},
    "no-checkpointing": {"plain": ("without `checkpoint`", "checkpoint(self.mix")},
    "compile": {
        "plain": ("`net.compile()`", "net(**"),
        "fabric": ("`torch.compile(model)`", "Fabric("),
        "lightning": ("`torch.compile(task)`", ".fit("),
        "transformers": ("`torch_compile=True`", "Arguments("),
    },
}


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.tunable_trials", *LOOPS],
        cwd=tmp_path_factory.mktemp("trials"),
        env=os.environ | {"PYTHONPATH": python_path()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_effect(trial):
    return {change for change in CHANGES if trial["seen"][change]}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_alone(tried, loop, change):
    trial = tried[loop][change]
    by_the_trainer = {"tf32"} if (loop, change) == ("transformers", "compile") else set()
    assert not in_effect(tried[loop]["as it is"])
    assert in_effect(trial) - by_the_trainer == {change} and trial["flags"] == [change]
    edit, line = EDITS[change].get(loop, EDITS[change]["plain"])
    [(file, _, number)] = [source.rpartition(":") for source in trial["sources"]]
    assert edit in trial["edit"] and file.endswith("tunable.py") and line in linecache.getline(file, int(number))


@pytest.mark.parametrize("loop", LOOPS)
def test_all_changes_take_effect_together(tried, loop):
    together = tried[loop]["together"]
    assert in_effect(together) == set(together["flags"]) == set(CHANGES)
    assert tried[loop]["compile"]["seen"]["checkpoints in a graph"] and not together["seen"]["checkpoints in a graph"]
