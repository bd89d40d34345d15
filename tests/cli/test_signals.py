"""A program under one of our commands gets its signals, and its terminal, as it does alone."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from lightning_gpuprof.launcher import signals
from tests.support.nsys_files import nsys
from tests.support.reference import python_path

OURS = [sys.executable, "-m", "lightning_gpuprof"]
RUN = [*OURS, "run", "--"]
MARKER = signal.SIGWINCH  # sent last and to us alone, so that any signal which we pass on comes before it
# Prints the number of each signal that it gets. The byte of the wake-up file is written even where handlers merge.
LISTENER = """
import os, signal, sys
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in map(int, sys.argv[1:]):
    signal.signal(number, lambda *_: None)
print("ready", os.getpid(), flush=True)
while True:
    print("got", os.read(reader, 1)[0], flush=True)
"""
# Gives its command the terminal on standard input, as a shell does, and says when the command stops and how it ends.
SHELL = """
import os, signal, subprocess, sys
os.close(os.open(os.ttyname(0), os.O_RDWR))
def to_the_foreground():
    os.setpgid(0, 0)
    handler = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    signal.signal(signal.SIGTTOU, handler)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
job = subprocess.Popen(sys.argv[1:], preexec_fn=to_the_foreground)
while os.WIFSTOPPED(status := os.waitpid(job.pid, os.WUNTRACED)[1]):
    print("stopped", os.WSTOPSIG(status), flush=True)
    os.killpg(job.pid, signal.SIGCONT)
print("ended", os.waitstatus_to_exitcode(status), flush=True)
"""


@contextlib.contextmanager
def job(*command, **options):
    variables = {**os.environ, "PYTHONPATH": python_path()}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdout=pipe, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in everyone(process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def everyone(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def said(process, word):
    """The number in the next line that begins with this word."""
    return int(next(line for line in process.stdout if line.startswith(word)).split()[1])


def listener(*numbers):
    return [sys.executable, "-c", LISTENER, *(str(int(number)) for number in (*numbers, MARKER))]


def to_the_group(process, number):
    os.killpg(process.pid, number)


def to_each_process(process, number):
    for member in everyone(process):
        member.send_signal(number)


def to_us_alone(process, number):
    process.send_signal(number)


@pytest.mark.parametrize("send", [to_the_group, to_each_process, to_us_alone])
def test_each_signal_arrives_once(send):
    others = [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR2, signal.SIGXCPU]
    with job(*RUN, *listener(signal.SIGUSR1, *others)) as process:
        said(process, "ready")
        for number in [*5 * [signal.SIGUSR1], *others]:
            send(process, number)
            assert said(process, "got") == number
        to_us_alone(process, MARKER)
        assert said(process, "got") == MARKER


def test_a_signal_that_reaches_the_witness_before_us_is_not_passed_on():
    """A signal to a group reaches its processes in turn, and we may be asking the witness about an earlier one."""
    sent, answers = [], [{signal.SIGUSR1}, {signal.SIGUSR2}]
    late = threading.Timer(0.01, lambda: relay.handle(signal.SIGUSR2, None))

    def take():
        if len(answers) == 1:
            late.start()
        return answers.pop(0) if answers else set()

    def sleep(_seconds):
        late.join()

    relay = signals._Relay(SimpleNamespace(pid=os.getpid(), send_signal=sent.append), SimpleNamespace(take=take))
    with mock.patch.object(signals, "time", SimpleNamespace(sleep=sleep)):
        relay.handle(signal.SIGUSR1, None)
    late.join()
    assert sent == []


def test_under_nsys_the_signals_that_it_passes_on_arrive_once():
    nsys()
    with job(*OURS, "nsys", "--", *listener(signal.SIGTERM, signal.SIGINT)) as process:
        said(process, "ready")
        for send, number in [(to_the_group, signal.SIGTERM), (to_us_alone, signal.SIGINT)]:
            send(process, number)
            assert said(process, "got") == number


def test_a_signal_to_the_group_does_not_hide_a_later_one_to_us():
    with job(*RUN, *listener(signal.SIGUSR1)) as process:
        said(process, "ready")
        for send, number in 2 * [(to_the_group, signal.SIGUSR1), (to_us_alone, MARKER), (to_us_alone, signal.SIGUSR1)]:
            send(process, number)
            assert said(process, "got") == number


def test_a_signal_that_comes_as_the_program_starts_reaches_it():
    with job(*RUN, "sh", "-c", "kill -TERM $PPID; exec sleep 60") as process:
        assert process.wait() == 128 + signal.SIGTERM


def test_a_signal_to_all_that_bears_our_name_reaches_the_program():
    """As from ``pkill -f gpuprof``."""
    with job(*RUN, "sh", "-c", "echo ready 0; exec sleep 60") as process:
        said(process, "ready")
        for member in everyone(process):
            if "gpuprof" in " ".join(member.cmdline()):
                member.terminate()
        assert process.wait() == 128 + signal.SIGTERM


def test_a_program_that_has_left_our_group_gets_the_groups_signals():
    with job(*RUN, sys.executable, "-c", f"import os; os.setpgid(0, 0)\n{LISTENER}", str(int(MARKER))) as process:
        said(process, "ready")
        to_the_group(process, MARKER)
        assert said(process, "got") == MARKER


@pytest.mark.parametrize("send", [to_the_group, to_us_alone])
@pytest.mark.parametrize(("handler", "code"), [("lambda *_: sys.exit(5)", 5), ("signal.SIG_DFL", 128 + signal.SIGTERM)])
def test_the_exit_code_is_the_programs(send, handler, code):
    source = f"import signal, sys, time; signal.signal(signal.SIGTERM, {handler}); print('ready 0', flush=True)"
    source += "\nwhile True: time.sleep(0.01)"
    with job(*RUN, sys.executable, "-c", source) as process:
        said(process, "ready")
        members = everyone(process)
        send(process, signal.SIGTERM)
        assert process.wait(60) == code
        assert not any(member.is_running() for member in members)


AT_THE_KEYBOARD = """
import signal
signal.signal(signal.SIGINT, lambda number, _: print("got", number, flush=True))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Python would sit on one that came just before a read
print("ready 0", flush=True)
print("got", int(signal.sigwait([signal.SIGINT])), flush=True)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
print("read", input(), flush=True)
raise SystemExit(int(input()))
"""


def test_in_a_terminal():
    keyboard, terminal = os.openpty()
    with (
        open(keyboard, "wb", buffering=0) as keys,
        open(terminal, "rb") as stdin,
        job(sys.executable, "-c", SHELL, *RUN, sys.executable, "-c", AT_THE_KEYBOARD, stdin=stdin) as shell,
    ):
        said(shell, "ready")
        for typed, answer in [
            (b"\x03", f"got {int(signal.SIGINT)}"),
            (b"\x1a", f"stopped {int(signal.SIGTSTP)}"),
            (b"42\n", "read 42"),
            (b"7\n", "ended 7"),
        ]:
            keys.write(typed)
            assert shell.stdout.readline().strip() == answer
