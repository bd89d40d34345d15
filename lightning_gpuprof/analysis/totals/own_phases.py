"""A trace often begins with the kernels of earlier steps. Figures per step are of the steps' own work."""

from lightning_gpuprof.schema.summary import NamedCost, PhaseCost, Summary

_ROUNDING_S = 1e-9


def own_phases(summary: Summary) -> dict[str, PhaseCost]:
    """The phases, without "unattributed" where the steps' busy time has no room for it."""
    attributed = {phase: cost for phase, cost in summary.phases.items() if phase != "unattributed"}
    compute_s = sum(cost.time_s or 0 for phase, cost in attributed.items() if phase != "communication")
    unattributed_s = summary.phases["unattributed"].time_s
    if summary.device.busy_s is None or not compute_s or not unattributed_s:
        return summary.phases
    room_s = summary.device.busy_s - (summary.exposed_communication_s or 0) - compute_s
    return attributed if unattributed_s > room_s + _ROUNDING_S else summary.phases


def own_rows(summary: Summary, rows: list[NamedCost]) -> list[NamedCost]:
    """Of its operators or its kernels."""
    phases = own_phases(summary)
    return [row for row in rows if row.phase in phases]
