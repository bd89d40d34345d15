"""The guide's script has the findings that the guide names, and none after its changes."""

import re
import runpy
from pathlib import Path

import pytest

from lightning_gpuprof import profile
from tests.support.planted import advice_in
from tests.support.reference import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulation")]

SCRIPT = (ROOT / "examples/slow_script.py").read_text()
GUIDE = (ROOT / "docs/faster.md").read_text()
LOOP = "for _ in range(30):\n"


def with_changes(count):
    script = SCRIPT
    for diff in re.findall(r"```diff\n(.*?)```", GUIDE, re.DOTALL)[:count]:
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        assert script.count(old) == 1
        script = script.replace(old, new)
    return script


def ids_for(script):
    """A fast host is not to be had in a test, so what depends on the host alone is left out."""
    Path("train.py").write_text(script.replace(LOOP, "def step():\n"))
    names = runpy.run_path("train.py")
    with profile(names["model"], 2) as profiler:
        for _ in range(3):
            with profiler.step():
                names["step"]()
    return {finding["id"] for finding in advice_in(profiler.result.to_dict())} - {"launch-bound"}


def test_the_guides_changes_clear_the_findings():
    assert ids_for(SCRIPT) == {"host-sync", "fp32-products", "unfused-optimizer", "unfused-attention"}
    assert ids_for(with_changes(4)) == {"unaligned-shapes"}
    assert ids_for(with_changes(5)) == set()
