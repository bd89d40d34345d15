"""Real nsys around a real Trainer. With no GPU there are no kernels, so those are added in nsys's own schema."""

import csv
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lightning_gpuprof import load
from lightning_gpuprof.cli import main
from lightning_gpuprof.config import read_environment
from lightning_gpuprof.launcher import run_program as launching
from lightning_gpuprof.nsight import nsys as nsys_command
from tests.support.nsys_files import add_kernels, export_every_table, launch, nsys, query, ranges, run_script
from tests.support.training import BATCH, HIDDEN, IN, MLP_BACKWARD, MLP_FORWARD, OUT, finding_ids, flops, rows

ON_CPU = "--capture-range=nvtx"  # these scripts train on the CPU, also where there is a GPU
TWO_WINDOWS = """
import pathlib, sys
from lightning_gpuprof import annotate
from tests.support.training import Task, batches, trainer

class Annotated(Task):
    def training_step(self, batch, batch_idx):
        hidden = self.net[1](self.net[0](batch))
        with annotate("head"):
            out = self.net[2](hidden)
        return out.sum()

trainer(gradient_clip_val=1).fit(Annotated(), batches())
pathlib.Path("finished").touch()
sys.exit(7)
"""
NS = {"fwd net.0": 1000, "fwd net.1": 30, "fwd net.2": 500, "bwd net.0": 1100, "bwd net.2": 900, "optimizer": 70}


@pytest.fixture(scope="module")
def two_windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("100% nsys")
    variables = {"LIGHTNING_GPUPROF": "{name: mine}", "MY_TOKEN": "a-secret-value"}
    done = launch(folder, TWO_WINDOWS, "--steps", "3-4,8", ON_CPU, **variables)
    (out,) = (folder / "out").iterdir()
    return done, out


@pytest.fixture(scope="module")
def with_kernels(two_windows, tmp_path_factory):
    """A copy of that run, elsewhere, with one kernel launched in each step at the start of each range in `NS`."""
    out = Path(shutil.copytree(two_windows[1], tmp_path_factory.mktemp("copy") / "out"))
    for report in out.glob("*.nsys-rep"):
        export = report.with_suffix(".sqlite")
        export_every_table(report, export)
        launches, step = {}, None
        for name, start, _, thread, payload in ranges(export):
            step = payload if name == "step" else step
            if name in NS:  # a layer's backward comes in pieces, between the accumulations of its gradients
                launches.setdefault((step, name), (thread, start + 1, NS[name]))
        add_kernels(export, launches.values())
    return out


def test_training_outlives_two_windows_and_its_exit_code_is_ours(two_windows):
    done, out = two_windows
    assert done.returncode == 7, done.stderr
    assert (out.parents[1] / "finished").exists()
    steps = [[it[4] for it in ranges(file) if it[0] == "step"] for file in sorted(out.glob("*.sqlite"))]
    assert steps == [[3, 4], [8]]
    assert "steps 3-4,8" in done.stdout


def test_a_step_has_its_phases_and_its_layers_in_both_passes(two_windows):
    found = {name: (start, end) for name, start, end, *_ in ranges(two_windows[1] / "capture.2.sqlite")}
    inside = {"step": ("data", "transfer", "forward", "backward", "clip", "optimizer", "zero_grad")}
    inside |= {"forward": [f"fwd net.{n}" for n in range(3)], "backward": [f"bwd net.{n}" for n in range(3)]}
    for outer, names in inside.items():
        for name in names:
            assert found[outer][0] <= found[name][0] <= found[name][1] <= found[outer][1], name


