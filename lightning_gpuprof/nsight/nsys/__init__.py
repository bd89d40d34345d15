"""Running Nsight Systems."""
