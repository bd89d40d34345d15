"""Predicting the ways to train a model, and ranking them.

The way in is `planner.plan`, which takes a `workload`: a model with its training step. `named_models` builds one from a
model's name, and `integrations.first_batch` from a script. The planner asks a `tracer` for the job of each candidate at
each batch size. That needs few fake steps, partly because `repeats` skips most of a model's equal blocks. `recipes`
notes what each method did to the model, for the code that the report prints, and `progress` keeps the user informed.
"""
