"""Nsight Compute, without a GPU.

These check that ncu accepts the flags, that the metric expression finds the counters of every chip that ncu lists, that
the filters select the right invented kernels and no collective, and that the DRAM bytes equal those of NVIDIA's own
reader for its sample reports. Two chips have no tensor cores, and the Tegra chips have no DRAM counter.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

from lightning_gpuprof.cli import main
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.nsight.ncu import run_folder
from lightning_gpuprof.nsight.ncu.command import (
    NcuRequest,
    build,
    dram_bytes,
    filters,
    metrics_argument,
    scalar_flops,
    tensor_flops,
)
from lightning_gpuprof.nsight.ncu.counters import join
from lightning_gpuprof.nsight.ncu.run_folder import read_kernels
from tests.support.ncu_files import Launch, write_report
from tests.support.reference import python_path, require

SCALAR = "sm__sass_thread_inst_executed_op_{}_pred_on.sum"
TENSOR = "sm__ops_path_tensor_src_{}.sum"
INSTRUCTIONS = [kind + name for kind in "fdh" for name in ("add", "mul", "fma")]
ODD = 'a,b/c[0]@*+$ (x)\\:"y","z"\N{GREEK SMALL LETTER ALPHA}'


def counters(tensor=0, ffma=0, dram=0):
    zeros = {SCALAR.format(name): 0 for name in INSTRUCTIONS}
    return zeros | {SCALAR.format("ffma"): ffma, TENSOR.format("fp16"): tensor, "dram__bytes.sum": dram}


@pytest.fixture
def ncu():
    require(find_tool("ncu"), "Nsight Compute")
    return find_tool("ncu")


def said(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def imported(ncu, report, *flags):
    Path("table.csv").write_text(said(ncu, "--import", report, "--csv", "--page", "raw", "--print-units=base", *flags))
    return list(read_kernels(Path("table.csv")))


def dry_run(capsys, *flags):
    assert main(["ncu", "--dry-run", *flags, "--", sys.executable, "-c", "pass"]) == 0
    words = shlex.split(capsys.readouterr().out)
    variables = list(takewhile(re.compile(r"[A-Z_]+=").match, words))
    return " ".join(variables), words[len(variables) :]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--phase", "backward", "--phase", "optimizer", "--replay-mode", "application"],
        ["--layer", "net.0", "--layer", ODD, "--clock-control", "base", "--dirpath", "100%h"],
        ["--range", ODD, "--ncu-args=--set full"],
    ],
)
def test_real_ncu_accepts_our_flags(ncu, capsys, flags):
    _, command = dry_run(capsys, *flags)
    assert not os.listdir()
    Path(command[command.index("--export") + 1].replace("%%", "%")).parent.mkdir(parents=True)
    # ncu looks for the driver only once it has accepted every flag.
    reached = "failed to connect to the CUDA driver|No kernels were profiled"
    assert re.search(reached, said(*command))
    assert not re.search(reached, said(command[0], "--nvtx-include", "a@b@c//", *command[1:]))


def test_no_device_setting_changes_unless_asked(ncu, capsys):
    variable, command = dry_run(capsys, "--steps", "7")
    line = " ".join(command)
    assert "--clock-control none" in line and "--pipeline-boost-state dynamic" in line
    assert "--target-processes all" in line and "--profile-from-start off" in line
    assert 'steps: "7"' in variable and 'ranks: "0"' in variable


def test_flags_that_an_older_ncu_lacks_are_left_out():
    command = build(Path("ncu"), "--nvtx --metrics arg", NcuRequest(ranges=("a",)), Path("out"), ["true"])
    assert not {"--pipeline-boost-state", "--nvtx-push-pop-scope", "--config-file"} & set(command)


def test_the_metric_expression_finds_every_chips_counters_once(ncu):
    chips = said(ncu, "--list-chips").replace(" ", "").strip().split(",")
    expression = re.compile(metrics_argument().removeprefix("regex:"))
    listing = re.split(r"^Chip (\w+)", said(ncu, "--query-metrics", "--chips", ",".join(chips)), flags=re.MULTILINE)
    assert sorted(listing[1::2]) == sorted(chips)
    for chip, text in zip(listing[1::2], listing[2::2], strict=True):
        offered = [f"{name}.sum" for name in re.findall(r"^(\w+) +Counter", text, re.MULTILINE)]
        found = dict.fromkeys(filter(expression.search, offered), 1)
        tensor = [it for it in offered if it.startswith(TENSOR[:-6]) and not re.search(r"sparsity|realt|int1\b", it)]
        assert tensor_flops(found) == (len(tensor) or None), chip
        assert tensor or chip in ("tu116", "tu117")  # these have no tensor cores
        paired = 2 + 2 + 4 if SCALAR.format("ffma2") in offered else 0
        assert scalar_flops(found) == 2 * (1 + 1 + 2) + (2 + 2 + 4) + paired, chip
        assert dram_bytes(found) == (None if chip[-1] in "bc" else 1), chip  # Tegra has no DRAM of its own


def test_a_total_and_its_parts_count_once():
    both = {TENSOR.format("fp16"): 10, TENSOR.format("fp16_dst_fp32"): 10, TENSOR.format("fp64"): 1}
    assert tensor_flops(both) == 11


TREE = [
    Launch("f_net", [("step", 1), "forward", "fwd net"], counters()),
    Launch("f_child", [("step", 1), "forward", "fwd net", "fwd net.0"], counters()),
    Launch("f_net2", [("step", 1), "forward", "fwd net2", ("mine", None, "<default domain>")], counters()),
    Launch("f_odd", [("step", 1), "forward", f"fwd {ODD}", ODD], counters()),
    Launch("b_child", ["backward", "bwd net.0"], counters(), thread=2, other_threads=((1, ["step", "backward"]),)),
    Launch("b_netx0", ["backward", "bwd netx0", "mine"], counters(), thread=2),
    Launch("r_child", ["backward", "bwd head", "fwd net.0"], counters(), thread=2),
    Launch("ncclDevKernel_AllReduce", ["backward", "bwd (gradient accumulation)"], counters(), thread=2),
    Launch("adam", [("step", 1), "optimizer"], counters()),
    Launch("validation", [], counters()),
]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (NcuRequest(), "f_net f_child f_net2 f_odd b_child b_netx0 r_child adam"),
        (NcuRequest(phases=("backward", "optimizer")), "b_child b_netx0 r_child adam"),
        (NcuRequest(layers=("net",)), "f_net f_child b_child r_child"),
        (NcuRequest(layers=("net.0",), phases=("forward",)), "f_child"),
        (NcuRequest(layers=("net",), phases=("backward",)), "b_child r_child"),
        (NcuRequest(layers=("",), phases=("forward",)), "f_net f_child f_net2 f_odd"),
        (NcuRequest(layers=(ODD, "net2")), "f_net2 f_odd"),
        (NcuRequest(ranges=("mine", ODD)), "f_net2 f_odd b_netx0"),
        (NcuRequest(ranges=("min",)), ""),
    ],
)
def test_real_ncu_selects_what_was_asked_and_no_collective(ncu, request_, expected):
    write_report("tree.ncu-rep", TREE)
    command = build(ncu, "", request_, Path("out"), ["true"])
    flags = ["--kernel-name", command[command.index("--kernel-name") + 1]]
    flags += [word for expression in filters(request_) for word in ("--nvtx-include", expression)]
    assert [kernel.name for kernel in imported(ncu, "tree.ncu-rep", *flags)] == expected.split()


@pytest.mark.parametrize("main_thread", [1, 3])
def test_a_users_range_around_backward_reaches_the_autograd_thread(ncu, capsys, main_thread):
    others = ((main_thread, ["step", ("mine", None, "<default domain>"), "backward"]),)
    launch = Launch("k", ["backward", "bwd net.0"], counters(), thread=2, other_threads=others)
    write_report("scope.ncu-rep", [launch._replace(process_scope=True)])
    request = NcuRequest(ranges=("mine",))
    assert "--nvtx-push-pop-scope process" in " ".join(dry_run(capsys, "--range", "mine")[1])
    run_folder.export(ncu, Path("scope.ncu-rep"), Path("table.csv"))
    result = join(Path("table.csv"), request, [], "")
    assert [(row.name, row.phase) for row in result.layers + result.ranges] == [
        ("net.0", "backward"),
        ("mine", "backward"),
    ]


def test_range_names_survive_ncus_quoting(ncu):
    write_report("odd.ncu-rep", [Launch("k<a, b>(c)", [("step", 12), ODD, ("x:y", None, "NCCL")], counters(dram=5))])
    (kernel,) = imported(ncu, "odd.ncu-rep")
    assert kernel.stack == (("lightning_gpuprof", "step"), ("lightning_gpuprof", ODD), ("NCCL", "x:y"))
    assert (kernel.name, kernel.counters["dram__bytes.sum"]) == ("k<a, b>(c)", 5)


def test_nvidias_sample_reports_agree_with_its_python_reader(ncu, capsys):
    extras = next((it / "extras" for it in ncu.resolve().parents if (it / "extras/samples").is_dir()), None)
    require(extras, "the sample reports of Nsight Compute")
    reports = sorted(map(str, extras.glob("samples/*/*.ncu-rep")))
    script = """import sys, ncu_report
