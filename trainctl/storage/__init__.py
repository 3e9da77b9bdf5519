"""Run folders and checkpoints. Only `tensors` imports torch."""
