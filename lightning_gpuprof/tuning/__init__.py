"""``tune`` and ``compare --methods``, as the launcher runs them. Nothing here imports torch."""