for path in sys.argv[1:]:
    kernel = ncu_report.load_report(path).range_by_idx(0).action_by_idx(0)
    print(kernel["dram__bytes_read.sum"].value() + kernel["dram__bytes_write.sum"].value())"""
    expected = subprocess.check_output([sys.executable, "-B", "-c", script, *reports], cwd=extras / "python").split()
    assert len(reports) == len(expected) >= 6
    for report, size in zip(reports, expected, strict=True):
        assert main(["ncu", "--show", report, "--format", "json"]) == 0
        (row,) = json.loads(capsys.readouterr().out)["phases"]
        assert (row["kernels"], row["dram_bytes"]) == (1, float(size))
        assert row["flops"] is row["tensor_flops"] is row["scalar_flops"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give the command"),
        (["--range", "a", "--layer", "b", "--", "true"], "does not combine"),
        (["--layer", "b", "--phase", "optimizer", "--", "true"], "only in forward and backward"),
        (["--rank", "0-3", "--", "true"], "one rank"),
        (["--steps", "3:4", "--", "true"], "not ':'"),
        (["--ncu-args='", "--", "true"], "quotation"),
        (["--show", "absent"], "does not exist"),
        (["--show", "."], "contains no run"),
    ],
)
def test_bad_input(capsys, flags, message):
    assert main(["ncu", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_foreign_file_and_a_flag_of_ours_are_refused(ncu, capsys):
    Path("x.ncu-rep").write_text("no report")
    assert main(["ncu", "--show", "x.ncu-rep"]) == main(["ncu", "--ncu-args=-k gemm", "--", "true"]) == 2
    assert re.search(r"cannot read x.ncu-rep.*\n.*we set --kernel-name", capsys.readouterr().err)


def test_reader_takes_thousands_commas_and_refuses_a_cut_file():
    table = Path("t.csv")
    head = '==PROF== Connected\n"ID","Process ID","Kernel Name","a__b.sum","c__d.sum"\n"","","","byte",""\n'
    table.write_text(head + '"0","1","k","1,234,567","n/a"\n')
    assert [kernel.counters for kernel in read_kernels(table)] == [{"a__b.sum": 1234567}]
    for text, message in ((head + '"0","1","k","1,2', "cut off"), (head.replace("byte", "Mbyte"), "scaled units")):
        table.write_text(text)
        with pytest.raises(InputError, match=message):
            list(read_kernels(table))


# The stand-in runs the program as ncu would, leaves a report that the test prepared, and hands all else to real ncu.
STAND_IN = """#!{python}
import os, shutil, subprocess, sys
words = sys.argv[1:]
if "--export" not in words:
    os.execv({real!r}, [{real!r}, *words])
