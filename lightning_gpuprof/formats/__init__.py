"""Reading and writing files. Nothing here imports torch.

`sources.read_ranks` is the way in. It tells what is at a path, and gives the records of each rank:

- `saved_profile` reads and writes our own profiles, which already hold records.
- `kineto` reads a torch.profiler trace, and `nsys` an Nsight Systems report, whose tables `nsys_export` reads. Both
  build a `Trace`, and have `analysis.attribution` reduce it to records.

`files` unpacks any of them within limits. `nvtx_names` has the names that our NVTX ranges are written and read by, and
`nsight_executables` finds nsys and ncu.
"""
