"""``lightning-gpuprof plan -- COMMAND``: starting a script, which answers at its first batch."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

from msgspec import structs

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.nsight import run_program
from lightning_gpuprof.schema.plan import Answer, Question

_LEAVE_NO_TRACE = {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONDONTWRITEBYTECODE": "1",
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_DROPS_OUR_PATH = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)\S*|\b(?:unset|env -u) PYTHONPATH|\benv -i\b"
    r"|\bpython[\d.]*(?: -[bBdOPqsuv]+| -[WX] ?\S+)* -[bBdOPqsuv]*[EIS]\w*"
)
_WHAT_IS_PLANNED = (
    "plan takes a script that calls fit() of a Lightning Trainer or train() of a Hugging Face Trainer, "
    "with data for one batch. For any other, call lightning_gpuprof.estimate and largest_batch in Python."
)


def answer_for(command: list[str], question: Question) -> Answer:
    """Run `command` to its first batch, where its own process plans it.

    Raises:
        InputError: If the script cannot be planned.
    """
    _check_path_is_kept(command)
    question = structs.replace(question, dirpath=os.path.abspath(question.dirpath))  # the script may change folder
    with tempfile.TemporaryDirectory(prefix="lightning-gpuprof-", ignore_cleanup_errors=True) as name:
        status = Path(name)
        no_profiling = run_program.switched_on({"enabled": False})
        variables = _LEAVE_NO_TRACE | no_profiling | run_status.plan_variables(status, question)
        code = run_program.run_until(lambda: run_status.was_stopped(status), command, variables)
        outcome, fault = run_status.outcome(status), run_status.fault(status)
    if isinstance(outcome, Answer):
        return outcome
    raise InputError(outcome or _why_none(fault, code))


def _check_path_is_kept(command: list[str]) -> None:
    """A Python that does not get our start-up file would train in earnest."""
    lines = [" ".join(command)]
    for word in command:
        if word.endswith(".sh"):
            with contextlib.suppress(OSError):
                lines += Path(word).read_text(errors="replace").splitlines()
    for line in lines:
        if found := _DROPS_OUR_PATH.search(line.partition("#")[0]):
            raise InputError(
                f"the script would train in earnest, as {found[0]!r} drops the PYTHONPATH by which plan stops it. "
                "Remove that, or add to the path, as in PYTHONPATH=src:$PYTHONPATH."
            )


def _why_none(fault: str | None, code: int) -> str:
    if fault is not None:
        return f"{fault}. Install this release of lightning-gpuprof for that Python."
    if code == 0:
        return f"the script ended with code 0 and did not train. {_WHAT_IS_PLANNED}"
    return (
        f"the script ended with code {code} before there was a plan. It must get to its first training batch on the "
        "CPU: mend the error above, or call lightning_gpuprof.estimate and largest_batch in Python."
    )