program = words[len(words) - words[::-1].index("--nvtx-include") + 1 :]
for _ in range(2 if "application" in words else 1):
    code = subprocess.call(program, env=dict(os.environ, NV_COMPUTE_PROFILER_PERFWORKS_DIR="."))
if os.path.exists("prepared.ncu-rep"):
    shutil.copy("prepared.ncu-rep", words[words.index("--export") + 1])
if code:
    print(f"==ERROR== The application returned an error code ({{code}}).")
sys.exit(1 if code else 0)
"""
TRAINING = "from tests.support.training import *; trainer().fit(Task(), batches(4)); raise SystemExit(7)"
LOOP = """import torch, lightning_gpuprof as g
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
with g.profile(net) as prof:
    for _ in range(3):
        with prof.step():
            with g.annotate("mine"):
                loss = net(torch.ones(4, 8)).sum()
            loss.backward()
"""


@pytest.fixture
def stand_in(ncu, tmp_path, monkeypatch):
    script = tmp_path / "bin" / "ncu"
    script.parent.mkdir()
    script.write_text(STAND_IN.format(python=sys.executable, real=str(ncu)))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", python_path())


def shown(capfd):
    capfd.readouterr()
    assert main(["ncu", "--show", "out", "--format", "json"]) == 0
    result = json.loads(capfd.readouterr().out)
    fields = ("flops", "tensor_flops", "scalar_flops", "dram_bytes", "kernels")
    rows = result["phases"] + result["layers"] + result["ranges"]
    return result, {(row["name"], row["phase"]): tuple(row[field] for field in fields) for row in rows}


def test_an_unchanged_trainer_end_to_end(stand_in, capfd, monkeypatch):
    first, second = 2 * 4 * 8 * 16, 2 * 4 * 16 * 2  # the matmuls of tests.support.training.mlp
    step = [
        Launch("gemm", ["step", "forward", "fwd net", "fwd net.0"], counters(first, 8, 1000)),
        Launch("relu", ["step", "forward", "fwd net", "fwd net.1"], counters(0, 0, 500)),
        Launch("gemm", ["step", "forward", "fwd net", "fwd net.2"], counters(0, second // 2, 200)),
        Launch("gemm", ["backward", "bwd net.2"], counters(4 * second, 0, 300), thread=2),
        Launch("sgd", ["step", "optimizer"], counters(0, 178, 40)),
    ]
    write_report("prepared.ncu-rep", 2 * step)
    assert main(["ncu", "--steps", "1-2", "--dirpath", "out", "--", sys.executable, "-c", TRAINING]) == 7
    report = capfd.readouterr().out.partition("Task: hardware counters")[2].partition("See it again")[0]
    assert re.search(r"net\.2 +backward +512 +1\.02 k +0 +2\.00 +300 B +1\n", report)
    assert "FLOP/s" not in report and max(map(len, report.splitlines())) <= 100
    monkeypatch.setattr("lightning_gpuprof.cli.ncu.find_tool", lambda name: None)  # showing it again needs no ncu
    result, rows = shown(capfd)
    assert result["steps"] == [1, 2]
    assert rows["forward", "forward"] == (2 * (first + second), 2 * first, 2 * (16 + second), 3400, 6)
    assert rows["optimizer", "optimizer"] == (0, 0, 4 * 178, 80, 2)
    assert rows["net.0", "backward"] == (2 * first, None, None, None, 0)
    assert "backward of net.0" in " ".join(result["notes"])


@pytest.mark.parametrize("gpus", [None, "0", "0,1"])
@pytest.mark.parametrize("launcher", ["train", "torchrun", "deepspeed"])
def test_the_program_runs_once_and_so_loses_no_file(stand_in, monkeypatch, gpus, launcher):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus or "")
    if gpus is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    Path(launcher).write_text("mv last.ckpt previous.ckpt; echo new > last.ckpt")
    Path("last.ckpt").write_text("old\n")
    main(["ncu", "--", "sh", launcher])
    assert (Path("previous.ckpt").read_text(), Path("last.ckpt").read_text()) == ("old\n", "new\n")


def test_a_selection_under_application_replay(stand_in, capfd):
    forward = Launch("gemm", ["step", "forward", "mine", "fwd (root)", "fwd 1"], counters(256))
    write_report("prepared.ncu-rep", [forward, Launch("gemm", ["backward", "bwd 1", "fwd 0"], counters(9))])
    flags = ["--steps", "1", "--dirpath", "out", "--layer", "1", "--layer", "11", "--replay-mode", "application"]
    assert main(["ncu", *flags, "--", sys.executable, "-c", LOOP]) == 0
    result, rows = shown(capfd)
    assert result["steps"] == [1] and "no layer '11'. Did you mean '1'?" in result["notes"][0]
    assert rows["forward", "forward"] == rows["1", "forward"] == (2 * 4 * 16 * 2, 256, 0, 0, 1)
    assert {row["name"] for row in result["layers"]} == {"1"}

    (folder,) = Path("out").iterdir()
    (folder / run_folder.REQUEST).write_text('{"ranges": ["mine"], "replay_mode": "application"}')
    _, rows = shown(capfd)
    assert rows["mine", "forward"][:2] == (2 * 4 * (8 * 16 + 16 * 2), 256)
    assert rows["1", "forward"][0] is None  # the layer may run outside the range too
    assert rows["0", "recompute"][1] == 9
    (folder / run_folder.REQUEST).write_text('{"extra": ["--launch-count", "2"], "replay_mode": "application"}')
    result, rows = shown(capfd)
    assert {row[0] for row in rows.values()} == {None} and "only some of the kernels" in result["notes"][0]


def test_a_driver_without_its_profiling_library_is_explained(stand_in, capfd):
    assert main(["ncu", "--", "sh", "-c", "echo ==ERROR== LibraryNot''Loaded; exit 9"]) == 9
    assert "could not load the driver's profiling library" in capfd.readouterr().err


def test_no_report_is_explained_and_never_shown_as_zeros(stand_in, capfd):
    assert main(["ncu", "--", "sh", "-c", "echo ==ERROR== ERR_NVGPUCTR''PERM; exit 3"]) == 3
    printed = capfd.readouterr()
    assert "NVreg_RestrictProfilingToAdminUsers=0" in printed.err and "Phases" not in printed.out
    assert main(["ncu", "--", "true"]) == 2
    assert "ncu measured no kernel" in capfd.readouterr().err
