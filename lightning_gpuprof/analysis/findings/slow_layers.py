"""The rule for layers, and code between them such as a loss, that take much of the time outside matmuls."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.analysis.findings.evidence import NOISE_S, has_compiled_code
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import ancestors, label, pass_flops, pass_time
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, Finding, LayerRow, Summary
from lightning_gpuprof.units import percent

_SLOW_RATIO = 4  # of a layer's share of the time to its share of the FLOPs, where matmuls are not timed apart
_LEAF_SHARE = 0.25  # of the model's time
_CONTAINER_SHARE = 0.5  # higher, as a container's own code, such as a loss, takes some time in any model
_NEARLY_ALL = 0.8
_NOTABLE_SHARE = 0.1  # of the layers' time: an operator with less is not named
_OPERATORS_NAMED = 3
_FSDP_COPIES = ("aten::split_with_sizes_copy", "aten::_chunk_cat")  # they run in a block, but are not its code


class _LayerGroup(NamedTuple):
    """Layers of one type, which are judged together."""

    rows: list[LayerRow]
    is_container: bool  # they call other layers, and their time is that of their own code


class _ModelTotals(NamedTuple):
    """The model's passes in all recorded steps."""

    time_s: float
    recurring_s: float  # with each layer at its fastest step
    flops: int


