"""Which model a run is of."""

from lightning_gpuprof.reports.view import enclosing
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Summary

_CONTAINERS = frozenset({"Module", "ModuleDict", "ModuleList", "Sequential"})


def model_name(summary: Summary) -> str | None:
    """The class of the innermost module that holds all the work, so not a wrapper's. None if the run's name has it."""
    types = {row.name: row.type for row in summary.layers if row.type is not None}
    working = [row.name for row in summary.layers if row.name in types and (row.param_bytes or row.forward.flops)]
    holder = common_ancestor(working) if len(working) > 1 else ""
    classes = [types[name] for name in (holder, *enclosing(holder)) if name in types]
    name = next((name for name in classes if name not in _CONTAINERS), types.get(""))
    return None if name is None or name in summary.name else name
