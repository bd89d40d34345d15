"""From the saved records of a run to its `Summary`. The way in is `summary.summarize`.

This is how a kernel's time reaches a layer's row. Attribution has already put it into the `Work` at
``Step.layers[phase][layer]`` of the step that launched it.

1. `rank_run` adds the saved steps up into one, `RankRun.summed`, which has that same table.
2. `tables.layer_rows` makes a `LayerRow` for each layer, and `costs` turns its `Work` in each pass into a `Cost`.
3. `rollup` folds those rows by depth or by type, as a report asks.
4. ``reports/run/layers.py`` divides a row's cost by the number of recorded steps, and writes it in a cell.

The step time, and rates such as samples per second, come from the other steps, which are not recorded. `cycles` groups
them into update cycles during the run, `steady_steps` chooses the cycles that count, and `throughput` works out the
figures. `history` covers the run's whole wall time and its loss, and `job` the figures over all ranks.
"""
