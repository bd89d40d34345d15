"""What the report of ``tune`` says."""
