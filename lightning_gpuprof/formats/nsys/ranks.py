"""The ranks that an Nsight Systems report records."""

import re
from typing import NamedTuple

from lightning_gpuprof.formats.nsys.database import Database

# The variables for a rank and the number of ranks: torch's own, then those of the launchers that it may run under.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_NUMBER = re.compile(r"(?:^|;)(\w+)=(\d{1,9})(?=;|$)")


class Launched(NamedTuple):
    rank: int
    world_size: int


def rank_of_nsys(database: Database) -> Launched | None:
    """By the environment that nsys was started in. It is a process's own only where each has its own nsys."""
    rows = database.rows("TARGET_INFO_SYSTEM_ENV", "name value")
    environment = next((str(value) for name, value in rows if name == "DeviceEnvironment"), "")
    numbers = {name: int(value) for name, value in _NUMBER.findall(environment)}
    return next((Launched(numbers[rank], numbers.get(size, 1)) for rank, size in _VARIABLES if rank in numbers), None)
