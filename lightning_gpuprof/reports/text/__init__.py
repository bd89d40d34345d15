"""Laying a document out as text: for a terminal, or as Markdown."""
