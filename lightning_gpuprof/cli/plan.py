"""``lightning-gpuprof plan``: plans a named model here, or starts a script that answers at its first batch."""

import argparse
import contextlib
import math
import os
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from msgspec import structs

from lightning_gpuprof.analysis.flops.known_gpus import find_gpu
from lightning_gpuprof.cli import output, parsing, streams
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation import launch
from lightning_gpuprof.launcher import run_program, run_status
from lightning_gpuprof.reports import render_plans
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.plan import Answer, Question

_POLL_S = 0.05
_STANDARD_ERROR = 2
_WHAT_IS_PLANNED = (
    "plan takes a script that calls fit() of a Lightning Trainer or train() of a Hugging Face Trainer, "
    "with data for one batch. For any other, call lightning_gpuprof.estimate and largest_batch in Python."
)

_LINKS = ("gpus_per_node", "node_gb_per_s", "network_gb_per_s")
_OF_A_NAMED_MODEL = ("tokens", "input", "trust_remote_code")


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "plan",
        help="predict the memory, speed and cost of training; needs no GPU",
        usage="%(prog)s MODEL --device D [options]\n       %(prog)s --device D [options] -- COMMAND...",
        description="Predict the memory, speed and cost of training a model with several methods and numbers of GPUs, "
        "and rank those plans. This needs no GPU.\n"
        "Name a model, or give your training command. A script runs on the CPU as far as its first batch, and what "
        "it writes is thrown away.",
        examples=[
            "meta-llama/Llama-3.1-8B --device L40S --gpus 1,4,8 --tokens 2048",
            "torchvision:resnet50 --device L40S --input 3x224x224",
            "--device L40S -- python train.py",
        ],
    )
    parser.set_defaults(models=[], command=None)
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        action=_ModelOrCommand,
        metavar="MODEL | -- COMMAND",
        help="a Hugging Face id, folder or config.json, timm:NAME or torchvision:NAME; "
        "or the training command of a Lightning or Hugging Face Trainer script",
    )

    add = parser.add_argument_group("the GPUs").add_argument
    add(
        "--device",
        action="append",
        default=[],
        metavar="D",
        help='required: the GPU to plan for, such as L40S or "rtx 4090"; can be repeated',
    )
    add(
        "--gpus",
        type=_counts,
        action="extend",
        default=[],
        metavar="N,N",
        help="the numbers of GPUs to try (default: 1, or the script's)",
    )
    add("--price", type=_positive, metavar="P", help="the price of one GPU for an hour")
    usual = "(default: what is usual for the device)"
    add("--gpus-per-node", type=_count, metavar="N", help=f"the GPUs in one machine {usual}")
    add("--node-gb-per-s", type=_positive, metavar="X", help=f"an all-reduce's bus bandwidth within a node {usual}")
    add("--network-gb-per-s", type=_positive, metavar="X", help=f"the same across nodes {usual}")

    training = parser.add_argument_group("the training")
    add = training.add_mutually_exclusive_group().add_argument
    add("--tokens", type=_count, metavar="N", help="the length of each sequence, for a MODEL of text")
    add("--input", type=_shape, metavar="SHAPE", help="the shape of one sample for any other MODEL, such as 3x224x224")
    add = training.add_mutually_exclusive_group().add_argument
    add(
        "--total-tokens",
        type=_positive,
        metavar="N",
        help="the tokens in the whole job, such as 1e9; adds its hours, and with --price its cost",
    )
    add("--total-samples", type=_positive, metavar="N", help="the same in samples, over all epochs")
    add = training.add_argument
    add(
        "--methods",
        type=_names,
        action="extend",
        default=[],
        metavar="M,M",
        help=f"any of {parsing.METHODS} (default: full,lora,qlora)",
    )
    add(
        "--precision",
        metavar="P",
        help="one of Lightning's names (default: the script's, or else bf16-true with adapters and bf16-mixed without)",
    )
    add("--global-batch", type=_count, metavar="N", help="the samples in one optimizer update, over all GPUs")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with a model")

    report = parser.add_argument_group("the report")
    output.add_file_flags(report)
    add = report.add_argument
    add("--top", type=output.whole_number, metavar="N", help="show the first N plans; 0 shows all")
    add(
        "--save",
        type=_count,
        metavar="N",
        help="save the plan numbered N as an estimate, which 'report' shows by layer",
    )
    add("--dirpath", metavar="DIR", help="the folder to save it in (default: gpuprof)")
    return parser


def run(arguments: argparse.Namespace) -> int:
    _check_subject(arguments)
    question = _question(arguments)
    output.check_file(arguments)
    if question.save:
        _check_folder(Path(question.dirpath).absolute())
    with contextlib.redirect_stdout(sys.stderr):  # libraries, and a model's own code, may print
        answer = _answer(arguments, question)
    form = output.format_of(arguments)
    output.write(render_plans(answer, question, form, View(top=arguments.top)), arguments)
    if form == "csv":  # it has no place for them
        for note in answer.notes:
            streams.tell(note.message, lead="Note: ")
    if answer.saved:
        streams.tell(f"saved plan {question.save}. See it with: lightning-gpuprof report {shlex.quote(answer.saved)}")
    return 0


