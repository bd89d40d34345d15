"""What the report of one run says, section by section. `sections.py` lists them."""
