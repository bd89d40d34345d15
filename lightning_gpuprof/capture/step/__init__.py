"""Recording one step: hooks, ranges and the autograd graph."""
