"""On a torch that lacks or has changed a private name, training is the same, and each figure is right or unknown."""

import ast
import functools
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import lightning_gpuprof
from lightning_gpuprof import torch_internals
from lightning_gpuprof.torch_internals.features import Feature
from tests.support import feature_jobs as jobs
from tests.support.changed_torch import Uses, forget_our_package, rename_in
from tests.support.forks import exit_codes, on_two_ranks, stderr_of

FEATURES = {}  # by module and name, as "autograd.ENGINE"
for found in pkgutil.walk_packages(torch_internals.__path__, f"{torch_internals.__name__}."):
    for name, value in vars(importlib.import_module(found.name)).items():
        if isinstance(value, Feature):
            FEATURES[f"{found.name.rpartition('.')[2]}.{name}"] = value

EAGER, UNEDITED = (jobs.eager, "profile"), (jobs.eager, "run")
COMPILED, COMPILED_UNEDITED = (jobs.compiled, "profile"), (jobs.compiled, "run")
INDUCTOR, ESTIMATE, WORKER = (jobs.with_inductor, "profile"), (jobs.estimated, "on"), (jobs.with_a_worker, "profile")
TWO_RANKS = (jobs.data_parallel, "profile")
# The jobs that use each feature, by its name or its module's. Others are met by an eager job.
JOBS = {
    "autograd.ENGINE": [EAGER, UNEDITED, ESTIMATE],
    "loaders": [WORKER],
    "loaders.FETCHES": [WORKER, UNEDITED],
    "module_calls.CHECKPOINTS": [UNEDITED],
    "module_parts.CHILDREN": [EAGER, UNEDITED],
    "autograd.OPERATOR_SWITCH": [EAGER, TWO_RANKS],
    "compiled_code": [COMPILED],
    "dynamo": [COMPILED],
    "distributed": [TWO_RANKS],
    "kineto.CHOICE_OF_RANGES": [TWO_RANKS],
    "compilation": [INDUCTOR],
    "fake": [ESTIMATE],
}
ON_A_GPU = (
    "kineto.EVENT_TREE",
    "cuda.EMPTY_KERNELS",
    "cuda.PEAK_RESETS",
    "wrapper_code.CAPTURES",
    "sync_calls.SYNC_REPORTS",
)
# We once used these, and now get the same through public calls.
DONE_WITHOUT = {
    "_global_forward_hooks": [EAGER, UNEDITED],
    "_global_optimizer_post_hooks": [EAGER],
    "_parameters": [EAGER, UNEDITED],
    "_CheckpointFrame": [EAGER],
    "_orig_mod": [COMPILED],
}
# Renaming these would break torch's C++, Python's own names or the job.
STAYING = {"accumulate_grad", "user_stack", "modules", "clip_grad_norm_", "apply"}


def names_of(feature):
    """What a release could rename: each name's own last part, and the private classes and objects on the way."""
    names = list(feature.reads)
    for need in feature.needs:
        *path, last = need.partition("(")[0].partition(":")[2].split(".")
        names += [part for part in path if re.fullmatch("_[A-Z].*|_.*engine|_world", part)]
        names.append(path[-1] if last.startswith("__") else last)
    return [name for name in names if name not in STAYING]


def jobs_of(label):
    return JOBS.get(label) or JOBS.get(label.partition(".")[0], [EAGER])


ON_THE_HOST = {label: feature for label, feature in FEATURES.items() if label not in ON_A_GPU}
RENAMED = dict(DONE_WITHOUT)
for label, feature in ON_THE_HOST.items():
    for name in names_of(feature):
        RENAMED[name] = list(dict.fromkeys(RENAMED.get(name, []) + jobs_of(label)))

WRAPPED_OR_CALLED = {
    "torch.autograd:_engine_run_backward": [EAGER, UNEDITED],
    "torch.autograd:_get_sequence_nr": [EAGER],
    "torch.nn.modules.module:_has_any_global_hook": [COMPILED],
    "torch._dynamo.eval_frame:_maybe_set_eval_frame": [COMPILED],
    "torch._dynamo.eval_frame:set_skip_guard_eval_unsafe": [COMPILED_UNEDITED],
    "torch._C._dynamo.eval_frame:set_code_exec_strategy": [COMPILED],
    "torch._C._profiler:_RecordFunctionFast": [EAGER],
    "torch.utils.data._utils.worker:_worker_loop": [WORKER],
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._get_data": [WORKER],
    "torch.utils.data.dataloader:_DatasetKind.create_fetcher": [WORKER],
    "torch._inductor.scheduler:BaseSchedulerNode.mark_run": [INDUCTOR],
    "torch.utils._pytree:tree_map_only": [ESTIMATE],
}


