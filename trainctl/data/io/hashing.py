"""64-bit hashes of samples' contents. They are the same on every machine, and stored runs rely on them."""

import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np
import torch

_CHUNK_WORDS = 1 << 18  # small enough to stay in the processor's cache


def hash_bytes(data: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `data`."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def hash_text(text: str) -> int:
    """Hash a text, ignoring white space at its ends and how its accents are encoded."""
    return hash_bytes(unicodedata.normalize("NFC", text.strip()).encode(errors="surrogatepass"))


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Return `hash_text` of each text, as a uint64 array."""
    return np.fromiter(map(hash_text, texts), np.uint64)


def hash_rows(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """Hash each row's bytes, as a sum of its 32-bit words with fixed pseudo-random weights."""
    tensor = torch.from_numpy(np.require(array, requirements="W")) if isinstance(array, np.ndarray) else array.detach()
    words = -(-tensor[:1].nbytes // 4)
    weights = mix(np.arange(1, words + 1, dtype=np.uint64))
    hashes = np.zeros(len(tensor), np.uint64)
    if not words:
        return mix(hashes)
    step = max(1, _CHUNK_WORDS // words)
    for start in range(0, len(tensor), step):
        part = tensor[start : start + step].cpu()
        data = part.flatten().contiguous().view(torch.uint8).view(len(part), -1).numpy()
        padded = np.pad(data, ((0, 0), (0, -data.shape[1] % 4))) if data.shape[1] % 4 else data
        hashes[start : start + step] = padded.view("<u4").astype(np.uint64) @ weights
    return mix(hashes)


def mix(values: np.ndarray) -> np.ndarray:
    """Spread each bit of uint64 values over all 64 bits, as SplitMix64 does."""
    bits = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def combine(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Hash several columns of numbers, row by row."""
    hashes = first.astype(np.uint64)
    for other in others:
        hashes = mix(mix(hashes) + other.astype(np.uint64))
    return hashes


def split_fingerprint(split: str, samples: np.ndarray) -> str:
    """Return a digest of a split from its samples' hashes.

    Their order counts only in the training split, where it decides the batches.
    """
    ordered = samples if split == "train" else np.sort(samples)
    return hashlib.sha256(ordered.astype("<u8").tobytes()).hexdigest()[:16]
