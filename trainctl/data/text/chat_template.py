"""Rendering dialogues with a tokenizer's chat template, and finding the assistant's turns in the text.

Templates need not mark those turns. A turn is what a rendering gains when it is added to the prompt before it, and it
is trained after the prompt that the model will be given when it has to write such a turn.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cache
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from trainctl.data.text.messages import REASONING_KEYS, UNTRAINED, Message, Tools, turn
from trainctl.data.text.turn_rewriting import MARK, USER, TurnRewriter
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
"""For a model without a template. It needs no new tokens. The start token goes before it, if there is one."""

_TRAINING_DATE = date(2025, 1, 1)  # for templates that print today's date, which would change a run's tokens
_TODAY = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_THINK_END = "Zq7THINKq7Z"
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")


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

    Attributes:
        end_of_turn: The token that ends an assistant's turn.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        backend = require("tokenizers", "finetune").Tokenizer.from_str(description["definition"])
        self._tokenizer = require("transformers", "finetune").PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=description["chat_template"], **description["special_tokens"]
        )
        self._added_tokens = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._find_end_of_turn(description["special_tokens"].get("eos_token"))
        self._rewriter = TurnRewriter(self._render, self.end_of_turn)
        with_prompt = self._render([USER], None, generation_prompt=True)
        bos = description["special_tokens"].get("bos_token") or ""
        self._bos = bos if with_prompt.startswith(bos) else ""
        self._prompt_ending = with_prompt.rpartition(USER["content"])[2]

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """Return the text after which the model writes the assistant's next turn."""
        if self._is_rendered(messages):
            return self._bos + messages[0]["content"].removeprefix(self._bos)
        return self._render(*self._rewriter.rewrite(messages, tools), generation_prompt=True, today=True)

    def training_texts(self, messages: list[Message], tools: Tools = None) -> list[Rendered]:
        """Render a dialogue for training, up to the end token of its last trained turn.

        That gives one text, unless the template rewrites earlier turns, as those of reasoning models do. Each turn
        that it would rewrite then ends a text of its own.
        """
        if len(messages) == 2 and self._is_rendered(messages[:1]) and _is_trained(messages[1]):
            prompt = self.prompt(messages[:1])
            text = prompt + self._rewriter.without_end(messages[1]["content"]) + self.end_of_turn
            return [Rendered(text, [(len(prompt), len(text))])]
        messages, tools = self._rewriter.rewrite(messages, tools)
        texts: list[Rendered] = []
        for index, message in enumerate(messages):
            if not index or not _is_trained(message):
                continue
            prompt, reply = self._prompt_and_reply(messages[:index], message, tools)
            spans = texts.pop().spans if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Rendered(prompt + reply, [*spans, (len(prompt), len(prompt) + len(reply))]))
        return texts

    def _prompt_and_reply(self, before: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """Return the prompt for a turn of the assistant's, and the turn's text up to its end token."""
        prompt = self._render(before, tools, generation_prompt=True)
        through = self._through(before, message, tools)
        shared = _shared_start(prompt, through)
        if len(prompt) - len(shared) <= len(self._prompt_ending):
            reply = through.removeprefix(shared)
        else:  # the template writes the turns before this one differently once it is there
            marked = self._through(before, turn("assistant", MARK), tools)
            header = _shared_start(marked.partition(MARK)[0], through)
            reply = through.removeprefix(header if prompt[-1:].isspace() else header.rstrip())
            shared = prompt
        if prompt.rstrip().endswith("<think>"):
            reply = _after_think_tag(reply)
        elif any(message.get(key) for key in REASONING_KEYS):
            prompt = shared  # the generation prompt may go on to close the reasoning before it begins
        return prompt, self._up_to_end_token(reply)

    def _through(self, before: list[Message], message: Message, tools: Tools) -> str:
        """Render a dialogue that ends with a reply, whose reasoning is kept even if the template would remove it."""
        if not self._rewriter.drops_reasoning:
            return self._render([*before, message], tools, generation_prompt=False)
        disguised = message | {"content": message["content"].replace("</think>", _THINK_END)}
        return self._render([*before, disguised], tools, generation_prompt=False).replace(_THINK_END, "</think>")

    def _up_to_end_token(self, reply: str) -> str:
        if reply.endswith(self._after_content):
            return reply.removesuffix(self._after_content) + self._ending
        reply = reply.rstrip()  # a call of a tool may have an end token of its own
        return reply if reply.endswith(tuple(self._added_tokens)) else reply + self.end_of_turn

    def _find_end_of_turn(self, end_of_text: str | None) -> None:
        """Take the first special token after a reply. If the template writes none, the end-of-text token is added."""
        text = self._render([USER, turn("assistant", MARK)], None, generation_prompt=False)
        _, mark, self._after_content = text.rpartition(MARK)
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
        ending = self._prompt_ending.strip()
        if len(messages) != 1 or messages[0]["role"] != "user" or not ending:
            return False
        return messages[0]["content"].rstrip().endswith(ending)

    def _render(self, messages: list[Message], tools: Tools, generation_prompt: bool, today: bool = False) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
            return self._tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=template if today else _on_training_date(template),
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error).partition("\n")[0][:200]
            raise InputError(f"The chat template refuses these turns: {reason}") from None


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get(UNTRAINED)


@cache
def _on_training_date(template: str) -> str:
    return _TODAY.sub(lambda call: _TRAINING_DATE.strftime(call[1]), template)


def _shared_start(first: str, second: str) -> str:
    """Return the text that both begin with, which does not stop within a tag where they differ."""
    shared = commonprefix([first, second])  # noqa: RUF071  (these are texts)
    return shared if shared == first else _OPEN_TAG.sub("", shared)


def _after_think_tag(reply: str) -> str:
    """Fit a reply to a prompt that has opened the reasoning: it does not open it again, and it closes it."""
    if reply.lstrip().startswith("<think>"):
        reply = reply.lstrip().removeprefix("<think>").lstrip("\n")
    return reply if "</think>" in reply else f"\n</think>\n\n{reply.lstrip()}"
