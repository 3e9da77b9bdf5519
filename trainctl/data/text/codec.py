"""Converting between text and a language model's tokens."""

from collections.abc import Mapping
from typing import Any

from trainctl.utils.extras import require


class TextCodec:
    """The `Codec` of a run's preprocessing: a Hugging Face tokenizer, or a vocabulary of characters."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        tokenizer = preprocessing.get("tokenizer", {})
        if "definition" not in tokenizer:
            tokenizer = {}
        self._characters: str = preprocessing.get("vocabulary") or ""
        self._backend = require("tokenizers", "hf").Tokenizer.from_str(tokenizer["definition"]) if tokenizer else None
        self.size: int = tokenizer.get("vocab_size") or len(self._characters)
        self.end: int | None = tokenizer.get("end_id")
        self.responds = bool(preprocessing.get("pairs"))
        self.separator: list[int] = tokenizer["separator"] if self.responds else []

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text. Unknown characters share the token after the last."""
        if self._backend is not None:
            return self._backend.encode(text).ids
        positions = map(self._characters.find, text)
        return [self.size if position < 0 else position for position in positions]

    def decode(self, tokens: list[int]) -> str:
        """Return the text of some tokens."""
        if self._backend is not None:
            return self._backend.decode(tokens)
        return "".join(self._characters[token : token + 1] for token in tokens)

    def after(self, prompt: list[int], new: list[int]) -> Any:
        """Return the text that `new` adds to `prompt`, or `new` itself where tokens have no text."""
        if not self.size:
            return new
        # Some tokenizers drop the space that starts a text, so the new tokens are decoded behind the old ones.
        before = self.decode(prompt)
        whole = self.decode(prompt + new)
        return whole.removeprefix(before) if whole.startswith(before) and not self.separator else self.decode(new)
