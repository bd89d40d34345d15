"""What the report of one run says. `sections` is the way in, and lists the sections that the other files write."""
