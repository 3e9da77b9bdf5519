"""From a prompt or a dialogue to a language model's input."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainctl.data.text.dialogues import Dialogue, DialogueLayout, located, read_dialogue, read_dialogues
from trainctl.data.text.preprocessor import TextPreprocessor
from trainctl.utils.errors import InputError

_DIALOGUE_COLUMNS = ("messages_column", "prompt_column", "input_column", "response_column", "system_column")


class PromptPreprocessor(TextPreprocessor):
    """Writes a prompt as the prompts of training were written: behind a start token, or through the chat template."""

    def encode(self, text: Any = None) -> dict[str, Any]:
        """Tokenize a text. A chat model also takes a list of turns, or a dict in any layout of its training files."""
        if text is None or isinstance(text, str):
            return super().encode(text)
        if not self._codec.chats:
            raise InputError("The model takes a text. It was not trained through a chat template.")
        with located(""):
            if not isinstance(text, Dialogue):
                record = text if isinstance(text, dict) else {"messages": text}
                text = read_dialogue(record, DialogueLayout().candidates())
            return {"text": self._codec.encode_dialogue(_question(text), text.tools)}

    def tokens(self, text: str) -> list[int]:
        return self._codec.encode(text)

    def column_keys(self) -> list[str]:
        return [*super().column_keys(), *(_DIALOGUE_COLUMNS if self._codec.chats else ())]

    def read_table(self, path: Path, options: Mapping[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]] | None:
        """Read dialogues. The assistant's turns at the end of one are left for the model to write."""
        columns = self.settings.get("columns", {})
        typed = {key: str(options[key]) for key in _DIALOGUE_COLUMNS if key in options}
        prompt_column = typed.get("prompt_column", options.get("text_column", columns.get("text")))
        if not (self._codec.chats or "input" in columns) or isinstance(prompt_column, int | list):
            return None
        trained = {f"{key}_column": columns.get(key) for key in ("messages", "input", "system")}
        named = trained | {"prompt_column": prompt_column} | typed
        layout = DialogueLayout(**named, encoding=options.get("encoding"), delimiter=options.get("delimiter"))
        is_corpus = "separator" in self.settings["tokenizer"]  # whose prompts have an input only if `columns` says so
        ignored = ["input"] if is_corpus and not layout.input_column else []
        return map(self._row, read_dialogues(path, layout, bool(typed) or "text_column" in options, ignored))

    def _row(self, dialogue: Dialogue) -> tuple[str, Any, dict[str, Any]]:
        last_text = "".join(message["content"] for message in dialogue.question()[-1:])
        return dialogue.place, last_text, {"text": dialogue if self._codec.chats else last_text}


def text_preprocessor(settings: Mapping[str, Any]) -> TextPreprocessor:
    """Build the preprocessor for the stored type `text`."""
    return PromptPreprocessor(settings) if "start_ids" in settings["tokenizer"] else TextPreprocessor(settings)


def _question(dialogue: Dialogue) -> list[dict[str, Any]]:
    messages = dialogue.question()
    if not messages:
        raise InputError("the dialogue has no turn to answer")
    return messages
