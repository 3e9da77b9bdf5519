"""Algorithms that initialise, freeze or average the weights."""
