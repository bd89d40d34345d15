"""A step's figures without running it."""
