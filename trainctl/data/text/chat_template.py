"""Rendering dialogues with a tokenizer's chat template, and finding the assistant's turns in the text.

Templates need not mark those turns. A turn is what a rendering gains when it is added to the prompt before it, and it
is always trained after exactly the prompt that the model will be given when it has to write such a turn.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from trainctl.data.text.messages import UNTRAINED, Message, Tools, turn
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
"""For a model without a template. It needs no new tokens. The start token goes before it, if there is one."""

_MARK = "Zq7MARKq7Z"
_USER = turn("user", "Hello")
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}
_TOOL = {"name": _MARK, "description": "A tool", "parameters": {"type": "object", "properties": {}, "required": []}}
_TRAINING_DATE = date(2025, 1, 1)  # for templates that print today's date, which would change a run's tokens


class Rendered(NamedTuple):
    """A text, with the start and the stop of each part that is trained."""

    text: str
    spans: list[tuple[int, int]]


def is_default_template(template: Any) -> bool:
    return isinstance(template, str) and template.endswith(DEFAULT_TEMPLATE)


def trained_tokens(backend: Any, texts: Sequence[Rendered]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each text's token ids, and which of them are trained.

    A text is tokenized whole, since tokens may merge where a turn begins. The template has written any start token.
    """
    encodings = backend.encode_batch([rendered.text for rendered in texts], add_special_tokens=False)
    for rendered, encoding in zip(texts, encodings, strict=True):
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        trained = np.zeros(len(starts), dtype=bool)
        for start, stop in rendered.spans:
            trained |= (stops > start) & (starts < stop)
        trained[:1] = False  # nothing predicts the first token
        yield np.array(encoding.ids, dtype=np.int64), trained


