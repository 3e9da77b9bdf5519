"""Converting between text and a language model's tokens."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from trainctl.data.text.chat_template import ChatTemplate
from trainctl.data.text.lm_tokenizer import backend_of, with_start
from trainctl.data.text.messages import Message, Tools, turn


class TextCodec:
    """The `Codec` of a run's preprocessing: a Hugging Face tokenizer, or a vocabulary of characters.

    Attributes:
        chats: Whether the model was trained through a chat template, and so takes dialogues.
        stops: The tokens at which generation ends.
    """

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        tokenizer = preprocessing.get("tokenizer", {})
        if "definition" not in tokenizer:
            tokenizer = {}
        self._description = tokenizer
        self._characters: str = preprocessing.get("vocabulary") or ""
        self._backend = backend_of(tokenizer) if tokenizer else None
        self.size: int = tokenizer.get("vocab_size") or len(self._characters)
        self.end: int | None = tokenizer.get("end_id")
        self.stops: set[int] = {*tokenizer.get("stop_ids", ()), *([] if self.end is None else [self.end])}
        self.responds = bool(preprocessing.get("pairs"))
        self.chats = self.responds and bool(tokenizer.get("chat_template"))
        self.separator: list[int] = tokenizer["separator"] if self.responds and not self.chats else []

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a prompt. For a chat model it is a turn of the user's.

        Unknown characters share the token after the last.
        """
        if self.chats:
            return self.encode_dialogue([turn("user", text)])
        if self._backend is None:
            positions = map(self._characters.find, text)
            return [self.size if position < 0 else position for position in positions]
        if "start_ids" not in self._description:  # a run in format 1
            return self._backend.encode(text).ids
        return with_start(self._backend.encode(text, add_special_tokens=False).ids, self._description["start_ids"])

    def encode_dialogue(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """Return the tokens after which a chat model writes its next turn."""
        assert self._backend is not None
        return self._backend.encode(self._template.prompt(messages, tools), add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        """Return the text of some tokens."""
        if self._backend is not None:
            return self._backend.decode(tokens)
        return "".join(self._characters[token : token + 1] for token in tokens)

    def after(self, prompt: list[int], new: list[int]) -> Any:
        """Return the text that `new` adds to `prompt`, or `new` itself where tokens have no text."""
        if not self.size:
            return new
        if self.separator or self.chats:
            return self.decode(new)
        # Some tokenizers drop the space that starts a text, so the new tokens are decoded behind the old ones.
        before = self.decode(prompt)
        whole = self.decode(prompt + new)
        return whole.removeprefix(before) if whole.startswith(before) else self.decode(new)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._description)
