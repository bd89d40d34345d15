"""Which layer each launch of an Inductor graph works for. Importing this package does not import Inductor."""
