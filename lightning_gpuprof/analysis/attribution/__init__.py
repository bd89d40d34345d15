"""From a trace to steps: every kernel and operator goes to one step, phase and layer.

`steps.reduce_trace` is the way in. `structure` finds the steps and the main thread, `sweep` walks each thread, and
hands operators to `operators`, autograd nodes to `nodes` and kernel launches to `launches`. `repeats` reduces a
step that was recorded without most of its operators.
"""
