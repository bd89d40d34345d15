"""Reading hardware counters with Nsight Compute.

`command` builds the ncu command, and `run_folder` reads the files that its run leaves. `counters` sets the measured
kernels beside our FLOP counts, by phase and layer, and `report` prints the result.
"""
