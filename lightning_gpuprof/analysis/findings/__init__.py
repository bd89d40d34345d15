"""Findings: advice on the model and the loop, and notes on how to read the figures.

`rules.findings_for` calls each rule, and ranks their advice by the time that it can save. `notes.notes_for` gives the
notes. Rules share `evidence`, for a typical step's figures, and `idle_time`, for what keeps the GPU waiting. Each other
file holds the rules of one subject, and each rule's docstring begins with the id of its finding.
"""