@pytest.fixture(scope="module")
def release():
    """Running each job first loads all that it needs of torch, which must be there to be changed."""
    all_jobs = (jobs.eager, jobs.with_a_worker, jobs.compiled, jobs.with_inductor, jobs.estimated)
    weights = {job: jobs.weights_of(job(None)[0]) for job in all_jobs}
    jobs.estimated("on")
    return Uses([*RENAMED, *(re.split("[.:]", path)[-1] for path in WRAPPED_OR_CALLED)]), weights


def passes_after(change, wanted, weights):
    def in_a_fork():
        change()
        forget_our_package()
        for job, how in wanted:
            if job is jobs.data_parallel:
                checked = on_two_ranks(lambda _: jobs.check(*TWO_RANKS, weights[jobs.with_a_worker]))
                assert checked == [0, 0], stderr_of(0)
            else:
                jobs.check(job, how, weights[job])

    assert exit_codes(in_a_fork) == [0], stderr_of(0)


@pytest.mark.parametrize("name", RENAMED)
def test_a_name_is_gone(name, release):
    uses, weights = release
    if not uses.has(name):
        pytest.skip("this torch lacks it already")
    passes_after(functools.partial(uses.rename, name), RENAMED[name], weights)


@pytest.mark.parametrize("first_argument", [False, True], ids=["a keyword and its result", "its first argument"])
@pytest.mark.parametrize("path", WRAPPED_OR_CALLED)
def test_a_function_has_changed(path, first_argument, release):
    uses, weights = release
    if not uses.has(re.split("[.:]", path)[-1]):
        pytest.skip("this torch lacks that function")
    passes_after(functools.partial(uses.change, path, first_argument), WRAPPED_OR_CALLED[path], weights)


def test_the_engine_is_no_longer_told_whether_to_accumulate_by_name(release):
    def change():
        run_backward = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = lambda t_outputs, *args, stores, **kwargs: run_backward(
            t_outputs, *args, accumulate_grad=stores, **kwargs
        )
        rename_in(torch.autograd.backward, "accumulate_grad", "stores")

    passes_after(change, [EAGER], release[1])


@pytest.mark.parametrize(("job", "how"), [EAGER, UNEDITED, WORKER, COMPILED, COMPILED_UNEDITED, INDUCTOR, ESTIMATE])
def test_this_torch_has_all_that_a_job_needs(job, how, release):
    summary = jobs.check(job, how, release[1][job])
    assert "torch-internals" not in [finding["id"] for finding in summary["findings"]]


def private_names_in(path):
    """The attributes, imports and strings of a file that are private names, and not of our own making."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] not in NOT_OF_TORCH:
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_\w+|torch[.:][\w.:]+", str(node.value)):
            yield from re.split("[.:]", node.value)


NOT_OF_TORCH = {"self", "cls", "sys", "aten", "_aten"}  # an operator that torch lacks is listed as uncounted
OF_CUDA_PYTHON_OR_OURS = ("_v2", "_filters_mutated", "_normal_accessor", "_lightning_gpuprof")
NEWER_OPERATORS = {"_fused_rms_norm_backward"}
OF_OTHER_LIBRARIES = {"deepspeed.py", "launchers.py", "trainers.py"}


def test_every_private_name_is_declared():
    """Operators' names and our own aside. The layout's test keeps torch's private modules to `torch_internals`."""
    package = Path(lightning_gpuprof.__file__).parent
    declared = set(re.findall(r"\w+", str([(each.needs, each.reads) for each in FEATURES.values()]))) | NEWER_OPERATORS
    sources = " ".join(path.read_text() for path in package.rglob("*.py"))
    ours = set(re.findall(r"(?:self\.|def |class )(_\w+)(?:[(:]| =)", sources)) - set(vars(torch.nn.Module()))
    undeclared = {
        (path.name, name)
        for path in (package / "torch_internals").rglob("*.py")
        if path.name not in OF_OTHER_LIBRARIES
        for name in private_names_in(path)
        if re.fullmatch(r"_[a-zA-Z]\w+", name) and name not in declared | ours and not hasattr(torch.ops.aten, name)
    }
    assert sorted(found for found in undeclared if not found[1].startswith(OF_CUDA_PYTHON_OR_OURS)) == []
