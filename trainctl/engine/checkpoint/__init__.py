"""Collecting a run's state, and writing it in the background."""
