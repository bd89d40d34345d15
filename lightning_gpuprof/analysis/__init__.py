"""From events to figures. Nothing here imports torch.

`attribution` reduces a trace to a record for each step, with the help of `flops` and `memory`. `totals` adds a run's
records up into its summary, to which `findings` adds advice. `comparison` sets several summaries side by side.
"""