def slow_layers(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``slow-layers``: one type of layer takes much of the model's time, and not in matmuls.

    Each condition must hold for the time that recurs in every recorded step, so that a disturbed step gives no finding.
    It has no saving, as a profile does not show what a compiler or another formula would gain.
    """
    passes = [summary.phases[phase] for phase in PASSES]
    time_s, flops = sum(cost.time_s or 0 for cost in passes), sum(cost.flops or 0 for cost in passes)
    model = _ModelTotals(time_s, _recurring_s(summary.layers, run), flops)
    if not run.gives_rates or model.recurring_s < NOISE_S * len(summary.steps):
        return
    slow = [group for group in _groups(summary, run, model) if _is_slow(group, run, model)]
    if not slow:
        return
    rows, is_container = max(slow, key=lambda group: _time_without_outlier(group.rows))
    share = f"{percent(sum(map(pass_time, rows)) / time_s)} of the model's time"
    if flops and not _may_hide_matmuls(rows):
        own_flops = sum(map(pass_flops, rows))
        share += f" for {percent(own_flops / flops) if own_flops else 'none'} of its FLOPs"
    message = (
        f"{_subject(rows, is_container)} {share}{_above_all(rows, run)}. Look for a cheaper form of that work, or let "
        "torch.compile fuse it with the operators around it."
    )
    example = _example(rows).name
    yield Finding("slow-layers", message, layer=None if example == OUTSIDE else example)


def _groups(summary: Summary, run: RankRun, model: _ModelTotals) -> list[_LayerGroup]:
    """The layers of each type whose time is not that of matmuls."""
    working = [row for row in summary.layers if row.type and (pass_time(row) or pass_flops(row))]
    containers = {ancestor for row in working for ancestor in ancestors(row.name)} | {OUTSIDE}
    if working:  # in a trace without layers, everything is outside them
        working += [row for row in summary.layers if row.name == OUTSIDE]
    by_type: dict[tuple[str | None, bool], list[LayerRow]] = {}
    for equals in _equal_rows(_uncompiled(working, summary, run)):
        is_container = equals[0].name in containers
        if _may_hide_matmuls(equals) and not is_container and equals[0].param_bytes:  # such as a quantized layer
            continue
        is_heavy_loss = is_container and _is_a_heavy_loss(equals, run, model)
        if is_heavy_loss or _is_outside_matmuls(equals, run, model):
            by_type.setdefault((equals[0].type, is_container), []).extend(equals)
    return [_LayerGroup(rows, is_container) for (_, is_container), rows in by_type.items()]


def _is_a_heavy_loss(rows: list[LayerRow], run: RankRun, model: _ModelTotals) -> bool:
    """Whether one container's own matmuls dwarf those of all layers. Attention is the model's work, not a loss."""
    if len(rows) > 1 or _time_share(rows, run, model) < _NEARLY_ALL or pass_flops(rows[0]) == model.flops:
        return False
    return not any("attention" in name for name in _operator_times(rows, run))


def _is_slow(group: _LayerGroup, run: RankRun, model: _ModelTotals) -> bool:
    """Whether the group takes a large share of the time."""
    if _time_share(group.rows, run, model) < (_CONTAINER_SHARE if group.is_container else _LEAF_SHARE):
        return False
    if _may_hide_matmuls(group.rows) and not _is_in_torchs_operators(group.rows, run):
        return False
    return not any(name in _FSDP_COPIES for name, _ in _operator_times(group.rows, run).most_common(1))


def _recurring_s(rows: list[LayerRow], run: RankRun) -> float:
    """The rows' time in the passes of all recorded steps, had each always been as fast as in its fastest one."""
    fastest_ns = run.recorded.fastest_ns
    return sum(fastest_ns.get((phase, row.name), 0) for row in rows for phase in PASSES) * len(run.steps) / 1e9


def _time_share(rows: list[LayerRow], run: RankRun, model: _ModelTotals) -> float:
    """The rows' share of the model's time, without what one slow layer or one slow step adds to it."""
    return min(_time_without_outlier(rows) / model.time_s, _recurring_s(rows, run) / model.recurring_s)


def _uncompiled(rows: list[LayerRow], summary: Summary, run: RankRun) -> list[LayerRow]:
    """Leaves out the rows whose time a compiler has made: those that hold fused kernels, or run generated ones."""
    if not has_compiled_code(run):
        return rows
    summed = run.summed
    holders = {common_ancestor(entry.layers) for entry in summary.fused} | {*summed.compiled, *summed.unsplit_replays}
    return [row for row in rows if row.name not in holders and _is_in_torchs_operators([row], run)]


def _is_in_torchs_operators(rows: list[LayerRow], run: RankRun) -> bool:
    """Whether their slowest operator is torch's own. Generated and custom kernels may be matmuls, or fused already."""
    return any(name.startswith("aten::") for name, _ in _operator_times(rows, run).most_common(1))


def _equal_rows(rows: list[LayerRow]) -> list[list[LayerRow]]:
    """Groups the rows that have the same type and do the same work, such as one layer of each block."""
    groups: dict[object, list[LayerRow]] = {}
    for row in rows:
        groups.setdefault(_likeness(row), []).append(row)
    return list(groups.values())


def _likeness(row: LayerRow) -> object:
    return row.type, row.calls, pass_flops(row), row.param_bytes, row.saved_bytes


def _is_outside_matmuls(rows: list[LayerRow], run: RankRun, model: _ModelTotals) -> bool:
    """Whether most of their time is outside matmuls. Where the timer sees no operators, only their FLOPs can tell."""
    if rows[0].forward.counted_time_s is not None:
        return sum(cost.counted_time_s or 0 for row in rows for cost in _passes(row)) < _recurring_s(rows, run) / 2
    has_few_flops = _SLOW_RATIO * sum(map(pass_flops, rows)) < model.flops * _time_share(rows, run, model)
    return has_few_flops and not _may_hide_matmuls(rows)


def _may_hide_matmuls(rows: list[LayerRow]) -> bool:
    """Whether some of their work has no FLOP count, and so may be a matmul that we do not know."""
    return not all(cost.complete and cost.flops is not None for row in rows for cost in _passes(row))


def _time_without_outlier(rows: list[LayerRow]) -> float:
    """The rows' time, with the slowest of several taken as the next slowest: one outlier among them is noise."""
    times = sorted(map(pass_time, rows))
    return sum(times[:-1]) + times[-2] if len(times) > 2 else sum(times)


def _like_the_slowest(rows: list[LayerRow]) -> list[LayerRow]:
    likeness = _likeness(max(rows, key=pass_time))
    return [row for row in rows if _likeness(row) == likeness]


def _example(rows: list[LayerRow]) -> LayerRow:
    equals = _like_the_slowest(rows)
    return equals[0] if len(equals) > 2 else max(rows, key=pass_time)


def _subject(rows: list[LayerRow], is_container: bool) -> str:
    example = _example(rows)
    if example.name == OUTSIDE:
        return "Code outside the modules, such as a loss, takes"
    name = label(example.name)
    if len(rows) == 1:
        who = f"{name} ({example.type})"
    else:
        relation = "such as" if len(_like_the_slowest(rows)) > 2 else "led by"
        who = f"{len(rows)} {example.type} layers, {relation} {name},"
    if is_container:
        return f"The own code of {who} takes"
    return f"{who} takes" if len(rows) == 1 else f"{who} take"


def _operator_times(rows: list[LayerRow], run: RankRun) -> Counter[str]:
    """The nanoseconds of these layers' operators. Only the slowest operators of slow layers are recorded."""
    names = {row.name for row in rows}
    times: Counter[str] = Counter()
    for pattern in run.summed.patterns:
        if pattern.kind == "operator" and pattern.layer in names:
            times[pattern.operator] += pattern.time_ns
    return times


def _above_all(rows: list[LayerRow], run: RankRun) -> str:
    """The end of a sentence, such as ``, above all in aten::exp, aten::mul``."""
    least_ns = _NOTABLE_SHARE * sum(map(pass_time, rows)) * 1e9
    slowest = _operator_times(rows, run).most_common(_OPERATORS_NAMED)
    names = [name for name, time_ns in slowest if time_ns >= least_ns and not name.startswith("(")]
    return f", above all in {', '.join(names)}" if names else ""


def _passes(row: LayerRow) -> tuple[Cost, Cost, Cost]:
    return row.forward, row.backward, row.recompute
