"""What the report of a plan says.

The way in is `sections.plan_document`. `verdict` writes the opening sentences, `trainer_code` the Python that trains as
the best plan does, and `figures` the names and numbers that all of them use.
"""
