"""Orders of an epoch in which a sample may come several times. The epoch keeps its length."""

import numpy as np


def balanced_indices(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw as many indices as there are samples, with the same number from every class, give or take one.

    No sample comes again before all of its class have come as often.

    Args:
        classes: Each sample's class. A sample with a negative one is left out.
        rng: The epoch's generator.
    """
    shuffled = rng.permutation(np.flatnonzero(classes >= 0))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    _, starts, counts = np.unique(classes[by_class], return_index=True, return_counts=True)
    places = np.arange(len(classes))
    rounds, turns = places // len(counts), places % len(counts)
    chosen = rng.permutation(len(counts))[turns]  # so that the last, partial round favours no class
    return by_class[starts[chosen] + rounds % counts[chosen]]


def repeated_order(order: np.ndarray, repeats: int) -> np.ndarray:
    """Return the beginning of `order`, with each sample `repeats` times in a row."""
    return order[np.arange(len(order)) // repeats]


def spread_copies(batch: np.ndarray, repeats: int) -> np.ndarray:
    """Rearrange a batch of a `repeated_order`, so that it goes through its distinct samples once for each repeat.

    The copies of a sample then fall to different ranks and microbatches, and MixUp does not pair them up.
    """
    return np.concatenate([batch[copy::repeats] for copy in range(repeats)])
