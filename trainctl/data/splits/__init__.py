"""Naming splits, and choosing the hold-out and the folds."""
