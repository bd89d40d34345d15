"""What the report of a plan says."""
