"""Algorithms that change how the gradient is computed."""
