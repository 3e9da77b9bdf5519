"""Sentences about two images, with their labels: NLVR2, or a table."""
