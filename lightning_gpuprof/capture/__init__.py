"""Watching a live step. This package imports torch, and knows no training framework."""
