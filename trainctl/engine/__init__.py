"""Fitting and evaluating a `Job`. The loop is in `fit`, one update in `step`."""
