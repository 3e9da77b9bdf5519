"""Algorithms that change the model's layers."""
