"""Adapters from training loops to one capture session."""
