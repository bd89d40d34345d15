"""Which model a run is of."""

from lightning_gpuprof.reports.view import ancestors
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Summary

_CONTAINERS = frozenset({"Module", "ModuleDict", "ModuleList", "Sequential", "OptimizedModule"})


def model_name(summary: Summary) -> str | None:
    """The class of the innermost module that holds all the work, so not a wrapper's. None if the run's name has it."""
    modules = [row for row in summary.layers if row.type is not None]
    working = [row.name for row in modules if row.param_bytes or row.forward.flops]
    if not working:
        return None
    types = {row.name: row.type for row in modules}
    innermost = common_ancestor(working)
    classes = (types.get(name) for name in (innermost, *ancestors(innermost), ""))
    name = next((name for name in classes if name and name not in _CONTAINERS), None)
    return None if name is None or name in summary.name else name
