"""Making torchrun and ``accelerate launch`` start one process, which waits for no other. This imports no torch."""

import os
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.torch_internals import patches

_RANKS = "LIGHTNING_GPUPROF_RUN_RANKS"
_ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ACCELERATES_MODES = ("multi_gpu", "use_fsdp", "use_deepspeed", "use_megatron_lm", "use_parallelism_config")


def ranks() -> int | None:
    """How many ranks the job's launcher was asked for; None without a launcher."""
    count = os.environ.get(_RANKS) or os.environ.get("WORLD_SIZE", "")
    return int(count) if count.isdecimal() else None


def shrink_torchrun(launcher: Any) -> None:
    """Patch ``torch.distributed.launcher.api``, so that the launcher's own process becomes the only rank."""

    def become_the_rank(
        _launch: Any, config: Any, entrypoint: Any, arguments: list[Any], *_args: Any, **_kwargs: Any
    ) -> Any:
        os.environ.update(_ONLY_RANK, **{_RANKS: str(config.max_nodes * config.nproc_per_node)})
        if callable(entrypoint):
            return {0: entrypoint(*arguments)}
        local_rank = "${local_rank}"  # torchrun's macro
        os.execvp(entrypoint, [entrypoint, *(word.replace(local_rank, "0") for word in arguments)])

    patches.route(launcher, "launch_agent", become_the_rank)


def count_one_gpu(run: Any) -> None:
    """Patch ``torch.distributed.run``, so that the words ``gpu`` and ``auto`` mean one rank and need no GPU."""
    patches.route(run, "determine_local_world_size", lambda read, text: 1 if text in ("gpu", "auto") else read(text))


def shrink_accelerate_launch(launch: Any) -> None:
    """Patch ``accelerate.commands.launch``, so that it starts one plain process."""

    def with_one_process(validate: Callable[..., Any], arguments: Any) -> Any:
        validated = validate(arguments)  # this adds those of its config file
        os.environ[_RANKS] = str(arguments.num_processes or 1)
        vars(arguments).update(dict.fromkeys(_ACCELERATES_MODES, False), num_processes=1, num_machines=1)
        return validated

    patches.route(launch, "_validate_launch_command", with_one_process)


def keep_accelerate_alone(state: Any) -> None:
    """Patch ``accelerate.state``, which would join a group wherever a launcher's variables are set."""
    patches.route(state, "PartialState._prepare_backend", lambda *_, **_kwargs: (None, state.DistributedType.NO))


def keep_groups_alone(distributed: Any) -> None:
    """Patch ``torch.distributed``, so that a script which makes a process group gets one with a single rank."""

    def alone(initialize: Callable[..., None], *_args: Any, **_kwargs: Any) -> None:
        initialize("gloo", store=distributed.HashStore(), rank=0, world_size=1)

    if distributed.is_available():
        patches.route(distributed, "init_process_group", alone)
