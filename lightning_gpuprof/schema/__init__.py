"""The data that passes between the parts of the package. Three files follow a step from start to end:

1. `trace` has the raw events of a process.
2. `records` has the steps that those are reduced to, and the other records of a saved profile.
3. `summary` has a run's totals, which every report reads.

`memory`, `diagnosis`, `collectives` and `compiled` are parts of those three, and `timers` says what each timer can
measure. The rest serves single commands: `plan`, `method` and `trial` have the messages of ``plan``, ``compare`` and
``tune``, and `fake_call` and `prediction` belong to estimates.
"""
