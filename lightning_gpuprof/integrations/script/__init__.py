"""Profiling a script that knows nothing of us, as ``run``, ``nsys`` and ``ncu`` do."""
