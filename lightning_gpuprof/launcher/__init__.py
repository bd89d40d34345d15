"""Starting the user's program with profiling switched on, and hearing back from it. Nothing here imports torch.

Every command that takes ``-- python train.py`` comes through `run_program`, which sets the environment variables and
runs the program. While it runs, `signals` passes our signals on to it, with the help of the small process in
`signal_witness`. The program's processes answer through the files that `run_status` describes.
"""
