"""The inside of a trial: what is put into the processes of a script under ``tune`` or ``compare --methods``."""
