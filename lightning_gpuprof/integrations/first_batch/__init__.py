"""Running an unedited script to its first training batch, and planning it there, as ``plan -- COMMAND`` does."""
