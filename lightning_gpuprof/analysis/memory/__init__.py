"""What is alive when. `peaks` is the way in: `history` gives each block its lifetime, and `kinds` its kind."""
