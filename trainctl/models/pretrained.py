"""What models with published weights have in common."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from trainctl.utils.errors import InputError, describe


def preprocessing(
    size: Sequence[int],
    crop_ratio: float,
    interpolation: str,
    mean: Sequence[float],
    std: Sequence[float],
    channels: int,
) -> dict[str, Any]:
    """A model's `preprocessing` attribute, with the statistics spread over `channels` as the first filters are."""

    def spread(values: Sequence[float]) -> list[float]:
        return [sum(values) / len(values)] if channels == 1 else [values[c % len(values)] for c in range(channels)]

    return {
        "size": list(size),
        "crop_ratio": crop_ratio,
        "interpolation": interpolation,
        "mean": spread(mean),
        "std": spread(std),
    }


def fetching(name: str, advice: str) -> AbstractContextManager[None]:
    advice = f"{advice} To train from random weights, set model.pretrained=false."
    return explained(f"'model.pretrained': could not get the weights of {name}.", advice)


@contextmanager
def explained(failure: str, advice: str) -> Iterator[None]:
    """Hubs fail with the exceptions of whichever HTTP client they use, and a cut file with those of its reader."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure} {describe(error).strip().splitlines()[0][:300]}\n{advice}") from None
