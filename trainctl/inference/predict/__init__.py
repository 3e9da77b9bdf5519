"""The `predict` command: reading inputs, and writing rows."""
