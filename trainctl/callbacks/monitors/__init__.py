"""Callbacks that add measurements to the logged metrics."""


def is_training_row(metrics: dict[str, float]) -> bool:
    """Return whether a logged row is a training one. Test metrics come in a second row for the same step."""
    return "lr" in metrics
