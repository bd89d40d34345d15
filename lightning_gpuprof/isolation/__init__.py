"""Running a user's script so that it leaves no trace. `launch` is the launcher's side, and `inside` the script's.

Nothing here imports torch.
"""
