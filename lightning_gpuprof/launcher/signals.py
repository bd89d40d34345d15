"""Passing our signals on to the program, unless it has got them itself.

The program stays in our process group, so that the terminal and job control treat it as they would without us. A signal
to that group, or to each process of a SLURM job, therefore reaches it directly. Nothing in a signal says who else got
it. So a third process, the witness, waits beside the program: what has reached the witness has reached the program.
"""

import contextlib
import functools
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_OUR_OWN = {
    *(signal.SIGKILL, signal.SIGSTOP),  # these cannot be caught
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
    *(signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTIN, signal.SIGTTOU),
}
_PASSED_ON = signal.valid_signals() - _OUR_OWN
_SENDER_S = 0.1  # for a sender that goes through a job's processes one by one
_ANSWER_S = 3.0
_SOURCE = "WITNESS"  # the variable that holds its source


@contextlib.contextmanager
def held() -> Iterator[Callable[[], object]]:
    """Block signals until the end of the block. A child inherits that, unless it calls the function that this gives."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    release = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
    try:
        yield release
    finally:
        release()


@contextlib.contextmanager
def as_exits() -> Iterator[None]:
    """Inside, the signals that would end this process at once raise ``SystemExit``, so that it can clean up."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, lambda number, _frame: sys.exit(128 + number))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


class Witness:
    """The process that tells which signals were not for us alone."""

    def __init__(self, command: Sequence[str]) -> None:
        # ``pkill -f`` must find it if it finds the program, and not if it finds only us. So its command line has the
        # program's words, and neither our package's path nor the virtual environment's.
        source = {_SOURCE: Path(__file__).with_name("signal_witness.py").read_text()}
        words = [os.path.realpath(sys.executable), "-ISc", f"import os; exec(os.getenv('{_SOURCE}'))", *command]
        with held():
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                words, env=os.environ | source, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
        self._unanswered = 0

    def take(self) -> set[int]:
        """The signals that it got since the last call; none if it has been stopped or killed."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        numbers: set[int] = set()
        with contextlib.suppress(BrokenPipeError):
            questions.write(b"\n")
            self._unanswered += 1
            while self._unanswered and select.select([answers], [], [], _ANSWER_S)[0]:
                numbers.update(map(int, answers.readline().split()))
                self._unanswered -= 1
        return numbers

    def close(self) -> None:
        with self._process:
            self._process.kill()


@contextlib.contextmanager
def passed_on(program: "subprocess.Popen[bytes]", witness: Witness) -> Iterator[None]:
    """Inside, the program gets each of our signals once, and none of them ends this process."""
    relay = _Relay(program, witness)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other can set handlers
            for number in _PASSED_ON:
                if signal.getsignal(number) is not None:  # else Python cannot put the handler back
                    stack.callback(signal.signal, number, signal.signal(number, relay.handle))
        yield


class _Relay:
    """The signal handler. It passes a signal on only if the witness, and so the program, did not get it too."""

    def __init__(self, program: "subprocess.Popen[bytes]", witness: Witness) -> None:
        self._program, self._witness = program, witness
        self._waiting: list[int] = []
        self._is_busy = False

    def handle(self, number: int, _frame: object) -> None:
        """Python runs a handler inside another, so a signal that comes meanwhile only joins the queue."""
        self._waiting.append(number)
        while self._waiting and not self._is_busy:
            self._is_busy = True
            try:
                self._settle(self._waiting[0])
            finally:
                self._is_busy = False

    def _settle(self, number: int) -> None:
        self._drop_shared()
        if number in self._waiting:
            time.sleep(_SENDER_S)
            self._drop_shared()
        if number in self._waiting:
            self._waiting.remove(number)
            self._program.send_signal(number)
            self._follow(number)

    def _drop_shared(self) -> None:
        """Forget the signals that the witness got too. Equal ones merge while pending, so we ask until none come."""
        while self._program_is_in_our_group() and (shared := self._witness.take()):
            if not shared.issubset(self._waiting):  # ours may still be on its way, and must not look like a new one
                time.sleep(_SENDER_S)
            for number in shared.intersection(self._waiting):
                while number in self._waiting:
                    self._waiting.remove(number)
                self._follow(number)

    def _program_is_in_our_group(self) -> bool:
        """Some programs, such as ``timeout``, start a group of their own. The witness says nothing about those."""
        try:
            return os.getpgid(self._program.pid) == os.getpgrp()
        except ProcessLookupError:
            return False

    def _follow(self, number: int) -> None:
        """Stop with the program on Ctrl-Z, as the shell waits for us."""
        if number == signal.SIGTSTP and signal.SIGCONT not in self._waiting:
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)
