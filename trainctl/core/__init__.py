"""Durations, the clock, errors, settings and the interfaces that every part implements."""
