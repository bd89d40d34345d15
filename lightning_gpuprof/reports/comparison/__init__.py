"""What the report of a comparison says. `sections` is the way in.

`figures` has the tables with a column for each run. `layers` has each layer's cells and the tables that explain its
time, and `differences` the tables of what changed most.
"""
