"""Losses that are not a sum over samples: detecting them, and computing their exact gradient."""
