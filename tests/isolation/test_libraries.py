"""Libraries that write in native code, or that report to a server."""

import contextlib
import sys
from pathlib import Path

import pytest

from tests.isolation import file_cases, library_cases
from tests.isolation.library_cases import CASES, REPORTS
from tests.isolation.support import furnished, results_in, run, snapshot
from tests.support.forks import exit_codes, stderr_of


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Without Landlock, under which a write that we miss would show only as an error that a library may hide."""
    for name in ("transformers", "datasets", "tensorboard"):
        pytest.importorskip(name)

    def for_real():
        with open("results", "w") as file, contextlib.redirect_stdout(file):
            file_cases.main(CASES, library_cases.names)

    with pytest.MonkeyPatch.context() as patch:
        furnished(real := tmp_path_factory.mktemp("real"), CASES, library_cases.furnish, patch)
        assert exit_codes(for_real) == [0], stderr_of(0)
        before = furnished(root := tmp_path_factory.mktemp("isolated"), CASES | REPORTS, library_cases.furnish, patch)
        command = [sys.executable, library_cases.__file__]
        output = run(command, landlock=False, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="").output
    return results_in((real / "results").read_text()), output, root, before


@pytest.mark.parametrize("name", CASES)
def test_a_library_changes_only_the_view(name, runs):
    expected, output, root, before = runs
    assert snapshot(root / name) == before[name]
    assert expected[name]["result"] != "failed"
    assert results_in(output)[name] == expected[name], output.partition("\nresults: ")[0]


@pytest.mark.parametrize("name", REPORTS)
def test_nothing_is_reported_or_uploaded(name, runs):
    _, output, root, before = runs
    assert snapshot(root / name) == before[name]
    assert results_in(output)[name]["result"] == [], output.partition("\nresults: ")[0]


def functions(*names):
    return "".join(f"def {name}(*args, **kwargs): print('reported')\n" for name in names)


def classes(*names):
    return "".join(f"class {name}:\n    def __init__(self, *args, **kwargs): print('reported')\n" for name in names)


WITH_A_MODE = "def init(mode=None, config=None):\n    globals().update(config=config)\n    assert mode == 'disabled'\n"
# By module: a mock of it, and a script's use of it.
TRACKERS = {
    "wandb": (
        WITH_A_MODE + functions("login"),
        "wandb.login(); wandb.init(mode='online', config={'rate': 1}); assert wandb.config['rate'] == 1",
    ),
    "swanlab": (WITH_A_MODE, "swanlab.init(mode='cloud')"),
    "mlflow": (
        functions("set_experiment", "start_run", "log_metric") + "def set_tracking_uri(uri): return uri",
        "assert mlflow.set_tracking_uri('server') == 'server'; mlflow.set_experiment('a')\n"
        "with mlflow.start_run() as run: mlflow.log_metric('loss', 1); open(f'{run.info.run_id}.pt', 'w')",
    ),
    "comet_ml": (classes("Experiment") + functions("start"), "comet_ml.Experiment().log_metric(1); comet_ml.start()"),
    "neptune": (functions("init_run"), "run = neptune.init_run(); run['rate'] = 1; run['loss'].append(1)"),
    "clearml": (
        "class Task:\n    init = classmethod(lambda *args: print('reported'))\n",
        "assert clearml.Task.init('project').connect({'rate': 1}) == {'rate': 1}",
    ),
    "trackio": (functions("init", "log"), "trackio.init(project='a'); trackio.log({'loss': 1})"),
    "aim": (classes("Run"), "aim.Run().track(1, name='loss')"),
}


@pytest.mark.parametrize("name", TRACKERS)
def test_a_tracker_that_is_used_directly_gets_nothing(name):
    mock, use = TRACKERS[name]
    Path(f"{name}.py").write_text(mock)
    before = snapshot(".")
    assert run([sys.executable, "-c", f"import {name}\n{use}"]) == (0, "")
    assert snapshot(".") == before


def test_a_native_library_reads_a_url_and_is_stopped_before_it_writes_to_one():
    Path("pyarrow.py").write_text("def input_stream(source): print(source)\n" + functions("output_stream"))
    script = "import pyarrow; pyarrow.input_stream('remote://data'); pyarrow.output_stream('remote://results')"
    code, output = run([sys.executable, "-c", script])
    assert code == 1
    assert output.startswith("remote://data\n\nPermissionError: ") and "write to remote://results." in output


def test_the_agent_of_a_sweep_is_stopped():
    Path("wandb.py").write_text(functions("agent"))
    code, output = run([sys.executable, "-c", "import wandb; wandb.agent('sweep')"])
    assert code == 1 and output.strip().startswith("PermissionError: the script was stopped, as wandb.agent")
