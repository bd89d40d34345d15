"""Several runs against a baseline."""
