"""The pytest plugin that sends each test marked ``gpu`` to the simulated GPU, which the other tests never see."""

import multiprocessing
import subprocess
import sys

import pytest
import torch

from tests.simgpu import library
from tests.simgpu.call_log import CallLog
from tests.support.reference import ROOT, require

# A name that the table of devices knows, so that shares of the peak are worked out too.
DEFAULT_SETTINGS = {"name": "NVIDIA H100 80GB HBM3"}
MARKERS = [
    "gpu: needs a GPU, and gets the simulated one unless --gpu=real is given",
    "real_gpu(reason): needs real values, real times or NVIDIA's tools, so it skips on the simulated GPU",
    "simulated(**settings): runs on the simulated GPU alone, in a fresh process with these SIMGPU_* settings",
]


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["simulated", "real"], default="simulated", help="where tests/gpu runs")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("gpu") == "real":
        if library.is_loaded():
            raise pytest.UsageError("--gpu=real was given, but the simulated GPU is preloaded")
    elif not library.is_loaded() and not library.missing():
        config.pluginmanager.register(Forwarder(config))


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if item.config.getoption("gpu") == "real":
        if not torch.cuda.is_available():
            pytest.skip("needs a real GPU")
        if item.get_closest_marker("simulated"):
            pytest.skip("needs the simulated GPU")
    elif marker := item.get_closest_marker("real_gpu"):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")
    else:
        require(library.is_loaded(), f"{library.missing()} for the simulated GPU")


@pytest.fixture
def simulation(monkeypatch):
    """Changes SIMGPU_* settings for this test, which skips on a real GPU."""
    if not library.is_loaded():
        pytest.skip("needs the simulated GPU")

    def change(**settings):
        for name, value in as_variables(settings).items():
            monkeypatch.setenv(name, value)

    return change


@pytest.fixture
def cuda_log(simulation, tmp_path):
    log = CallLog(tmp_path / "cuda-calls.txt")
    simulation(log=log.path)
    return log


def as_variables(settings):
    return {f"SIMGPU_{name.upper()}": str(value) for name, value in settings.items()}


def is_forwarded(item):
    return item.get_closest_marker("gpu") and not item.get_closest_marker("real_gpu")


def share_a_process(item, following):
    """A file's tests run in one process, but for those that ask for a fresh one."""
    if following is None or following.path != item.path or not is_forwarded(following):
        return False
    return not item.get_closest_marker("simulated") and not following.get_closest_marker("simulated")


def variables_of(item):
    settings = dict(DEFAULT_SETTINGS)
    for marker in reversed(list(item.iter_markers("simulated"))):
        settings |= marker.kwargs
    return as_variables(settings)


class Forwarder:
    """Runs tests in forks of `server`, and reports them as if they had run here."""

    def __init__(self, config):
        self.config = config
        self.server = self.connection = self.output = None
        self.fork_is_running = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not is_forwarded(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self.run(item, nextitem.nodeid if share_a_process(item, nextitem) else None):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # what the test before this one left set up
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_unconfigure(self):
        if self.server:
            self.connection.close()
            self.server.wait()

    def run(self, item, next_name):
        if not self.fork_is_running:
            self.start_fork(item)
        try:
            self.connection.send((item.nodeid, next_name))
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            answer = self.server.wait()
        if isinstance(answer, int):
            return [self.report_of_death(item, exit_code=answer)]
        if next_name is None:
            self.connection.recv()  # the fork's exit code
            self.fork_is_running = False
        deserialize = self.config.hook.pytest_report_from_serializable
        return [deserialize(config=self.config, data=report) for report in answer]

    def start_fork(self, item):
        if self.server is None:
            self.start_server()
        arguments = [str(item.path), f"--basetemp={self.new_folder()}", f"--tb={self.config.option.tbstyle}"]
        self.connection.send(([*arguments, "-p", "no:cacheprovider"], variables_of(item)))
        self.fork_is_running = True

    def start_server(self):
        self.connection, theirs = multiprocessing.Pipe()
        self.output = self.new_folder() / "output.txt"
        with theirs, self.output.open("a") as output:
            self.server = subprocess.Popen(
                [sys.executable, "-m", "tests.simgpu.server", str(theirs.fileno())],
                cwd=ROOT,
                env=library.environment() | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def report_of_death(self, item, exit_code):
        """Also gives the server up, as a request may be left unread."""
        self.server.kill()
        self.pytest_unconfigure()
        self.server, self.fork_is_running = None, False
        last_words = self.output.read_text(errors="replace")[-8000:]
        text = f"The process on the simulated GPU ended with code {exit_code}.\n{last_words}"
        return pytest.TestReport(item.nodeid, item.location, keywords={}, outcome="failed", longrepr=text, when="call")

    def new_folder(self):
        return self.config._tmp_path_factory.mktemp("simgpu")
