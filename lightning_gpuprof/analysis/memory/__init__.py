"""What is alive at a step's peak of device memory, and what would lower that peak.

`peaks.step_memories` is the way in. It gets the allocations that `analysis.attribution` has placed in phases and
layers, and returns the memory figures of each `Step`. On the way, `lifetimes` pairs each allocation with its free and
says what the block holds, and `savings` replays the step without the blocks that a change would remove.

`several_gpus` comes earlier: those who build a `Trace` call it to give a process's GPUs one common level.
"""
