"""A script that changes files sees what it would see without us, and the files stay as they were."""

import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation import launch, shells
from tests.isolation import file_cases
from tests.isolation.support import furnished, needs_landlock, results_in, run, snapshot


@pytest.fixture(scope="module")
def for_real(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        furnished(tmp_path_factory.mktemp("real"), file_cases.CASES, file_cases.furnish, patch)
        return results_in(subprocess.check_output([sys.executable, "-B", file_cases.__file__], text=True))


@pytest.fixture(scope="module", params=[True, False], ids=["landlock", "no-landlock"])
def in_isolation(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        before = furnished(root := tmp_path_factory.mktemp("isolated"), file_cases.CASES, file_cases.furnish, patch)
        return root, before, run([sys.executable, file_cases.__file__], landlock=request.param).output


@pytest.mark.parametrize("name", file_cases.CASES)
def test_python_changes_only_its_view(name, for_real, in_isolation):
    root, before, output = in_isolation
    assert snapshot(root / name) == before[name]
    assert for_real[name]["result"] != "failed"
    assert results_in(output)[name] == for_real[name], output.partition("\nresults: ")[0]


@pytest.fixture
def _unchanged(tmp_path):
    file_cases.furnish()
    before = snapshot(tmp_path)
    yield
    assert snapshot(tmp_path) == before


SHELL_LINES = {
    "rm -rf out": "out/",
    "mv last.ckpt old.ckpt": "last.ckpt",
    "cp settings.py last.ckpt": "last.ckpt",
    "echo new > last.ckpt": "last.ckpt",
    "echo new | tee -a best": "best",
    "mkdir runs": "runs",
    "ln -sf last.ckpt best": "best",
    "sed -i s/1/2/ ./settings.py": "./",
}


@needs_landlock
@pytest.mark.usefixtures("_unchanged")
@pytest.mark.parametrize(("line", "named"), SHELL_LINES.items())
def test_the_kernel_keeps_a_shell_from_changing_files(line, named):
    code, output = run(["sh", "-c", line], LC_ALL="C")
    assert code != 0 and named in output and "Permission denied" in output


@needs_landlock
@pytest.mark.usefixtures("_unchanged")
def test_the_kernel_keeps_native_code_from_changing_files():
    calls = "[c.unlink(b'last.ckpt'), c.truncate(b'last.ckpt', 0), c.creat(b'new', 0o600), c.rmdir(b'empty')]"
    assert run([sys.executable, "-c", f"import ctypes; c = ctypes.CDLL(None); print({calls})"]) == (0, f"{[-1] * 4}\n")


@pytest.mark.usefixtures("_unchanged")
@pytest.mark.parametrize("line", SHELL_LINES)
def test_without_landlock_such_a_command_is_not_started(line):
    with pytest.raises(InputError, match="may change files"):
        run(["sh", "-c", f"cd .\n{line}"], landlock=False)


@pytest.mark.usefixtures("_unchanged")
@pytest.mark.parametrize("call", ["os.system('rm -rf out')", "subprocess.run(['/bin/rm', '-rf', 'out'])"])
def test_without_landlock_a_script_is_stopped_before_such_a_command(call):
    script = f"import os, subprocess\ntry: {call}\nfinally: print('it went on')"
    code, output = run(["sh", "-c", '"$0" -c "$SCRIPT"; echo next', sys.executable], landlock=False, SCRIPT=script)
    assert code == 1
    assert output.splitlines()[-1].startswith("PermissionError: ") and "rm -rf out" in output.splitlines()[-1]


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-c", "print(2 > 1)", "--task", "cp", "--name", "rm"],
        ["sh", "-c", "nvidia-smi 2>/dev/null | grep '>' >&2; python train.py 2>&1  # rm -rf out"],
        ["git", "rev-parse", "HEAD"],
    ],
)
def test_without_landlock_a_command_that_only_reads_may_run(command):
    assert shells.refusal(command) is None


def test_a_file_too_large_to_copy_stops_the_script_and_is_named():
    with open("tokens.bin", "wb") as file:
        file.truncate(2**31)
    before = os.stat("tokens.bin")
    script = "import os; open('tokens.bin', 'rb'); os.rename('tokens.bin', 'a'); os.rename('a', 'b'); open('b', 'r+')"
    code, output = run([sys.executable, "-c", script])
    assert code == 1 and output.splitlines()[-1].startswith("PermissionError: ") and os.path.abspath("b") in output
    assert os.stat("tokens.bin") == before


WRITE = "import pathlib, sys\nfor name in sys.argv[1:]: pathlib.Path(name).write_text('new')"


def test_only_caches_and_writable_folders_are_really_written(tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)
    Path("cache/my-project").mkdir(parents=True)
    kept = ["cache/huggingface/hub/weights", "cache/torch/hub/weights", "profiles/run"]
    command = [sys.executable, "-c", WRITE, *kept, "cache/my-project/last.ckpt", "cache/torch/last.ckpt"]
    assert run(command, writable=[Path("profiles")], XDG_CACHE_HOME=str(tmp_path / "cache")) == (0, "")
    left = {*kept, "cache/my-project", *(str(folder) for name in kept for folder in Path(name).parents)}
    assert set(snapshot(".")) == left


@pytest.mark.usefixtures("_unchanged")
@pytest.mark.parametrize("place", [".", ".."])
def test_a_cache_that_holds_the_project_does_not_unprotect_it(place):
    assert run([sys.executable, "-c", WRITE, "last.ckpt"], HF_HUB_CACHE=place, TRITON_CACHE_DIR=place) == (0, "")


@pytest.mark.usefixtures("_unchanged")
def test_compilers_and_sockets_get_real_folders_whichever_the_script_names():
    script = """
import multiprocessing.connection, os
os.environ["TRITON_CACHE_DIR"], os.environ["TMPDIR"] = "triton", "out"
multiprocessing.connection.Listener()
os.execlp("sh", "sh", "-c", 'mkdir "$TRITON_CACHE_DIR" "$TORCH_EXTENSIONS_DIR"')
"""
    assert run([sys.executable, "-c", script], TORCH_EXTENSIONS_DIR=".") == (0, "")


@pytest.mark.usefixtures("_unchanged")
def test_data_in_the_users_temporary_folder_is_found_and_protected(tmp_path, monkeypatch):
    script = """
import os, shutil
assert os.path.isdir(os.environ["TMPDIR"] + "/out") and os.system('test -d "$TMPDIR/out"') == 0
print(open(os.environ["TMPDIR"] + "/out/epoch1.ckpt").read())
shutil.rmtree(os.environ["TMPDIR"] + "/out")
"""
    monkeypatch.setenv("TMPDIR", tempfile.gettempdir())  # the compile cache stays out of the watched folder
    monkeypatch.setattr(launch, "tempfile", types.SimpleNamespace(**vars(tempfile) | {"gettempdir": lambda: tmp_path}))
    assert run([sys.executable, "-c", script]) == (0, "the earlier out/epoch1.ckpt\n")


def test_a_socket_fits_in_the_temporary_folder_under_a_long_path(tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    script = "from multiprocessing.connection import Listener; print(Listener().address)"
    code, output = run([sys.executable, "-c", script])
    assert code == 0 and not Path(output.strip()).parents[1].exists()
