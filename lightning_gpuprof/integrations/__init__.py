"""Connects each kind of training loop to a `capture.session.Session`, by telling it where steps begin and end.

`lightning`, `huggingface` and `plain_loop` hold what users add to their code. When a session is over, they call
`final_report`, which prints and saves the report and sends its figures to the loop's `loggers`. `metric` is a
torchmetrics Metric for users who add up their own work.

The folders work inside a script that has not been edited: `unedited` profiles it, `first_batch` plans it, and `trial`
runs it briefly with a change. `handover` lets a script's own profiler take over from ours.
"""
