"""Runs a user's script so that it changes no file, reports to no tracker and leaves no process behind.

`plan`, `tune` and `compare --methods` use this. Nothing here imports torch.

On the launcher's side, the way in is `launch.isolated`. It starts the command under `keeper`, a small program that
kills all of the command's processes at the end. `shells` reads a shell command for what it might do.

In the script's process, our ``sitecustomize`` calls `inside.enter`. `view` is a copy-on-write view of the file system.
`python_files` and `library_files` send file operations through it, and `trackers` mutes experiment trackers. They do so
with the helpers in `patching`. `ending` stops the program, and `layout` has the names that both sides share.

Files are diverted in Python because an overlay file system needs user namespaces, which containers and clusters often
forbid. Landlock needs no privileges, but it can only refuse a write, so it backs the view up where Python cannot see.
"""
