"""Which encoding a text file was saved in."""

import codecs
import re
from pathlib import Path

from trainctl.core.errors import InputError
from trainctl.core.messages import log

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WESTERN = ("cp1252", "mac_roman", "cp850")  # Excel's "CSV", "CSV (Macintosh)" and "CSV (MS-DOS)"
_OTHERS = ["cp1251", "cp932", "gb18030", "euc_kr", "cp950", "cp1253", "cp1255", "cp1256", "cp874"]
_USUAL = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüßœ‘’“”„–—…€£°«»¿¡\xa0")
_CHUNK = 1 << 20


def detect_encoding(path: Path) -> str:
    """A byte order mark decides; else UTF-8 if all of the file is that; else a legacy encoding, with a warning."""
    with path.open("rb") as file:
        start = file.read(4096)
        for mark, name in _MARKS:
            if start.startswith(mark):
                return name
        if start.count(0) > len(start) // 8:
            return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        file.seek(0)
        lines, multibyte = 0, 0
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            try:
                multibyte += len(chunk) - len(chunk.decode())
            except UnicodeDecodeError as error:
                return _legacy(path, chunk, lines + chunk.count(b"\n", 0, error.start) + 1, multibyte)
            lines += chunk.count(b"\n")
    return "utf-8"


def _legacy(path: Path, sample: bytes, line: int, multibyte: int) -> str:
    foreign = [row for row in sample.splitlines() if not row.isascii()]
    invalid = sum("\ufffd" in row.decode(errors="replace") for row in foreign)
    if multibyte or invalid * 2 <= len(foreign):
        raise InputError(f"{path}, line {line}: this line is not UTF-8, though others are. Save the file as UTF-8.")
    sample = b"\n".join(foreign[:2000])
    # Accents come one or two at a time; other scripts fill whole words.
    in_words = sum(map(len, re.findall(rb"[\x80-\xff]{3,}|(?:[\x80-\xff][\x40-\x7e]?){4,}", sample)))
    if in_words * 2 < sum(byte > 127 for byte in sample):
        name = max(_WESTERN, key=lambda name: _plausibility(sample.decode(name, "replace")))
    else:
        from charset_normalizer import from_bytes

        if (best := from_bytes(sample, cp_isolation=_OTHERS).best()) is None:
            raise InputError(f"{path}, line {line}: the file is not UTF-8. Save it as that, or set data.encoding.")
        name = best.encoding
    shown = next(word for word in re.split(r"[\s,;]", sample.decode(name, "replace")) if not word.isascii())
    log.warning(f"{path} is not UTF-8, so it is read as {name}: '{shown[:30]}'. If that is wrong, set data.encoding.")
    return name


def _plausibility(text: str) -> int:
    """How many of the characters beyond ASCII are usual in Western languages. A capital must not follow a letter."""
    return sum(
        letter in _USUAL or (letter.lower() in _USUAL and not before.islower())
        for before, letter in zip(" " + text, text, strict=False)
        if not letter.isascii()
    )
