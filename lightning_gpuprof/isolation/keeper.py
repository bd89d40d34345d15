"""A program that starts an isolated command, and in the end kills every process that came of it.

It is run with ``python -I -S``, so it imports only the standard library. Its arguments are the file that lists the
command's shared memory, and then the command. It cleans up when the command ends, when one of the command's processes
sends it SIGUSR1, or when its own standard input ends, which also happens if the launcher is killed. On Linux, orphans
become its children, so no daemon gets away. It exits with the command's code.
"""

import contextlib
import os
import resource
import select
import signal
import sys

_SHARED_MEMORY = "/dev/shm"
_LOOK_AGAIN_S = 0.2
_CANNOT_RUN = 127  # as from a shell


def main(listed_memory: str, *command: str) -> None:
    segments_before = _segments()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    stops: list[int] = []
    signal.signal(signal.SIGUSR1, lambda number, _frame: stops.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    os.environ["LIGHTNING_GPUPROF_ISOLATED_KEEPER"] = str(os.getpid())
    leader = _start(command)
    statuses: dict[int, int] = {}
    while not stops and leader not in statuses and 0 not in select.select([0, woken], [], [])[0]:
        os.read(woken, 2**12)
        _reap(statuses)

    family = _freeze(leader)
    made = _made_by([*family, *statuses], _segments() - segments_before, listed_memory)
    _kill([-leader, *family])
    while _reap(statuses):
        if select.select([woken], [], [], _LOOK_AGAIN_S)[0]:
            os.read(woken, 2**12)
        else:
            _kill(_descendants())  # one may have been born while its parent was being stopped
    for name in made:
        with contextlib.suppress(OSError):
            os.unlink(f"{_SHARED_MEMORY}/{name}")
    _end_with(1 if stops else os.waitstatus_to_exitcode(statuses[leader]))


def _start(command: tuple[str, ...]) -> int:
    """Start the command in a session of its own, with no input and with no signal blocked. Returns its process id."""
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=no_input,
            setsid=True,
            setsigmask=(),
            setsigdef=ignored_by_python,
        )
    except OSError as error:
        print(f"{type(error).__name__}: cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(_CANNOT_RUN)


def _reap(statuses: dict[int, int]) -> bool:
    """Add the children that have ended to `statuses`. Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    except ChildProcessError:
        return False
    return True


def _kill(family: list[int]) -> None:
    """Kill children before their parents, as the kernel wakes a stopped group whose parent has died."""
    for pid in reversed(family):
        _send(pid, signal.SIGKILL)


def _freeze(leader: int) -> list[int]:
    """Stop all our descendants, so that none can react to another's death. Returns them, with parents first."""
    _send(-leader, signal.SIGSTOP)
    stopped: set[int] = set()
    while not stopped.issuperset(family := _descendants()):
        for pid in family:
            _send(pid, signal.SIGSTOP)
        stopped.update(family)
    return family


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents():
        children.setdefault(parent, []).append(pid)
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def _parents() -> list[tuple[int, int]]:
    """Each process of the machine, with its parent."""
    if sys.platform != "linux":
        import subprocess

        with subprocess.Popen(["ps", "-Ao", "pid=,ppid="], stdout=subprocess.PIPE) as lister:
            rows = map(bytes.split, lister.communicate()[0].splitlines())
        return [(int(pid), int(parent)) for pid, parent in rows if int(pid) != lister.pid]
    states = {int(name): _read(f"/proc/{name}/stat") for name in os.listdir("/proc") if name.isdecimal()}
    return [(pid, int(state.rpartition(")")[2].split()[1])) for pid, state in states.items() if state]


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _segments() -> set[str]:
    return set(os.listdir(_SHARED_MEMORY)) if os.path.isdir(_SHARED_MEMORY) else set()


def _made_by(pids: list[int], new: set[str], listed_memory: str) -> set[str]:
    """The `new` shared memory segments that belong to these processes. Other jobs on the machine make some too."""
    if not new:
        return set()
    named_by_torch = tuple(f"torch_{pid}_" for pid in pids)
    listed = _read(listed_memory).split("\0")
    made = {name for name in new if name in listed or name.startswith(named_by_torch)}
    # A semaphore is mapped under a name that it no longer has, so the inodes are compared.
    maps = [line.split() for pid in pids for line in _read(f"/proc/{pid}/maps").splitlines() if _SHARED_MEMORY in line]
    written = {int(inode) for _, access, _, _, inode, *_ in maps if access == "rw-s"}
    with os.scandir(_SHARED_MEMORY) as entries:
        return made | {entry.name for entry in entries if entry.name in new and entry.inode() in written}


def _end_with(code: int) -> None:
    """Exit with this code, or die of the same signal as the command if the code is negative."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