def test_a_capture_with_no_kernels_says_so_and_shows_no_time(two_windows):
    done, out = two_windows
    summary = load(out.parent).to_dict()
    assert (summary["name"], summary["timer"], summary["steps"]) == ("mine", "nsight", [3, 4, 8])
    assert flops(summary) == (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    assert {(cost["time_s"], cost["kernels"]) for cost in summary["phases"].values()} == {(None, None)}
    assert "No kernels were recorded" in done.stdout


def test_the_environment_is_in_the_report_and_not_in_the_profile(two_windows):
    done, out = two_windows
    assert b"a-secret-value" in (out / "capture.1.sqlite").read_bytes()
    assert "environment variables" in done.stderr
    (profile,) = out.glob("*/rank0.jsonl")
    assert b"a-secret-value" not in profile.read_bytes()


def test_the_join_gives_each_layer_its_flops_and_its_kernels(with_kernels, capsys):
    assert main(["report", str(with_kernels), "--format", "json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary == load(with_kernels).to_dict()
    assert summary["steps"] == [3, 4, 8]
    first, last = 2 * BATCH * IN * HIDDEN, 2 * BATCH * HIDDEN * OUT
    expected = {"fwd net.0": first, "bwd net.0": first, "fwd net.2": last, "bwd net.2": 2 * last}
    for name, count in expected.items():
        cost = rows(summary)[name[4:]]["forward" if name.startswith("fwd") else "backward"]
        assert (cost["flops"], cost["kernels"]) == (3 * count, 3)
        assert cost["flops_per_s"] == pytest.approx(count / NS[name] * 1e9)
    (head,) = summary["ranges"]
    assert (head["calls"], head["forward"]["flops"], head["backward"]["flops"]) == (3, 3 * last, 6 * last)
    assert not finding_ids(summary) & {"no-kernels", "awaits-nsight", "no-shapes"}


def test_the_join_agrees_with_nsys_stats(with_kernels):
    export = with_kernels / "capture.1.sqlite"
    command = [nsys(), "stats", "-q", "-r", "nvtx_kern_sum", "-f", "csv", export]
    table = csv.DictReader(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines())
    theirs = {row["NVTX Range"].partition(":")[2]: int(row["Total Time (ns)"]) / 1e9 for row in table}
    summary = load(export).to_dict()
    assert summary["steps"] == [3, 4]
    for phase in ("forward", "backward", "optimizer"):
        assert summary["phases"][phase]["time_s"] == pytest.approx(theirs[phase])
    for name in NS.keys() - {"optimizer"}:
        cost = rows(summary)[name[4:]]["forward" if name.startswith("fwd") else "backward"]
        assert cost["time_s"] == pytest.approx(theirs[name])


def test_a_step_without_kernels_is_left_out_of_every_rate(with_kernels, tmp_path):
    out = shutil.copytree(with_kernels, tmp_path / "out")
    query(out / "capture.2.sqlite", "DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL")
    summary = load(out).to_dict()
    assert (summary["steps"], summary["phases"]["forward"]["flops"]) == ([3, 4], 2 * MLP_FORWARD)
    assert "steps-without-kernels" in finding_ids(summary)


def test_backward_ranges_on_autograds_own_thread_give_the_same_layers(with_kernels, tmp_path):
    """As on a GPU: the layers' backward ranges and their launches move to another thread."""
    out = shutil.copytree(with_kernels, tmp_path / "out")
    export = out / "capture.2.sqlite"
    expected = rows(load(export).to_dict())
    query(export, "UPDATE NVTX_EVENTS SET globalTid = globalTid + 1 WHERE category IN (4, 8)")
    for name, start, end, thread, _ in ranges(export):
        if name.startswith("bwd"):
            query(
                export,
                "UPDATE CUPTI_ACTIVITY_KIND_RUNTIME SET globalTid = ? WHERE start BETWEEN ? AND ?",
                thread,
                start,
                end,
            )
    assert rows(load(export).to_dict()) == expected


def test_the_saved_profile_keeps_the_kernels_without_the_report(with_kernels, tmp_path):
    out = shutil.copytree(with_kernels, tmp_path / "out")
    expected = load(out).to_dict()
    (run,) = nsys_command.runs_in(out)
    nsys_command.keep_kernels(run)
    assert load(out).to_dict() == expected  # joined twice
    assert load(shutil.copytree(run, tmp_path / "far" / "shared")).to_dict() == expected


def test_a_report_without_its_profile_has_times_and_unknown_flops(with_kernels):
    export = shutil.copy(with_kernels / "capture.1.sqlite", "alone.sqlite")
    query(export, "UPDATE StringIds SET value = replace(value, 'saves in /', 'saves in /gone/')")
    summary = load(export).to_dict()
    assert rows(summary)["net.0"]["forward"]["time_s"] == pytest.approx(2 * NS["fwd net.0"] / 1e9)
    assert flops(summary)[:2] == (None, None)
    assert "profile-missing" in finding_ids(summary)


WORKERS = """
import time
import torch

class Map(torch.utils.data.Dataset):
    def __len__(self):
        return 14
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(4, 8)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Map()[index] for index in range(14))

if __name__ == "__main__":
    from tests.support.training import Task, trainer

    class Slow(Task):
        def on_train_batch_end(self, *_):
            time.sleep(0.02)

    # Each kind of dataset is forked once and pickled once. A worker that is not forked has to import torch.
    for method, persistent in (("fork", False), ("fork", True), ("spawn", False), ("forkserver", True)):
        loader = torch.utils.data.DataLoader(
            Stream() if persistent else Map(), batch_size=None, num_workers=2 if method == "fork" else 1,
            multiprocessing_context=method, persistent_workers=persistent,
        )
        trainer().fit(Slow(), loader)
"""


def test_workers_are_recorded_under_every_start_method(tmp_path):
    done = launch(tmp_path, WORKERS, "--steps", "2-9", ON_CPU)
    assert done.returncode == 0, done.stderr
    exports = sorted(tmp_path.glob("out/*/*.sqlite"))
    assert len(exports) == 4
    for export, workers in zip(exports, (2, 2, 1, 1), strict=True):
        found = ranges(export)
        fetches = {(name, thread >> 24) for name, _, _, thread, _ in found if name.startswith("worker")}
        assert {name for name, _ in fetches} == {f"worker {n}" for n in range(workers)}, export.name
        assert {it[3] >> 24 for it in found if it[0] == "step"}.isdisjoint(process for _, process in fetches)
        summary = load(export).to_dict()
        assert (summary["steps"], summary["job"]["ranks"]) == (list(range(2, 10)), [0])
        assert summary["workers"]["time_s"] >= 0.01 * summary["workers"]["batches"] > 0


TWO_RANKS = """
import time
from lightning_gpuprof import GPUProfiler
from tests.support.training import Task, batches, trainer

class Late(Task):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        time.sleep(0.5 * (self.global_rank == 1 and batch_idx in (1, 3)))

trainer(GPUProfiler(steps="3-4"), devices=2, strategy="ddp").fit(Late(), batches())
"""


def test_a_capture_made_by_hand_finds_the_profile_of_each_rank(tmp_path):
    (tmp_path / "reports").mkdir()
    flags = "-t nvtx -s none -c nvtx -p window@lightning_gpuprof --capture-range-end=stop -o reports/hand"
    done = run_script(tmp_path, TWO_RANKS, nsys(), "profile", *flags.split())
    assert done.returncode == 0, done.stderr
    assert load("reports/hand.nsys-rep").to_dict()["job"]["flops"] == 2 * 2 * (MLP_FORWARD + MLP_BACKWARD)
    assert [file.name for file in Path("reports").iterdir()] == ["hand.nsys-rep"]
    export_every_table("reports/hand.nsys-rep", "hand.sqlite")
    add_kernels("hand.sqlite", [(it[3], it[1] + 1, 1000) for it in ranges("hand.sqlite") if it[0] == "fwd net.0"])
    for rank in (0, 1):
        summary = load("hand.sqlite", rank=rank).to_dict()
        assert summary["steps"] == [3, 4]
        assert summary["phases"]["forward"]["flops_per_s"] == pytest.approx(MLP_FORWARD / 1e-6)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no NVTX ranges for operators")
def test_operator_ranges_carry_shapes_and_give_the_flops(tmp_path):
    done = launch(tmp_path, TWO_WINDOWS, "--steps", "3-4", "--operators", "--memory", "--backtraces", ON_CPU)
    assert done.returncode == 7, done.stderr
    (report,) = tmp_path.glob("out/*/*.nsys-rep")
    export = report.with_suffix(".sqlite")
    export_every_table(report, export)
    products = [it for it in ranges(export) if it[0].startswith(("aten::addmm,", "aten::mm,"))]
    assert f"sizes = [[{HIDDEN}], [{BATCH}, {IN}], [{IN}, {HIDDEN}]" in products[0][0]
    add_kernels(export, [(thread, start + 1, 1000) for _, start, _, thread, _ in products])
    summary = load("out").to_dict()
    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)
    assert rows(summary)["net.2"]["backward"]["counted_time_s"] == pytest.approx(2 * 2 * 1e-6)


def dry_run(capsys, *options):
    assert main(["nsys", "--dry-run", *options, "--", sys.executable, "train.py", "--steps", "--"]) == 0
    out, err = capsys.readouterr()
    return shlex.split(out), err


@pytest.mark.parametrize("gpu", [True, False])
def test_dry_run_prints_a_command_and_writes_nothing(gpu, capsys, monkeypatch):
    nsys()
    monkeypatch.setattr(nsys_command, "has_gpu", lambda: gpu)
    monkeypatch.setenv("LIGHTNING_GPUPROF", '{steps: 1, name: "a, b: {c}", stages: [fit, test]}')
    words, err = dry_run(capsys, "--steps", "10-12,20", "--backtraces", "-t", "cuda,nvtx,osrt")
    assert words[-4:] == [sys.executable, "train.py", "--steps", "--"]
    assert f"--capture-range={'cudaProfilerApi' if gpu else 'nvtx'}" in words
    assert {"--capture-range-end=repeat", "--sample=process-tree", "--python-backtrace=cuda", "-t"} <= set(words)
    assert any(word.startswith("--cudabacktrace=kernel") for word in words)
    assert not any(word.startswith("--trace=") for word in words)
    assert ("no GPU" in err) != gpu
    monkeypatch.setenv(*words[0].split("=", 1))
    given = read_environment()
    assert (given["steps"], given["name"], given["stages"]) == ("10-12,20", "a, b: {c}", ["fit", "test"])
    assert list(Path().iterdir()) == []


def test_an_older_nsys_gets_only_flags_that_it_offers(capsys, monkeypatch, tmp_path):
    old = tmp_path / "nsys"
    flags = (
        "  -o, --output=\n  -t, --trace=\n  -c, --capture-range=\n  --capture-range-end=\n  --kill=\n  -s, --sample="
    )
    old.write_text(f"#!/bin/sh\necho '{flags}'")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    words, err = dry_run(capsys, "--backtraces")
    given = words[words.index("profile") + 1 : -4]
    assert {word.partition("=")[0] for word in given} <= set(flags.replace("=", " ").split())
    assert "--capture-range-end=stop" in words
    assert "only the first window" in err and "cannot record Python backtraces" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("python train.py", "after '--'"),
        ("-- train.py", "-- python train.py"),
        ("--steps 5:9 -- true", "not ':'"),
        ("--stpes 5 -- true", "--stpes is neither"),
        ("-o elsewhere -- true", "--dirpath"),
        ("-- true", "nothing was recorded"),
    ],
)
def test_bad_use_gets_one_message(words, message, capfd):
    nsys()
    assert main(["nsys", *words.split()]) == 2
    assert message in capfd.readouterr().err


def test_a_signal_reaches_the_tool_and_its_exit_code_comes_back():
    tool = "trap 'exit 9' TERM; touch ready; while :; do sleep 0.05; done"
    code = f"from lightning_gpuprof.launcher.run_program import run; exit(run(['sh', '-c', {tool!r}], {{}}).code)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while not Path("ready").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 9
    assert launching.run(["sh", "-c", "echo said; kill -9 $$"], {}) == (137, "said\n")
