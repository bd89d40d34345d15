"""The step time and the data wait, from steps that are not recorded."""
