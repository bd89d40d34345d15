"""The shape of the package: imports run one way, and light commands stay light."""

import ast
import os
import re
import subprocess
import sys

import pytest

from lightning_gpuprof import GPUProfiler
from tests.support.reference import ROOT
from tests.support.training import Task, batches, trainer

PACKAGE = ROOT / "lightning_gpuprof"
# A part may import itself and those before it.
ORDER = [
    *("errors", "units", "garbage_collector", "schema", "selection", "config"),
    *("analysis", "formats", "reports", "result", "comparison", "launcher", "nsight"),
    *("torch_internals", "isolation", "capture", "estimation", "methods", "planning", "tuning"),
    *("integrations", "cli", "__init__", "__main__"),
]
FIRST_USER = {
    "torch": "torch_internals",
    "nvtx": "capture",
    "torchmetrics": "integrations",
    "transformers": "methods",
}
FIRST_USER |= {"lightning": "integrations", "pytorch_lightning": "integrations"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for name in imports(path):
            needed = name[1] if name[0] == PACKAGE.name else FIRST_USER.get(name[0])
            if needed is not None and ORDER.index(needed) > own:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {'.'.join(name)}")
    assert wrong == []


def modules_after(code, **variables):
    script = f"import sys\n{code}\nprint(*sys.modules, file=open('modules', 'w'))"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, env={**os.environ, **variables})
    with open("modules") as file:
        return set(file.read().split())


@pytest.mark.parametrize(
    "arguments", [["report", "out"], ["report", "out", "--format", "html"], ["compare", "out", "out"]]
)
def test_reports_import_neither_torch_nor_lightning(arguments):
    trainer(GPUProfiler(steps=1, dirpath="out")).fit(Task(), batches(2))
    modules = modules_after(f"from lightning_gpuprof.cli import main\nassert main({arguments}) == 0")
    assert not modules & {*FIRST_USER, "numpy"}


def test_a_trainer_imports_only_the_entry_point_while_we_are_off():
    modules = modules_after("import lightning\nlightning.Trainer(logger=False)")
    assert {name for name in modules if name.startswith(PACKAGE.name)} == {PACKAGE.name}


def lines_matching(pattern, *, folder=PACKAGE, but=()):
    """In code, not in comments, docstrings or messages."""
    found = []
    for path in folder.rglob("*.py"):
        if not path.relative_to(PACKAGE).as_posix().startswith(but):
            for node in ast.walk(ast.parse(path.read_text())):
                is_name = isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
                if is_name and re.search(pattern, ast.unparse(node)):
                    found.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    return sorted(set(found))


def test_private_torch_names_and_patches_are_in_one_package():
    private_name = r"^((from|import) )?(torch|nn)(\.\w+)*( import |\.)_[A-Za-z]"
    assert lines_matching(private_name, but="torch_internals/") == []
    assert lines_matching(r"^patches\.(replaced|wrapped|entry|appended)$", but="torch_internals/") == []


def test_capture_names_cuda_in_one_file():
    assert lines_matching(r"\b(cuda|cudnn)\b", folder=PACKAGE / "capture", but="capture/device.py") == []
