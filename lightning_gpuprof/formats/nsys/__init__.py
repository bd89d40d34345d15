"""Nsight Systems reports."""
