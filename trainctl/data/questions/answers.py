"""When two answers are the same, and what an answer scores (Antol et al., 2015)."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np

PANEL_SIZE = 10
"""From this many on, a question's answers are people's votes. Fewer are alternatives, of which each is right."""
ANSWER_TYPES = ("yes/no", "number", "other")

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_PLAIN = re.compile(r"[a-z0-9 ]*")
_THOUSANDS = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
_STEMS_BY_ENDING = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "n't've": "could had might should would",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
_CONTRACTIONS = [stem + ending for ending, stems in _STEMS_BY_ENDING.items() for stem in stems.split()]
_RESTORED = {
    word[:place] + word[place + 1 :]: word for word in _CONTRACTIONS for place, mark in enumerate(word) if mark == "'"
}
"""Each contraction, by its spellings that lack one apostrophe."""


@lru_cache(maxsize=1 << 18)
def normalize(answer: str) -> str:
    """Return an English answer as the official scorer compares it."""
    text = answer if _PLAIN.fullmatch(answer) else _without_punctuation(answer).lower()
    words = (_DIGITS.get(word, word) for word in text.split())
    return " ".join(_RESTORED.get(word, word) for word in words if word not in _ARTICLES)


def fold(answer: str) -> str:
    """Return an answer without its letter case, character width, spacing, curly apostrophes and a final full stop.

    `normalize` would make one answer of `A` and `The`, of `C` and `C++`, and of `1` and `-1`.
    """
    text = " ".join(unicodedata.normalize("NFKC", answer).replace("\u2019", "'").casefold().split())
    return text.removesuffix(".") or text


def soft_accuracy(votes: Any, panel: Any) -> Any:
    """Return the score of an answer that `votes` of `panel` people gave. They are numbers or arrays.

    It is the mean, over the ways to leave one person out, of a third for each of the others who agree, up to 1.
    """
    return (votes * np.minimum(3, votes - 1) + (panel - votes) * np.minimum(3, votes)) / (3 * panel)


def answer_type(answer: str) -> str:
    """Return which of `ANSWER_TYPES` an answer is."""
    normalized = normalize(answer)
    if normalized in ("yes", "no"):
        return "yes/no"
    return "number" if normalized.replace(".", "", 1).isdecimal() else "other"


def _without_punctuation(answer: str) -> str:
    original = answer.replace("\n", " ").replace("\t", " ").strip()
    has_thousands = _THOUSANDS.search(original)
    text = original
    for mark in _PUNCTUATION:
        is_deleted = has_thousands or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if is_deleted else " ")
    return _FULL_STOP.sub("", text)
