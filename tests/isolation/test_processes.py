"""Nothing of an isolated program stays: no process, and no shared memory."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation import launch
from tests.isolation.support import LIMIT_S, run, started
from tests.support.reference import python_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a daemon gets away")

# Each of its processes would leave a mark in the writable folder if it ran a handler or saw another one die.
FAMILY = """
import os, signal, subprocess, sys, time
for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
    signal.signal(number, lambda *_: sys.exit())
reader, writer = os.pipe()
try:
    if (rank := os.fork()) == 0:
        os.setpgrp()
        os.close(writer)
        os.read(reader, 1)
    else:
        daemon = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, env={}, start_new_session=True)
        with open("marks/draft", "w") as file:
            print(os.getppid(), os.getpid(), rank, int(daemon), file=file)
        os.rename("marks/draft", "marks/processes")
        os.waitpid(rank, 0)
finally:
    open("marks/handler", "w")
"""
COMMAND = ["sh", "-c", '"$0" -c "$FAMILY"; touch marks/next', sys.executable]


def wait_until(is_so):
    deadline = time.monotonic() + LIMIT_S
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def family():
    wait_until(Path("marks/processes").exists)
    return [int(pid) for pid in Path("marks/processes").read_text().split()]


@pytest.fixture
def _as_in_a_terminal():
    """A shell starts a background job, such as a test run, with SIGINT ignored, and nohup with SIGHUP."""
    on_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    on_hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGINT, on_interrupt)
    signal.signal(signal.SIGHUP, on_hangup)


@pytest.mark.usefixtures("_as_in_a_terminal")
@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_leaving_the_block_leaves_no_process_and_runs_no_handler(number):
    with (
        pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit),
        started(COMMAND, writable=[Path("marks")], FAMILY=FAMILY),
    ):
        pids = family()
        sys.exit() if number is None else signal.raise_signal(number)
    assert not any(map(psutil.pid_exists, pids))
    assert os.listdir("marks") == ["processes"]


def test_the_program_ends_when_its_launcher_is_killed():
    code = """
import os, pathlib, sys, time
from lightning_gpuprof.isolation.launch import isolated
os.mkdir("folder")
with isolated(sys.argv[1:], {}, pathlib.Path("folder"), output=2, writable=[pathlib.Path("marks")]):
    time.sleep(300)
"""
    variables = os.environ | {"FAMILY": FAMILY, "PYTHONPATH": python_path()}
    with subprocess.Popen([sys.executable, "-c", code, *COMMAND], env=variables) as launcher:
        pids = family()
        launcher.kill()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    assert os.listdir("marks") == ["processes"]


@pytest.mark.parametrize(("line", "code"), [("cat; exit 3", 3), ("kill -TERM $$", -15), ("kill -KILL $$", -9)])
def test_the_process_ends_as_the_command_does(line, code):
    assert run(["sh", "-c", f"echo out; echo error >> /dev/stderr; {line}"]) == (code, "out\nerror\n")


def test_a_command_that_cannot_start_says_so():
    assert run(["./missing"]) == (127, "FileNotFoundError: cannot run ./missing: No such file or directory.\n")


def test_only_the_programs_own_shared_memory_is_freed():
    script = """
import _posixshmem, mmap, multiprocessing, os, time
from multiprocessing.shared_memory import SharedMemory
lock, segment = multiprocessing.get_context("spawn").Lock(), SharedMemory(create=True, size=8)
segment.close()
like_torch, like_nccl = f"torch_{os.getpid()}_1_0", f"nccl-{os.getpid()}"
_, descriptor = (_posixshmem.shm_open(name, os.O_CREAT | os.O_RDWR) for name in (like_torch, like_nccl))
os.ftruncate(descriptor, 8)
mapped = mmap.mmap(descriptor, 8)
print("sem." + lock._semlock.name[1:], segment.name, like_torch, like_nccl, "ready", flush=True)
time.sleep(300)
"""
    another_jobs = Path(f"/dev/shm/torch_{os.getpid()}_test")
    with started([sys.executable, "-c", script]) as (_, output):
        wait_until(lambda: "ready" in output.read_text())
        another_jobs.touch()
        own = [Path("/dev/shm", name) for name in output.read_text().split()[:-1]]
        were_there = list(map(Path.exists, own))
    another_jobs.unlink()
    assert were_there == [True] * 4 and not any(map(Path.exists, own))


def test_a_python_that_starts_after_training_has_begun_is_isolated_too():
    script = """
import subprocess, sys
from lightning_gpuprof.launcher.run_program import stop_attaching
stop_attaching()
subprocess.run([sys.executable, "-c", "open('cache', 'w')"], check=True)
"""
    assert run([sys.executable, "-c", script], landlock=False) == (0, "")
    assert os.listdir() == []


@pytest.mark.parametrize(
    "line",
    ["python -I train.py", "python3 -u -sE train.py", "env PYTHONPATH=src python train.py", "env -i python train.py"],
)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_command_that_would_escape_us_is_refused(line, in_a_file):
    Path("train.sh").write_text(f"touch started\n{line}\n")
    with pytest.raises(InputError, match=r"would train in earnest.*by which tune stops it"):
        launch.check_command(["sh", "train.sh"] if in_a_file else line.split(), "tune")
