"""Building and running Nsight commands. Nothing here imports torch."""
