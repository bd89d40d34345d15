"""torch.profiler traces."""
