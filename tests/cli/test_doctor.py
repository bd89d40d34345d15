"""The doctor on invented machines, and the explanations of the tools' errors."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from lightning_gpuprof.cli import doctor as doctor_command
from lightning_gpuprof.cli import main
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.nsight.query import ask
from lightning_gpuprof.nsight.tools import explain
from tests.support.reference import require

H100 = {"cuda": "13.0", "rocm": None, "gpus": ["NVIDIA H100 80GB HBM3"] * 2, "cupti": True, "log": ""}
HEALTHY = {
    "nvidia-smi": "echo 580.65.06",
    "nsys": "echo 'version 2025.3.1.90'; echo '- CPU Profiling Environment (process-tree): OK'",
    "ncu": """echo "$@" >> calls; echo 'Version 2025.2.0.0 --clock-control --pipeline-boost-state'
echo '  sm__cycles_elapsed.sum   cycle   1,234'""",
}


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the doctor with shell scripts in place of the tools and of the Python that probes torch."""

    def run(facts=H100, then="", **tools):
        for name, body in (HEALTHY | {"python": f"echo 'FACTS {json.dumps(facts)}'; {then}"} | tools).items():
            if body is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
                (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        monkeypatch.setattr("lightning_gpuprof.formats.nsight_executables._USUAL_FOLDERS", ())
        assert main(["doctor"]) == 0
        return parsed(capsys.readouterr().out)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return run


def parsed(text):
    assert max(map(len, text.splitlines())) <= 100
    blocks = re.split(r"\n(?=\S)", text.partition("\n\n")[0])
    assert all(re.search(r"\n +fix ", block) for block in blocks if block[14:].startswith("problem"))
    return {block[:14].strip(): " ".join(block[14:].split()) for block in blocks}


def test_a_healthy_machine_whose_clocks_stay_as_they_are(doctor, tmp_path):
    found = doctor()
    assert {text.split()[0] for text in found.values()} == {"ok"}
    assert "2 x NVIDIA H100" in found["GPU"] and "2025.3.1.90" in found["nsys"] and "580.65" in found["Driver"]
    assert "--clock-control none --pipeline-boost-state dynamic" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize(
    ("machine", "check", "words"),
    [
        ({"facts": H100 | {"gpus": [], "cuda": None}}, "GPU", "CPU build"),
        ({"facts": H100 | {"gpus": []}}, "GPU", "driver that supports CUDA 13.0"),
        ({"python": "echo 'ImportError: libcudnn.so.9'; exit 1"}, "GPU", "ImportError: libcudnn"),
        ({"facts": H100 | {"gpus": ["NVIDIA GeForce GT 1030"]}}, "Peak rate", "peak_tflops"),
        ({"facts": H100 | {"cupti": False, "log": "CUPTI_ERROR_NOT_INITIALIZED (15)"}}, "CUPTI", "WSL"),
        ({"facts": {"cuda": "13.0", "rocm": None, "gpus": ["T4"]}, "then": "kill -SEGV $$"}, "CUPTI", "signal 11"),
        ({"nvidia-smi": r"printf 'library version mismatch \377\033[2J'; exit 18"}, "Driver", "Reboot"),
        ({"nsys": None}, "nsys", "Install NVIDIA Nsight Systems"),
        ({"nsys": HEALTHY["nsys"].replace(": OK", ": Fail")}, "CPU sampling", "perf_event_paranoid"),
        ({"ncu": "echo 2025.2; echo ==ERROR== ERR_NVGPUCTRPERM"}, "GPU counters", "NVreg_Restrict"),
        ({"ncu": "exit 127"}, "ncu", "exited with code 127"),
    ],
)
def test_each_problem_gets_its_fix(doctor, machine, check, words):
    found = doctor(**machine)[check]
    assert found.startswith("problem") and words in found


def test_a_bad_variable_an_old_torch_and_reserved_counters(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTNING_GPUPROF", "{stepz: 3}")
    monkeypatch.setattr(doctor_command, "_version", lambda name: "2.5.1+cu121" if name == "torch" else "10.0")
    (tmp_path / "params").write_text("RmProfilingAdminOnly: 1\n")
    monkeypatch.setattr(doctor_command, "DRIVER_PARAMETERS", tmp_path / "params")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    found = doctor(ncu=None)
    assert "Did you mean 'steps'" in found["Variable"] and found["Versions"].endswith("pip install 'torch>=2.6'")
    assert "NVreg_Restrict" in found["GPU counters"]


def test_a_hanging_tool_is_ended_with_its_children():
    answer = ask(["sh", "-c", "sleep 600 & echo $!; wait"], 1)
    assert answer.failure == "gave no answer in 1 s"
    with contextlib.suppress(psutil.NoSuchProcess):
        child, deadline = psutil.Process(int(answer.output)), time.monotonic() + 60
        while child.status() != psutil.STATUS_ZOMBIE:  # the signal takes a moment
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_this_machine_with_the_real_tools(capsys):
    require(find_tool("nsys") and find_tool("ncu"), "nsys and ncu")
    import torch

    assert main(["doctor"]) == 0
    found = parsed(capsys.readouterr().out)
    assert found["GPU"].startswith("ok" if torch.cuda.is_available() else "problem torch sees none")
    assert all(found[name].startswith("ok") for name in ("Versions", "Variable", "nsys", "ncu"))
    assert "nsys can" in found["CPU sampling"]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "NVreg_RestrictProfilingToAdminUsers=0"),
        ("failed with error CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED (39)", "one profiler"),
        ("==ERROR== Profiling is not supported on device 0.", "Turing"),
        ("==ERROR== Profiling failed because a driver resource was unavailable.", "dcgmi"),
        ("==ERROR== Insufficient driver version to profile on device 0.", "Update the driver"),
        ("==WARNING== No kernels were profiled.", "closing slash"),
        ("Generated:\n    No reports were generated", "never began"),
        ("CUPTI_ERROR_INSUFFICIENT_PRIVILEGES (35)", "may not use CUPTI"),
        ("CUPTI_ERROR_NOT_INITIALIZED\nIf you see CUPTI_ERROR_INSUFFICIENT_PRIVILEGES, refer to the manual", "WSL"),
    ],
)
def test_a_known_error_gets_one_explanation(output, words):
    (explanation,) = explain(f"Epoch 0\n{output}\n{output}\n")
    assert words in explanation


def test_real_ncu_without_a_driver_is_explained_and_healthy_output_is_not():
    require(find_tool("ncu") and find_tool("nsys"), "nsys and ncu")
    assert explain(ask([find_tool("ncu"), "--version"], 60).output + "==PROF== Profiling 0%..100% - 5 passes") == []
    printed = subprocess.run([find_tool("ncu"), "true"], capture_output=True, text=True)
    (explanation,) = explain(printed.stdout + printed.stderr)
    assert "No NVIDIA driver" in explanation or "saw no kernel" in explanation
