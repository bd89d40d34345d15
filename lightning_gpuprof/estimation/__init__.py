"""Predicting a training step's FLOPs, memory and time without running it.

One step runs on fake tensors, and goes through the same analysis as a real one. It is a step in steady state: the
optimizer's state exists and, in a plain loop, the gradients start as None.

The way in is `api`, with `estimate` and `largest_batch`. An estimate goes through these files in turn:

- `request` checks the arguments.
- `fake_step` runs one batch on fake tensors, and `step_log` writes down its operators and allocations as `events`.
  `model_structure`, `quantization` and `lightning_module` prepare the model for that.
- `job` derives the steps of a whole update from that one batch. `parallelism` adds what accumulation, DDP and sharding
  do, and `temporaries` adds the buffers that CUDA kernels allocate.
- `allocator` replays the allocations as torch's caching allocator would serve them. `batch_search` repeats that to
  find the largest batch that fits.
- `clock` lays the step out in time. `kernels` says which kernels an operator launches, `timing` how long each takes,
  and `links` how long a collective takes.
- `predicted_profile` turns all that into the records that a live profile has, with the notes from `assumptions`.
"""
