"""Training and evaluating a `Job`. The loop is in `loop`, and one optimizer step is in `step`."""
