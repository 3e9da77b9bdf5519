"""The options of text data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainctl.core.schema import PositiveInt
from trainctl.data.text.tokenizer import Tokenizer, pretrained_tokenizer, word_vocabulary


@dataclass(kw_only=True, eq=False)
class TextOptions:
    tokenizer: str | None = None
    max_length: PositiveInt = 256

    def describe_texts(self, train: Iterable[str], pairs: bool = False) -> dict[str, Any]:
        tokenizer = pretrained_tokenizer(self.tokenizer) if self.tokenizer else word_vocabulary(train, pairs)
        return {"max_length": self.max_length, "tokenizer": tokenizer} | ({"text_pairs": True} if pairs else {})


def text_report(texts: Iterable[str], preprocessing: Mapping[str, Any]) -> str:
    most = preprocessing["max_length"]
    tokenizer = Tokenizer(preprocessing["tokenizer"], most + 1)
    encode = tokenizer.pair if preprocessing.get("text_pairs") else tokenizer
    lengths = np.fromiter((len(encode(text)) if text else 0 for text in texts), dtype=np.int64)
    return (
        f"a median of {np.median(lengths):.0f} tokens; {(lengths == 0).sum():,} empty texts; "
        f"{(lengths > most).sum():,} cut at data.max_length={most}"
    )
