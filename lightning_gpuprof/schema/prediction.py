"""How far predictions are off. ``make bench ONLY=prediction`` measures these, and ``docs/benchmarks.md`` has more."""

# The mean absolute error of each kind of figure, against real GPUs and on rows that no constant was fitted to.
# Those of times are over all the rows of their kind.
MEAN_ERRORS = {"step time": 0.089, "kernel time": 0.14, "peak memory": 0.02, "reserved memory": 0.021}
# The lowest and the highest mean error of the step time, over the sets of runs, without their GPUs' own efficiencies.
UNMEASURED_GPU_ERRORS = (0.08, 0.18)
