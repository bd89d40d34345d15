"""The ways to time a step."""
