"""Algorithms that change a batch's inputs or targets."""