def _answer(arguments: argparse.Namespace, question: Question) -> Answer:
    from lightning_gpuprof.estimation.api import on_fake_tensors
    from lightning_gpuprof.planning.progress import shown_progress

    with on_fake_tensors(question.devices[0]):
        from lightning_gpuprof.planning import named_models, planner

    planner.check(question)
    if arguments.command:
        return answer_for(arguments.command, question)
    [name] = arguments.models
    with shown_progress() as progress:
        progress(0, 0, f"building {name}")
        workload = named_models.workload_of(
            name, tokens=arguments.tokens, shape=arguments.input, trust_remote_code=arguments.trust_remote_code
        )
        return planner.plan(workload, question, progress)


def answer_for(command: list[str], question: Question) -> Answer:
    """Run `command` to its first batch, where its own process plans it.

    Raises:
        InputError: If the script cannot be planned.
    """
    launch.check_command(command, "plan")
    with tempfile.TemporaryDirectory(prefix="lightning-gpuprof-", ignore_cleanup_errors=True) as name:
        status = Path(name)
        # The folder for saving may hold the user's files too, so the script does not get to write there.
        asked = run_status.plan_variables(status, structs.replace(question, dirpath=str(status / "saved")))
        variables = {"CUDA_VISIBLE_DEVICES": ""} | run_program.switched_on({"enabled": False}) | asked
        with launch.isolated(command, variables, status, output=_STANDARD_ERROR) as program:
            while program.poll() is None and not run_status.was_stopped(status):
                time.sleep(_POLL_S)
        outcome = run_status.outcome(status)
        if not isinstance(outcome, Answer):
            raise InputError(outcome or _why_none(run_status.fault(status), run_program.exit_code(program)))
        if outcome.saved is None:
            return outcome
        kept = Path(question.dirpath, Path(outcome.saved).name).absolute()
        return structs.replace(outcome, saved=str(shutil.copytree(outcome.saved, kept)))


def _why_none(fault: str | None, code: int) -> str:
    if fault is not None:
        return f"{fault}. Install this release of lightning-gpuprof for that Python."
    if code == 0:
        return f"the script ended with code 0 and did not train. {_WHAT_IS_PLANNED}"
    return (
        f"the script ended with code {code} before there was a plan. It must get to its first training batch on the "
        "CPU: mend the error above, or call lightning_gpuprof.estimate and largest_batch in Python."
    )


# Checking the arguments


def _check_subject(arguments: argparse.Namespace) -> None:
    """Check that there is either one model or one command to plan, and no flag that is meant for the other."""
    if len(arguments.models) > 1:
        words = " and ".join(map(repr, arguments.models))
        raise InputError(f"got {words}. Give one model, quote a name with spaces, and put -- before a command.")
    if bool(arguments.models) == bool(arguments.command):
        raise InputError(
            "give either a model or a training command: lightning-gpuprof plan MODEL --device L40S, "
            "or lightning-gpuprof plan --device L40S -- python train.py"
        )
    if arguments.command:
        run_program.check_program(arguments.command, "plan")
        for key in _OF_A_NAMED_MODEL:
            if getattr(arguments, key):
                flag = f"--{key.replace('_', '-')}"
                raise InputError(f"{flag} is for a model's name, and a script has its own model and batch. Remove it.")


def _check_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot save in {folder}, as {nearest} is no folder to write in. Choose another --dirpath.")


def _question(arguments: argparse.Namespace) -> Question:
    if not arguments.device:
        raise InputError('name the GPU to plan for, as in --device L40S or --device "rtx 4090".')
    if arguments.dirpath is not None and arguments.save is None:
        raise InputError("--dirpath says where --save N saves a plan. Add --save 1 for the fastest.")
    if arguments.input and arguments.total_tokens:
        raise InputError("a sample of --input has no tokens. Give the job's length as --total-samples.")
    return Question(
        devices=list(dict.fromkeys(find_gpu(name).name for name in arguments.device)),
        gpus=list(dict.fromkeys(arguments.gpus)),
        methods=list(dict.fromkeys(arguments.methods)),
        precision=arguments.precision,
        global_batch=arguments.global_batch,
        total_tokens=arguments.total_tokens,
        total_samples=arguments.total_samples,
        price=arguments.price,
        links={key: getattr(arguments, key) for key in _LINKS if getattr(arguments, key)},
        save=arguments.save,
        dirpath=arguments.dirpath or "gpuprof",
    )


class _ModelOrCommand(argparse.Action):
    """Takes everything from the first word that is no flag. Only then does argparse keep the ``--`` of a command."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, words: Any, *_: Any) -> None:
        if not words:
            return
        first, *rest = words
        if first == "--":
            namespace.command = rest
        else:
            namespace.models = [*namespace.models, first]
            parser.parse_args(rest, namespace)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _counts(text: str) -> list[int]:
    try:
        return [_count(part) for part in text.split(",")]
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts, such as 1,4,8") from None


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(_count(part) for part in text.lower().split("x"))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not the shape of one sample, such as 3x224x224") from None


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 0.9 or 1e9")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
