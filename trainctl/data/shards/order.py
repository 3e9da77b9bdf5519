"""A random order of samples that needs only a window of the data at any time.

The data is cut into units, each of which is fetched whole. The units are laid along a line in a random order, with each
class's spread evenly over it. Every sample then moves from its unit's place by a random distance of up to half the
window. So the window slides: units come and go one at a time, and no batch lies at a boundary between two windows.
"""

import numpy as np

_PIECES_IN_WINDOW = 1024  # as many as ImageNet has classes
_FEWEST_PIECES_IN_WINDOW = 32
_SMALL_PIECE = 1 << 20  # smaller requests spend most of their time waiting
_FEWEST_UNITS_IN_WINDOW = 4


def piece_length(window: float) -> int:
    """Return how many bytes of a shard are fetched at a time, for a window of that many bytes."""
    usual = max(window / _PIECES_IN_WINDOW, _SMALL_PIECE)
    return max(1, int(min(usual, window / _FEWEST_PIECES_IN_WINDOW)))


def widened(window: float, unit_bytes: np.ndarray) -> float:
    """Return the window that is used, which holds several of even the largest unit."""
    return max(window, _FEWEST_UNITS_IN_WINDOW * float(unit_bytes.max()))


def windowed_order(
    units: np.ndarray, unit_bytes: np.ndarray, unit_classes: np.ndarray, window: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a permutation of samples that take more than a window in all.

    Args:
        units: Each sample's unit, of shape (samples,).
        unit_bytes: Each unit's size, of shape (units,).
        unit_classes: A class that stands for each unit, as a number from 0, of shape (units,).
        window: The most bytes of units that are needed at once, give or take one unit.
        rng: The generator to draw from.
    """
    total = float(unit_bytes.sum())
    sequence = _interleaved(unit_classes, rng)
    middles = np.empty(len(sequence))
    middles[sequence] = np.cumsum(unit_bytes[sequence]) - unit_bytes[sequence] / 2
    places = rng.uniform(-window / 2, window / 2, len(units))
    places += middles[units]
    # Reflected at both ends, or else an epoch would begin and end with a single unit.
    np.abs(places, out=places)
    beyond = places > total
    places[beyond] = 2 * total - places[beyond]
    return np.argsort(places, kind="stable")


def visits(units: np.ndarray, unit_samples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Divide the samples of each unit that is drawn several times over among that many visits to it.

    Otherwise all the copies of a rare class that has been oversampled would fall within one window.

    Args:
        units: The unit of each sample that has been drawn, of shape (samples,).
        unit_samples: How many samples each unit holds, of shape (units,).
        rng: The generator to draw from.

    Returns:
        Each sample's visit, and each visit's unit.
    """
    counts = np.rint(np.bincount(units, minlength=len(unit_samples)) / unit_samples).astype(np.int64).clip(min=1)
    visited = np.repeat(np.arange(len(counts)), counts)
    if len(visited) == len(counts):
        return units, visited
    first_visits = np.cumsum(counts) - counts
    return first_visits[units] + rng.integers(counts[units]), visited


def _interleaved(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order of the units in which any stretch has the classes in proportion."""
    shuffled = rng.permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    counts = np.bincount(classes)
    class_starts = np.cumsum(counts) - counts
    sorted_classes = classes[by_class]
    places_in_class = np.arange(len(classes)) - class_starts[sorted_classes]
    quantiles = (places_in_class + rng.random(len(classes))) / counts[sorted_classes]
    return by_class[np.argsort(quantiles, kind="stable")]
