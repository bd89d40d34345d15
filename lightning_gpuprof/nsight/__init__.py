"""Building the commands of Nsight Systems and Nsight Compute, and finishing their runs. Nothing here imports torch.

`cli` gets a command from `nsys` or `ncu`, and `launcher` runs it. `query` asks the tools what they offer, and `tools`
explains their errors. The reports of nsys are read in `formats`.
"""
