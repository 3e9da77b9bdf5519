"""The layouts of chat files: `messages`, ShareGPT, Alpaca, prompts with completions, and pairs of preferences."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from trainctl.data.io.records import read_records
from trainctl.data.io.tables import MissingColumn, normalize_name
from trainctl.data.text.messages import (
    Message,
    Tools,
    holds_turns,
    read_messages,
    read_tools,
    structured,
    text_of,
    turn,
)
from trainctl.utils.errors import InputError, abridge

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "input", "text"),
    "input": ("input", "context"),
    "response": ("output", "response", "completion", "answer"),
    "system": ("system", "system_prompt"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "label": ("label",),
}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):(?: |$|(?=\n))")  # as in Anthropic's hh-rlhf


@dataclass(frozen=True)
class DialogueLayout:
    """The options for reading a chat file. A column that is None is looked for under its usual names."""

    messages_column: str | None = None
    prompt_column: str | None = None
    input_column: str | None = None
    response_column: str | None = None
    system_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None

    def named(self) -> dict[str, str]:
        """Return the columns that the user has named, by what they hold."""
        columns = {option.name: getattr(self, option.name) for option in fields(self)}
        return {
            key.removesuffix("_column"): normalize_name(name)
            for key, name in columns.items()
            if key.endswith("_column") and name
        }

    def candidates(self, strict: bool = True) -> dict[str, tuple[str, ...]]:
        """Return the names that each kind of column may have, the likeliest first.

        Unless `strict`, a named column may also have one of the usual names.
        """
        named = self.named()
        usual = {
            key: tuple(name for name in names if name not in named.values()) for key, names in _USUAL_NAMES.items()
        }
        return usual | {key: (name,) if strict else (name, *usual[key]) for key, name in named.items()}


@dataclass
class Dialogue:
    """One row of a chat file.

    Attributes:
        place: Its file and line, for messages.
        messages: Its turns, up to those in which `chosen` and `rejected` differ.
        tools: What the assistant may call.
        response: The turns that a column of responses adds.
        chosen: For a preference, the better continuation of `messages`.
        rejected: The worse one.
        undesirable: Whether its `label` is false, as in data for KTO.
        unread: The names of its other columns.
    """

    place: str
    messages: list[Message]
    tools: Tools = None
    response: list[Message] = field(default_factory=list)
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    undesirable: bool = False
    unread: tuple[str, ...] = ()

    def whole(self) -> list[Message]:
        """Return all the turns. Without a response, a preference ends with its chosen side."""
        return self.messages + (self.response or self.chosen or [])

    def question(self) -> list[Message]:
        """Return the turns that a model is to answer: all but the assistant's at the end."""
        messages = list(self.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages

    def opening(self) -> str:
        """Return the first thing that the user says, by which the hold-out is chosen."""
        texts = [message["content"] for message in self.whole() if message["role"] == "user"]
        return next((text for text in texts if text.strip()), None) or "\n".join(
            message["content"] for message in self.whole()
        )


def read_dialogues(
    path: Path, layout: DialogueLayout, strict: bool = True, ignored: Collection[str] = ()
) -> Iterator[Dialogue]:
    """Yield the rows of a chat file, whichever layout it has. A malformed row is named by its file and line.

    Args:
        path: The file.
        layout: How to read it.
        strict: Whether it must have the columns that `layout` names.
        ignored: Kinds of column that are not read, such as `input`.
    """
    named = layout.named()
    candidates = layout.candidates(strict) | dict.fromkeys(ignored, ())
    names = [name for names in candidates.values() for name in names]
    headers = [[name] for key in ("messages", "chosen", "prompt") for name in candidates[key]]
    unseen = dict(named) if strict else {}
    try:
        for place, record in read_records(path, headers, names, layout.encoding, layout.delimiter):
            unseen = {key: name for key, name in unseen.items() if name not in record}
            prefers_prompt = named.get("prompt") in record and "messages" not in named
            with located(place):
                dialogue = read_dialogue(record, candidates | {"messages": ()} if prefers_prompt else candidates, place)
            yield dialogue
    except MissingColumn as error:
        columns = str(error).partition("It has: ")[2].partition("\n")[0]
        raise InputError(f"{path} {_no_prompt(candidates, columns.removesuffix('.'))}.") from None
    for key, name in unseen.items():
        raise InputError(f"'data.{key}_column': {path} has no column '{name}'.")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of an `InputError` from the block."""
    try:
        yield
    except InputError as error:
        message = f"{str(error).removesuffix('.')}."
        raise InputError(f"{place}: {message}" if place else message[0].upper() + message[1:]) from None


def read_dialogue(record: dict[str, Any], candidates: dict[str, tuple[str, ...]], place: str = "") -> Dialogue:
    """Read one row. `candidates` comes from `DialogueLayout.candidates`."""
    rest = {name: value for name, value in record.items() if value is not None}
    cells = {}
    for key, names in candidates.items():
        for name in names:
            is_rendering = name == "text" and name != names[0] and _has_dialogue(record, candidates)
            if name in rest and not is_rendering:
                cells[key] = rest.pop(name)
                break
    if cells.get("messages"):
        messages = read_messages(cells["messages"], "messages")
    elif "prompt" in cells:
        messages = _history(cells.get("history")) + _prompt(cells["prompt"], cells.get("input"))
    elif "chosen" in cells or "messages" in cells:
        messages = []
    else:
        raise InputError(f"the row {_no_prompt(candidates, abridge(map(repr, record), 12))}")

    dialogue = Dialogue(place, messages, read_tools(cells.get("tools")), unread=tuple(rest))
    dialogue.undesirable = str(cells.get("label")).lower() == "false"
    if "response" in cells and not (cells.get("messages") and messages and messages[-1]["role"] == "assistant"):
        dialogue.response = _reply(cells, "response")
    if "chosen" in cells and "rejected" in cells:
        _add_preference(dialogue, _reply(cells, "chosen"), _reply(cells, "rejected"))
    system = text_of(cells.get("system"), "'system'")
    if system.strip() and not any(message["role"] == "system" for message in dialogue.messages[:1]):
        dialogue.messages.insert(0, turn("system", system))
    return dialogue


def with_input(instruction: str, extra: str) -> str:
    """Join Alpaca's instruction and its input, which goes on a new line."""
    return "\n".join(text for text in (instruction, extra) if text.strip())


def _has_dialogue(record: dict[str, Any], candidates: dict[str, tuple[str, ...]]) -> bool:
    """Return whether the row has turns of its own, so that a column `text` is only a rendering of them."""
    return any(name in record for name in (*candidates["messages"], *candidates["chosen"]))


def _no_prompt(candidates: dict[str, tuple[str, ...]], columns: str) -> str:
    *names, last = map(repr, (*candidates["messages"][:2], *candidates["prompt"][:2]))
    return (
        f"has no {', '.join(names)}{' or ' if names else ''}{last}, but: {columns}.\n"
        "Name its columns with data.prompt_column and data.response_column, or with data.messages_column"
    )


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip("\n").startswith("Human:") and "\n\nAssistant:" in value


def _turns(value: Any, name: str) -> list[Message] | None:
    """Return the turns that a cell holds, or None if it is plain text."""
    if holds_turns(value):
        return read_messages(value, name)
    if _is_transcript(value):
        _, *parts = _SPEAKER.split(value.lstrip("\n"))
        speakers = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
        return [turn(role, text_of(text, name)) for role, text in zip(speakers, parts[1::2], strict=True)]
    return None


def _prompt(value: Any, extra: Any) -> list[Message]:
    """Return the turns of a prompt, with Alpaca's input under the last."""
    turns = _turns(value, "prompt")
    if turns is None:
        turns = [turn("user", text_of(value, "the prompt"))]
    if turns[-1:] == [turn("assistant", "")]:
        turns.pop()
    extra = text_of(extra, "the input")
    if turns and extra.strip():
        turns[-1]["content"] = with_input(turns[-1]["content"], extra)
    return turns


def _reply(cells: dict[str, Any], name: str) -> list[Message]:
    turns = _turns(cells[name], name)
    if turns is not None:
        return turns
    text = text_of(cells[name], f"'{name}'")
    follows_marker = _is_transcript(cells.get("prompt"))  # and so begins with the space after "Assistant:"
    return [turn("assistant", text.removeprefix(" ") if follows_marker else text)]


def _history(value: Any) -> list[Message]:
    """Read Alpaca's earlier exchanges, each a prompt and its response."""
    exchanges = structured(value, "'history'") if value else []
    if not isinstance(exchanges, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in exchanges):
        raise InputError("'history' must be a list of [prompt, response] pairs")
    return [
        turn(role, text_of(text, "a text in 'history'"))
        for pair in exchanges
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _add_preference(dialogue: Dialogue, chosen: list[Message], rejected: list[Message]) -> None:
    """Set the two sides. Where each is a whole dialogue, the turns that they share are the prompt."""
    if not dialogue.messages or (chosen and chosen[0]["role"] != "assistant"):
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        dialogue.messages = chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif dialogue.messages[-1]["role"] == "assistant":
        dialogue.messages = dialogue.question()
    dialogue.chosen = chosen
    dialogue.rejected = rejected
