"""Texts as an input field of labelled data, and their options."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt
from trainctl.data.labelled.inputs import FieldReader, LabelledInput
from trainctl.data.labelled.samples import Samples, Strings
from trainctl.data.text.preprocessor import TextPreprocessor
from trainctl.data.text.tokenizer import Tokenizer, pretrained_tokenizer, word_vocabulary
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError


@dataclass(kw_only=True, eq=False)
class TextOptions:
    """The config keys of a data module with texts.

    Args:
        tokenizer: The name or folder of a Hugging Face tokenizer. None makes a vocabulary of the training words.
        max_length: The most tokens of a text. The rest is cut off.
    """

    tokenizer: str | None = None
    max_length: PositiveInt = 256


class TextInput(LabelledInput):
    """Tokenizes texts, or pairs of them, as a data module's `TextOptions` say."""

    name = "text"

    def __init__(self, options: TextOptions) -> None:
        self._options = options

    def describe(self, info: DataInfo, samples: Samples, indices: np.ndarray, resumed: DataInfo | None) -> None:
        if self._options.tokenizer:
            tokenizer = pretrained_tokenizer(self._options.tokenizer)
        else:
            texts = _texts_of(samples)
            tokenizer = word_vocabulary((texts[index] for index in indices.tolist()), samples.text_pairs)
        info.preprocessing |= {"max_length": self._options.max_length, "tokenizer": tokenizer}
        if samples.text_pairs:
            info.preprocessing["text_pairs"] = True
            info.extra["text_pairs"] = True
        info.extra["vocab_size"] = tokenizer["vocab_size"]

    def adapt(self, model: nn.Module, preprocessing: dict[str, Any], is_new: bool) -> dict[str, Any]:
        taken = parameters(model.forward)
        needed = ["input_ids", "attention_mask"]
        if preprocessing["type"] != self.name:
            needed.append("pixel_values")
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        if not takes_any and not set(needed) <= taken.keys():
            raise InputError(
                f"The data has text, but {type(model).__name__} cannot take it. Add model=small_text, "
                f"or a model whose forward takes {', '.join(needed)}."
            )
        if not preprocessing.get("text_pairs"):
            return {}
        segment_kinds = getattr(model.config, "type_vocab_size", 0) if hasattr(model, "config") else 2
        return {"segments": "token_type_ids" in taken and (segment_kinds or 0) > 1}

    def require_match(self, samples: Samples, preprocessing: dict[str, Any]) -> None:
        takes_pairs = bool(preprocessing.get("text_pairs"))
        if samples.text_pairs != takes_pairs:
            wanted = "pairs of texts" if takes_pairs else "single texts"
            raise InputError(f"The model takes {wanted}, which {samples.source} does not give.")

    def reader(self, samples: Samples, preprocessor: Any, augments: bool) -> FieldReader:
        texts = getattr(preprocessor, "texts", preprocessor)  # its own, where it has other fields too
        return _TextFieldReader(_texts_of(samples), texts)

    def report(self, samples: Samples, indices: np.ndarray, preprocessing: dict[str, Any]) -> str:
        limit = preprocessing["max_length"]
        tokenizer = Tokenizer(preprocessing["tokenizer"], limit + 1)
        encode = tokenizer.pair if preprocessing.get("text_pairs") else tokenizer
        texts = map(_texts_of(samples).__getitem__, indices.tolist())
        lengths = np.fromiter((len(encode(text)) if text else 0 for text in texts), dtype=np.int64)
        return (
            f"a median of {np.median(lengths):.0f} tokens; {(lengths == 0).sum():,} empty texts; "
            f"{(lengths > limit).sum():,} cut at data.max_length={limit}"
        )


class _TextFieldReader(FieldReader):
    """Gives a sample's token ids."""

    def __init__(self, texts: Strings, preprocessor: TextPreprocessor) -> None:
        self._texts = texts
        self._preprocessor = preprocessor

    def __call__(self, index: int) -> list[int]:
        return self._preprocessor.tokens(self._texts[index])


def _texts_of(samples: Samples) -> Strings:
    assert samples.texts is not None
    return samples.texts
