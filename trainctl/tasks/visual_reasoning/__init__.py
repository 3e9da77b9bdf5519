"""Judging a sentence about two images."""
