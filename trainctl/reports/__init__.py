"""Reading runs and sweeps from their folders, and showing them as tables and pages. Nothing here imports torch."""
