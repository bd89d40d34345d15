"""What the report of one run says. `sections` is the way in, and lists the sections that the other files write.

The table of layers, where a kernel's time ends up, is `layers.layer_table`.
"""
