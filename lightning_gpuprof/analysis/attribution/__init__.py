"""How a kernel's time reaches a layer's row. A `Trace` goes in, and a `Step` record for each step comes out.

A `Trace` (`schema.trace`) holds the spans of each host thread, such as steps, phases, layers, operators, autograd nodes
and launch calls, and the activities of the device, which are its kernels and copies. A live step's trace is made in
`capture.timers`, a file's in `formats`, and an estimate's in `estimation`. Each is walked by a `sweep.Sweep`, of which
`steps.steps_of` makes the records. `steps.reduce_trace` does both in one call.

A kernel runs long after the host has moved on, so its own timestamps say nothing about its layer. The link is its
launch:

1. From the kernel to its launch, in `launches.Launches.attribute`. The kernel has the same correlation id as the call
   that queued it, such as ``cudaLaunchKernel``. That call is a span on a host thread.
2. From the launch to its place, in `sweep.Sweep._walk`. Each thread is walked in order of time, with a stack of the
   spans that are open. The top of that stack tells the phase, the innermost layer and the operator around the launch.
   A layer's span is the range that a module hook opens around its forward, so in forward this is the answer.
3. From an autograd node to its layer, in `autograd.AutogradNodes.open`. In backward no layer is open, but a node is.
   Autograd gives each node a sequence number as forward creates it, and the trace shows that number on both the
   forward operator and the node. So the node takes the layer that was open at the operator with its number. For a
   timer that records no nodes, `capture` makes the same link as the step runs, and opens a range for each layer.
4. From the place to the row. `sweep_state.Frame.add_time` adds the kernel's duration to the step's `Work` for that
   place and operator; a matmul's waits in its `Matmul` until `operators.OperatorCalls.finish`. `steps._tables_of` sums
   the operators of each place into ``Step.layers[phase][layer]``.

A live step that repeats an earlier one is *light*: it is recorded without most of its operators and nodes. In place of
points 2 and 3, `repeats` gives each of its launches the place that the same launch had in the earlier step.

Two kinds of device work reach no layer: a collective's kernel counts as communication, and a copy has no row.

The `Step` is what a profile saves. `analysis.totals` adds the steps up into the summary's `LayerRow`, which the reports
show. Without a GPU there are no kernels, and each operator's own time on the host takes the same path from point 2 on.

The other files can be read when their subject comes up:

- Before the sweep, `layout` sorts the spans and finds the main thread and the steps. `foreign_traces` infers the phases
  of another profiler's trace.
- During it, `operators` and `matmuls` count FLOPs at the same places, and `compiled` places the launches inside
  compiled graphs.
- After it, `timelines` and `idle` work out when the device was busy and why it was not, `collectives` sizes the
  communication, and `patterns` looks for work that has a faster alternative.
- `places`, `syncs`, `kernel_names` and `intervals` are small pieces that the others share.
"""
