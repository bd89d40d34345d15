"""Advice about the model, and notes on how to read the figures."""
