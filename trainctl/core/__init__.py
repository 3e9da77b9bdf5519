"""Durations, the clock, settings, and the interfaces that every part implements."""
