"""Devices, precision, processes and signals."""
