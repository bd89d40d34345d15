"""Ways to train a model, predicted and ranked."""
