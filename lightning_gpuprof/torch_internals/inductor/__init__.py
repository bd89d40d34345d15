"""Finding which layer each launch of an Inductor graph works for. Importing this package does not import Inductor.

Inductor turns a graph into a Python function, its wrapper, which launches one kernel after another.

1. ``compilation`` patches Inductor for the whole run. As it compiles a graph, ``mapping`` follows each statement of the
   wrapper back to the modules that it came from.
2. The result is a `GraphMap` (``graph_map``), which stays with the compiled graph, also in torch's caches.
3. In a recorded step, ``wrapper_code`` runs a copy of the wrapper that calls us before each statement.
   ``capture/step/compiled_graphs.py`` then opens a range with that statement's layers.
"""
