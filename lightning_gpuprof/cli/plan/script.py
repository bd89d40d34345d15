"""``lightning-gpuprof plan -- COMMAND``: starting a script, which answers at its first batch."""

import shutil
import tempfile
import time
from pathlib import Path

from msgspec import structs

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.isolation import launch
from lightning_gpuprof.nsight import run_program
from lightning_gpuprof.schema.plan import Answer, Question

_POLL_S = 0.05
_STANDARD_ERROR = 2
_WHAT_IS_PLANNED = (
    "plan takes a script that calls fit() of a Lightning Trainer or train() of a Hugging Face Trainer, "
    "with data for one batch. For any other, call lightning_gpuprof.estimate and largest_batch in Python."
)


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
