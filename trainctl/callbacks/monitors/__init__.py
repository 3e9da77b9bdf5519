"""Callbacks that add measurements to the logged metrics."""
