"""The data that passes between the parts: raw traces, saved records and the summary."""
