"""The page of a comparison: what ``templates/comparison.html`` is filled with."""

from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.comparison.differences import layer_differences, operator_differences, ranking_measures
from lightning_gpuprof.reports.comparison.figures import figure_tables
from lightning_gpuprof.reports.comparison.layers import compared_layers, compilation_gains, in_blocks, shortfalls
from lightning_gpuprof.reports.comparison.sections import leads_to_operators, shared_facts, shared_model
from lightning_gpuprof.reports.document import without_empty
from lightning_gpuprof.reports.html.comparison_charts import deciding_charts, step_charts
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.html.layer_tree import comparison_tree
from lightning_gpuprof.reports.html.loss_chart import loss_chart
from lightning_gpuprof.reports.run.findings import of_level
from lightning_gpuprof.reports.view import View


def comparison_page(comparison: RunComparison, view: View) -> str:
    runs = comparison.runs
    advice = {run.name: of_level(summary, "advice") for run, summary in zip(runs, comparison.aligned, strict=True)}
    deciding, details = figure_tables(comparison)
    return render(
        "comparison.html",
        runs=runs,
        baseline=comparison.baseline.name,
        others=[runs[index].name for index in comparison.others],
        model=shared_model(comparison),
        facts=shared_facts(comparison),
        failed=comparison.failed,
        deciding_charts=deciding_charts(comparison),
        deciding=deciding,
        losses=loss_chart(comparison),
        warnings=comparison.warnings,
        step_charts=step_charts(comparison),
        details=details,
        gains=without_empty([*shortfalls(comparison, view), *compilation_gains(comparison, view)]),
        differences=layer_differences(comparison, view),
        rankings=ranking_measures(comparison, compared_layers(comparison, in_blocks(comparison, view))),
        operators=without_empty(operator_differences(comparison, view)),
        operators_open=leads_to_operators(comparison, view),
        tree=comparison_tree(comparison, view) if any(run.layers for run in comparison.aligned) else None,
        advice={name: findings for name, findings in advice.items() if findings},
    )
