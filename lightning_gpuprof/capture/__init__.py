"""Watching a live training run. This package imports torch, and knows no training framework.

The way in is `session.Session`. An adapter in ``integrations`` tells it where each step begins and ends.

Every step goes this way, which costs a fraction of a millisecond:

1. ``observer`` has patched torch, and so sees each fetch of a batch, call of a model, backward and update. It notes
   them in a small `StepStats` (``step_stats``).
2. As the step ends, the session hands that to ``history``, which adds the steps up into the step time and the
   run's history.

The few steps that ``schedule`` selects are also recorded in depth:

3. ``recording`` lasts for the whole run. It owns the rank's file and the timer, and makes a `StepRecorder`
   (``step/recorder``) for each selected step.
4. The observer now tells that recorder of every layer and phase, and the recorder opens a named range around each.
5. The timer (``timers``) measures what runs inside those ranges. By default that is one session of torch's profiler,
   whose events become a `Trace` (``timers/live_trace``).
6. ``timers/light_steps`` has ``analysis.attribution`` reduce the trace to a `Step` record. The recorder adds what only
   its hooks know, such as the tokens and the saved bytes, and the session writes it to the recording's file.

The other files each serve one concern:

- ``device`` is all that we ask of a GPU, and ``attached_cupti`` what profiling one costs afterwards.
- ``ranks`` lets the processes of a job agree, and ``stopping`` ends the program under ``run --stop``.
- ``user_code`` finds the user's line in a stack, ``between_steps`` looks at what runs between two steps, and
  ``loader_workers`` times a DataLoader's workers.
- ``compile_events`` reports graph breaks, and ``out_of_memory`` explains that error.
- ``annotation`` has the user's own ranges. ``memory_limit`` and ``faults`` say when and why profiling stops early.
"""