class ChatTemplate:
    """The chat template in the description of a tokenizer.

    What the template would drop or refuse, such as tools or a system turn, is written into the text of other turns.

    Attributes:
        end_of_turn: The token that ends an assistant's turn.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        backend = require("tokenizers", "hf").Tokenizer.from_str(description["definition"])
        self._tokenizer = require("transformers", "hf").PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=description["chat_template"], **description["special_tokens"]
        )
        self._added_tokens = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._find_end_of_turn(description["special_tokens"].get("eos_token"))
        with_prompt = self._render([_USER], None, generation_prompt=True)
        bos = description["special_tokens"].get("bos_token") or ""
        self._bos = bos if with_prompt.startswith(bos) else ""
        self._prompt_ending = with_prompt.rpartition(_USER["content"])[2].strip()

        calling = turn("assistant", "") | {"tool_calls": [_CALL]}
        other_call = turn("assistant", "") | {"tool_calls": [_CALL | {"function": {"name": "f", "arguments": {}}}]}
        self._takes_system = self._shows_mark([turn("system", _MARK), _USER])
        self._takes_tools = self._shows_mark([_USER], [{"type": "function", "function": _TOOL}])
        self._takes_calls = self._shows_mark([_USER, calling])
        result = turn("tool", _MARK) | {"name": "f", "tool_call_id": _CALL["id"]}
        self._takes_results = self._shows_mark([_USER, other_call, result])

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """Return the text after which the model writes the assistant's next turn."""
        if self._is_rendered(messages):
            return self._bos + messages[0]["content"].removeprefix(self._bos)
        return self._render(*self._supported(messages, tools), generation_prompt=True, today=date.today())

    def training_texts(self, messages: list[Message], tools: Tools = None, first: int = 0) -> list[Rendered]:
        """Render a dialogue for training, up to the end token of its last trained turn.

        That gives one text, unless the template rewrites earlier turns, as those of reasoning models do. Each turn
        that it would rewrite then ends a text of its own.

        Args:
            messages: The turns.
            tools: What the assistant may call.
            first: The assistant's turns before this index are only context.
        """
        is_rendered = self._is_rendered(messages[:1]) and len(messages) == 2
        count = len(messages)
        messages, tools = self._supported(messages, tools)
        first += len(messages) - count
        texts: list[Rendered] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get(UNTRAINED) or index < max(1, first):
                continue
            if is_rendered:
                prompt = self.prompt(messages[:1])
                reply = message["content"] + self.end_of_turn
            else:
                prompt, reply = self._prompt_and_reply(messages[:index], message, tools)
            spans = texts.pop().spans if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Rendered(prompt + reply, [*spans, (len(prompt), len(prompt) + len(reply))]))
        return texts

    def _prompt_and_reply(self, before: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """Return the prompt for a turn of the assistant's, and the turn's text up to its end token."""
        prompt = self._render(before, tools, generation_prompt=True)
        through = self._render([*before, message], tools, generation_prompt=False)
        if through.startswith(prompt):
            reply = through.removeprefix(prompt)
        else:  # the template writes the turns before this one differently once it is there
            marked = self._render([*before, turn("assistant", _MARK)], tools, generation_prompt=False)
            header = commonprefix([marked.partition(_MARK)[0], through])  # noqa: RUF071  (these are texts)
            reply = through.removeprefix(header if prompt[-1:].isspace() else header.rstrip())
        if reply.endswith(self._after_content):
            return prompt, reply.removesuffix(self._after_content) + self._ending
        reply = reply.rstrip()  # a call of a tool may have an end token of its own
        return prompt, reply if reply.endswith(tuple(self._added_tokens)) else reply + self.end_of_turn

    def _find_end_of_turn(self, end_of_text: str | None) -> None:
        """Take the first special token after a reply. If the template writes none, the end-of-text token is added."""
        text = self._render([_USER, turn("assistant", _MARK)], None, generation_prompt=False)
        _, mark, self._after_content = text.rpartition(_MARK)
        if not mark:
            raise InputError(
                "The chat template does not write the assistant's turns. Name another in data.chat_template."
            )
        found = [token for token in self._added_tokens if token.strip() and token in self._after_content]
        if found:
            self.end_of_turn: str = min(found, key=lambda token: (self._after_content.index(token), -len(token)))
            self._ending = self._after_content.partition(self.end_of_turn)[0] + self.end_of_turn
        elif end_of_text:
            self.end_of_turn = end_of_text
            self._ending = end_of_text
        else:
            raise InputError("Neither the chat template nor the tokenizer has an end token, so no reply could stop.")

    def _is_rendered(self, messages: list[Message]) -> bool:
        """Return whether the dialogue is one prompt that has been through this template already."""
        if len(messages) != 1 or messages[0]["role"] != "user" or not self._prompt_ending:
            return False
        return messages[0]["content"].rstrip().endswith(self._prompt_ending)

    def _shows_mark(self, messages: list[Message], tools: Tools = None) -> bool:
        try:
            return _MARK in self._render(messages, tools, generation_prompt=messages[-1]["role"] != "assistant")
        except InputError:
            return False

    def _supported(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Rewrite a dialogue with only what the template renders."""
        messages = [self._supported_turn(message) for message in messages]
        has_system = bool(messages) and messages[0]["role"] == "system"
        if tools and not self._takes_tools:
            described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = f"{messages.pop(0)['content']}\n\n" if has_system else ""
            messages.insert(0, turn("system", f"{system}You can call these tools:\n{described}"))
            has_system = True
            tools = None
        if has_system and not self._takes_system and len(messages) > 1:
            system = messages.pop(0)["content"]
            messages[0] = messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}
        return messages, tools

    def _supported_turn(self, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "tool" and not self._takes_results:
            return turn("user", f"<tool_response>\n{content}\n</tool_response>")
        if message["role"] != "assistant":
            return message
        if content.rstrip().endswith(self.end_of_turn):  # the template adds it
            message = message | {"content": content.rstrip().removesuffix(self.end_of_turn)}
        if "tool_calls" in message and not self._takes_calls:
            message = dict(message)
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        return message

    def _render(
        self, messages: list[Message], tools: Tools, generation_prompt: bool, today: date = _TRAINING_DATE
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=generation_prompt, tokenize=False, strftime_now=today.strftime
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"The chat template refuses these turns: {str(error).splitlines()[0][:200]}") from None
