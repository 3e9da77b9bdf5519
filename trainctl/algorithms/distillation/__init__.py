"""Training a model on the predictions of another."""
