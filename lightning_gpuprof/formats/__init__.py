"""Reading and writing files. Nothing here imports torch."""
