"""Starting the user's program with profiling switched on, and hearing back from it. Nothing here imports torch.

Every command that takes ``-- python train.py`` gets its environment variables from `run_program`. For ``run``, ``nsys``
and ``ncu``, that also starts the program, and `signals` passes our signals on to it, with the help of the small process
in `signal_witness`. The other commands start it through the package `isolation`. The program's processes answer through
the files that `run_status` describes.
"""
