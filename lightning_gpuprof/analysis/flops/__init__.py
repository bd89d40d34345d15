"""FLOP formulas, and the peak rates of known GPUs."""
