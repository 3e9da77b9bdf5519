"""The framing of an event file's records, which is TFRecord's.

TensorBoard has a writer for it, but importing that loads all its plugins and their cloud clients.
"""

import struct

HEADER = 12  # bytes before a record: its length, and the length's checksum
FOOTER = 4  # bytes after it: its checksum

_CASTAGNOLI = 0x82F63B78  # CRC-32C's polynomial, with its bits reversed
_MASK_OFFSET = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF


def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = (byte >> 1) ^ (_CASTAGNOLI if byte & 1 else 0)
    return byte


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def framed(data: bytes) -> bytes:
    """Return `data` as a record, between its header and its footer."""
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C of `data`, rotated and offset as the format asks."""
    crc = _ALL_BITS
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= _ALL_BITS
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + _MASK_OFFSET) & _ALL_BITS)
