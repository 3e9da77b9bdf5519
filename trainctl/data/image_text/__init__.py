"""Pairs of an image and a text, of which either may be missing."""
