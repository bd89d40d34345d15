"""Pure functions from events to figures. Nothing here imports torch."""
