"""Profiles an unedited training script, for the commands ``run``, ``nsys`` and ``ncu`` and for trials.

The launcher puts ``startup/sitecustomize.py`` on ``PYTHONPATH``, which calls `attachment.attach` once the script has
imported torch. A Lightning Trainer then gets our callback through its entry point, and a Hugging Face Trainer from
`huggingface`. Any other loop is followed by `session`. It learns from `step_finder` where steps begin and end, and from
`models` which models train. `call_sites` tells the finder where in the user's code each call comes from.
"""
