"""How a kernel's time reaches a layer's row. A `Trace` goes in, and a `Step` record for each step comes out.

A `Trace` (`schema.trace`) holds the spans of each host thread, such as steps, phases, layers, operators, autograd nodes
and launch calls, and the activities of the device, which are its kernels and copies. A live step's trace is made in
`capture.timers`, a file's in `formats`, and an estimate's in `estimation`. All go to `steps.reduce_trace`.

A kernel runs long after the host has moved on, so its own timestamps say nothing about its layer. The link is its
launch:

1. Kernel to launch. The kernel has the same correlation id as the call that queued it, such as ``cudaLaunchKernel``.
   That call is a span on a host thread. (`launches`)
2. Launch to place. Each thread is walked in order of time with a stack of the open spans. The top of that stack has the
   phase, the innermost layer and the operator that the launch lies in. In forward, that is the answer. (`sweep`)
3. In backward no layer is open, but an autograd node is. Autograd gives each node a sequence number as forward creates
   it, and the trace shows that number on both the forward operator and the node. So the node takes the layer that was
   open at the operator with its number. (`autograd`)
4. Place to row. The kernel's duration is added to the step's `Work` for that place and operator (`sweep_state`). Summed
   over the operators, it becomes ``Step.layers[phase][layer]``. (`steps`)

The `Step` is what a profile saves. `analysis.totals` adds the steps up into the summary's `LayerRow`, which the reports
show. Without a GPU there are no kernels, and each operator's own time on the host takes the same path from point 2 on.

The other files can be read when their subject comes up:

- Before the sweep, `layout` sorts the spans and finds the main thread and the steps. `foreign_traces` infers the phases
  of another profiler's trace.
- During it, `operators` and `matmuls` count FLOPs at the same places, and `compiled` places the launches inside
  compiled graphs.
- After it, `timelines` and `idle` work out when the device was busy and why it was not, `collectives` sizes the
  communication, and `patterns` looks for work that has a faster alternative.
- `repeats` reduces a step that was recorded without most of its operators.
- `places`, `syncs`, `kernel_names` and `intervals` are small pieces that the others share.
"""
