"""From a run's steps to its summary."""
