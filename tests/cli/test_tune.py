"""``tune`` and ``compare --methods`` from the command line."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from lightning_gpuprof.cli import main
from tests.support.reference import python_path

# One rank waits for its samples, which workers shorten many times over on any machine.
SCRIPT = """\
import os, shutil, time, torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
if rank == 0:
    shutil.rmtree("out")
    os.mkdir("out")

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.02 * rank)
        return torch.randn(8, generator=torch.Generator().manual_seed(index))

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Slow(), batch_size=4)
try:
    for step, batch in enumerate(loader):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step", step)
        if rank == 0 and step == 3:
            torch.save(model.state_dict(), "out/last.pt")
finally:
    torch.save(model.state_dict(), "out/best.pt")
"""


def test_workers_are_found_under_torchrun_and_nothing_is_left(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())
    Path("train.py").write_text(SCRIPT)
    Path("out").mkdir()
    Path("out/best.pt").write_text("weeks of training")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    assert main(["tune", "--train-steps", "20", "--format", "json", "--", *torchrun, "train.py"]) == 0
    out, err = capfd.readouterr()

    tuning = json.loads(out)
    [trial] = tuning["trials"]
    assert (trial["id"], trial["verdict"], trial["source"]) == ("workers", "kept", f"{Path.cwd() / 'train.py'}:18")
    assert "`num_workers=" in trial["edit"] and tuning["speedup"] > 1 and tuning["ranks"] == 2
    assert err.index("There will be 5 trials of 20 steps") < err.index("trial 1 of 5") < err.index("trial 5 of 5")
    assert sorted(map(str, Path().rglob("*"))) == ["out", "out/best.pt", "train.py"]
    assert Path("out/best.pt").read_text() == "weeks of training" and Path("train.py").read_text() == SCRIPT
    assert [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == os.getcwd()] == [psutil.Process()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune", "give the command"),
        ("tune -- train.py", "Write: -- python train.py"),
        ("tune -- env -i true", "drops the PYTHONPATH"),
        ("tune -- bash launch", "'PYTHONPATH=.' drops"),
        ("tune -o taken.json -- true", "taken.json exists"),
        ("compare --methods full,lara -- true", "'lara' is no method"),
        ("compare --methods lora,LoRA -- true", "two or more methods"),
        ("compare --methods full,lora --baseline head -- true", "no listed method"),
        ("compare --methods full,lora --dirpath taken.json -- true", "is a file"),
        ("compare --methods full,lora", "give the command"),
        ("compare --train-steps 5 a b", "go with --methods"),
    ],
)
def test_bad_settings_start_no_trial(capsys, arguments, message):
    Path("taken.json").touch()
    Path("launch").write_text("source ./settings\npython train.py")
    Path("settings").write_text("export PYTHONPATH=.")
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("flag", "message"), [("--only=worker", "Choose from workers"), ("--train-steps=0", "from 2")])
def test_bad_flags(capsys, flag, message):
    with pytest.raises(SystemExit):
        main(["tune", flag, "--", "true"])
    assert message in capsys.readouterr().err
