"""Compares the summaries of several runs with a baseline. The way in is `ratios.RunComparison`.

`ratios` has each run's figures and their ratios to the baseline's. `alignment` finds the same layer in each run, and
`differences` then compares layers, operators and kernels. `mismatches` warns of what makes runs hard to compare,
`loss_curves` lays their losses over the same steps, and `gates` judges the ratios for CI.
"""
