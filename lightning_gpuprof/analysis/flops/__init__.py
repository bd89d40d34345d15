"""Counting an operator's FLOPs from its shapes, and the peak rates to set them against.

`registry.count` is the way in: it takes one recorded call, and looks its formula up in `formulas` or `attention`. The
registry also knows which operators without a formula may hide matmuls. `known_gpus` reads the table of GPUs.
"""
