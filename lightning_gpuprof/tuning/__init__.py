"""The launcher's side of ``tune`` and ``compare --methods``. Nothing here imports torch.

A trial is one isolated start of the user's script, which trains briefly with some change. `trials` runs them, and has
`try_methods`, the way in for ``compare --methods``. `tuner.tune` decides which trials ``tune`` needs, and `verdicts`
judges their speed and their loss. What happens inside the script is in `integrations.trial`.
"""
