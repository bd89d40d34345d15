"""``lightning-gpuprof run``, with real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_gpuprof import load
from lightning_gpuprof.cli import main
from tests.support import scripts
from tests.support.nsys_files import launch, run_script
from tests.support.reference import python_path
from tests.support.scripts import MATMUL
from tests.support.training import flops, rows

RUN = [sys.executable, "-m", "lightning_gpuprof", "run"]
SIX_STEPS = (6 * 2 * MATMUL, 6 * MATMUL, 0)


def summaries(folder):
    return [load(run).to_dict() for run in sorted(folder.iterdir(), key=lambda run: run.stat().st_mtime_ns)]


def are_equal(saved, model):
    return all(torch.equal(*pair) for pair in zip(saved, model.parameters(), strict=True))


EVERY_KIND = """
import os, subprocess, sys, torch
from tests.support import scripts

if __name__ == "__main__":
    os.chdir("elsewhere")
    weights = {"plain": list(scripts.plain(num_workers=1, multiprocessing_context="fork").parameters())}
    print("a later child's path:", subprocess.getoutput("echo $PYTHONPATH"))
    weights["hugging_face"] = list(scripts.hugging_face().model.parameters())
    weights["lightning"] = list(scripts.lightning_fit().parameters())
    torch.save(weights, "weights")

    from lightning_gpuprof import GPUProfiler, TransformersProfiler
    scripts.hugging_face(TransformersProfiler(dirpath="own"))
    scripts.lightning_fit(GPUProfiler(dirpath="own"))
    sys.exit(7)
"""


def test_each_kind_of_loop_is_profiled_once_and_trains_as_without_us(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "elsewhere").mkdir()
    done = run_script(tmp_path, EVERY_KIND, *RUN, "--steps", "3-8", "--")
    assert (done.returncode, "lightning-gpuprof:" in done.stderr) == (7, False), done.stderr
    assert done.stdout.count("Saved in") == 5
    assert f"a later child's path: {python_path()}\n" in done.stdout

    found, own = summaries(tmp_path / "gpuprof"), summaries(tmp_path / "elsewhere" / "own")
    assert [(summary["steps"], flops(summary)) for summary in found + own] == [([3, 4, 5, 6, 7, 8], SIX_STEPS)] * 5
    for summary, student in zip(found, ("student", "model", "student"), strict=True):
        assert rows(summary)["teacher.linear"]["forward"]["flops"] == 6 * MATMUL
        assert rows(summary)[f"{student}.linear"]["backward"]["flops"] == 6 * MATMUL
        assert summary["memory"]["optimizer_bytes"] > 0
        assert summary["data_wait_s"] > 0

    weights = torch.load("elsewhere/weights")
    assert are_equal(weights["plain"], scripts.plain())
    assert are_equal(weights["hugging_face"], scripts.hugging_face().model)
    assert are_equal(weights["lightning"], scripts.lightning_fit())


def test_under_torchrun(tmp_path):
    source = "from tests.support import scripts\nscripts.data_parallel()"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    done = run_script(tmp_path, source, *RUN, "--steps", "3-8", "--dirpath", "out", "--", *torchrun)
    assert (done.returncode, "lightning-gpuprof:" in done.stderr) == (0, False), done.stderr
    assert done.stdout.count("Saved in") == 1
    (run,) = (tmp_path / "out").iterdir()
    for rank in (0, 1):
        assert flops(load(run, rank=rank).to_dict()) == SIX_STEPS
        assert are_equal(torch.load(f"weights{rank}"), scripts.plain())  # both ranks have the same batches


FAILS_IN_A_FORKED_CHILD = """
import multiprocessing
from lightning_gpuprof import annotate  # before torch
import torch

def train():
    model = torch.nn.Linear(8, 16)
    for index in range(9):
        loss = model(torch.ones(4, 8)).sum()
        if index == 5:
            raise LookupError("the user's own")
        loss.backward()

child = multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
"""


def test_a_forked_process_that_fails_reports_its_finished_steps(tmp_path):
    done = run_script(tmp_path, FAILS_IN_A_FORKED_CHILD, *RUN, "--steps", "3-8", "--")
    (summary,) = summaries(tmp_path / "gpuprof")
    assert (summary["steps"], summary["partial"]) == ([3, 4], True)
    assert "Saved in" in done.stdout
    assert "LookupError: the user's own" in done.stderr


def test_an_interrupted_loop_reports_and_keeps_its_exit_code(tmp_path):
    source = FAILS_IN_A_FORKED_CHILD.replace("LookupError", "KeyboardInterrupt").partition("child =")[0] + "train()"
    done = run_script(tmp_path, source, *RUN, "--steps", "3-8", "--")
    assert (done.returncode, done.stdout.count("Saved in")) == (128 + signal.SIGINT, 1)


def test_under_nsys(tmp_path):
    source = "from tests.support import scripts\nscripts.plain()"
    done = launch(tmp_path, source, "--steps", "3-8", "--capture-range=nvtx")
    assert done.returncode == 0, done.stderr
    assert flops(load(tmp_path / "out").to_dict()) == SIX_STEPS


UNRELATED = """
import sitecustomize, sys
print(sitecustomize.WHOSE, "torch" in sys.modules, any("startup" in folder for folder in sys.path), input())
print("to the other stream", file=sys.stderr)
"""


def test_a_python_that_does_not_train_is_left_alone_and_we_say_so(tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("WHOSE = 'mine'")
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), python_path()])}
    command = [*RUN, "--", sys.executable, "-c", UNRELATED]
    done = subprocess.run(command, env=variables, input="typed", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "mine False False typed\n")
    assert done.stderr.startswith("to the other stream\nlightning-gpuprof: saw no training")
    assert not Path("gpuprof").exists()


def test_a_python_that_lacks_us_is_named(capfd, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert main(["run", "--", "bare/bin/python", "-c", "pass"]) == 0
    assert "bare/bin/python cannot load lightning-gpuprof" in capfd.readouterr().err


# Each launcher runs its command as another node would, where our temporary folder does not exist.
ELSEWHERE = """
import os, shutil, subprocess, sys
shutil.rmtree(os.environ["LIGHTNING_GPUPROF_RUN"])
"""
SRUN = ELSEWHERE + "sys.exit(subprocess.call(sys.argv[1:]))"
DEEPSPEED = f"""{ELSEWHERE}
os.environ["PYTHONPATH"] = os.getcwd() + ":" + os.environ["PYTHONPATH"]
exports = "".join(f"export {{name}}={{value}}; " for name, value in os.environ.items() if name.startswith("PYTHON"))
sys.exit(subprocess.call(exports + " ".join(sys.argv[1:]), shell=True, env={{"OMP_NUM_THREADS": "1"}}))
"""


@pytest.mark.parametrize("launcher", [SRUN, DEEPSPEED], ids=["srun", "deepspeed"])
def test_on_another_node(tmp_path, launcher):
    source = "import os\nfrom tests.support import scripts\nos.mkdir('work'); os.chdir('work'); scripts.plain()"
    words = [*RUN, "--steps", "3-5,6-8", "--", sys.executable, "-c", launcher]
    done = run_script(tmp_path, source, *words, LIGHTNING_GPUPROF="{name: 'a, $b'}")
    assert (done.returncode, "lightning-gpuprof:" in done.stderr) == (0, False), done.stderr
    (summary,) = summaries(tmp_path / "gpuprof")
    assert (summary["name"], flops(summary)) == ("a, $b", SIX_STEPS)


def test_a_launcher_that_passes_nothing_on_is_told_the_fix(capfd):
    Path("gpuprof/earlier").mkdir(parents=True)
    Path("gpuprof/earlier/rank0.jsonl").touch()
    assert main(["run", "--", "env", "-i", sys.executable, "-c", "pass"]) == 0
    assert "start us there: srun lightning-gpuprof run -- python train.py" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give the command to profile after '--'"),
        (["--", "train.py"], "Write: -- python train.py"),
        (["--steps", "10:12", "--", sys.executable], "write a range with '-'"),
        (["--dirpath", __file__, "--", sys.executable], "is a file"),
    ],
)
def test_bad_settings_are_refused_before_the_program_starts(words, message, capsys):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
