"""What the monitors have in common."""

GIB = 2**30


def is_training_row(metrics: dict[str, float]) -> bool:
    """The test split's scores come in a row of their own, for a step that has had its row."""
    return "lr" in metrics
