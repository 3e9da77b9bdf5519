"""The turns of a dialogue, from the forms that files give them in to the one that chat templates take."""

import ast
import json
import re
from typing import Any

from trainctl.utils.errors import InputError

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `REASONING` and the keys in `_PASSED_ON`."""
Tools = list[dict[str, Any]] | None

UNTRAINED = "untrained"
"""A key that marks an assistant's turn as context only."""
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
"""The names that files and templates have for what the assistant thinks before it replies."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id")
_WEIGHT_KEYS = ("weight", "loss_weight", "train")
_PRINTED_OBJECT = re.compile(r"""\[?\s*\{\s*["']""")
_PRINTED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_PRINTED_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""", re.IGNORECASE)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def text_of(value: Any, name: str) -> str:
    """Return a cell as text. Null is the empty text, and `name` says what the cell is in an error."""
    if value is None or value != value:
        return ""
    if not isinstance(value, str | int | float):
        raise InputError(f"{name} must be a text, not a {type(value).__name__}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def structured(value: Any, name: str) -> Any:
    """Return a list or an object, which a cell of a CSV file holds as JSON or as pandas has printed it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value)
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
    raise InputError(f"{name} must be a list or an object, as in JSON, but is the text {value[:40]!r}")


def holds_turns(value: Any) -> bool:
    """Return whether a cell is meant as turns. A text that is other JSON, as a reply may well be, is not."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    return bool(_PRINTED_OBJECT.match(value) and _PRINTED_ROLE.search(value) and _PRINTED_CONTENT.search(value))


def read_messages(value: Any, name: str) -> list[Message]:
    """Read one turn or a list of them, with `role` and `content` or with ShareGPT's `from` and `value`."""
    turns = structured(value, f"'{name}'")
    if isinstance(turns, dict):
        turns = [turns]
    if not isinstance(turns, list):
        raise InputError(f"'{name}' must be a list of turns")
    return [_read_message(item, f"turn {number} of '{name}'") for number, item in enumerate(turns, start=1)]


def read_tools(value: Any) -> Tools:
    """Read the descriptions of the tools that the assistant may call, into OpenAI's form."""
    tools = structured(value, "'tools'") if value else None
    if not tools:
        return None
    tools = [structured(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError("each of 'tools' must be an object with a name")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _read_message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise InputError(f'{name} must be an object, such as {{"role": "user", "content": "Hi"}}')
    fields = {str(key).lower(): value for key, value in item.items()}
    speaker = str(fields.get("role") or fields.get("from") or "").strip().lower().replace("-", "_")
    if speaker not in _ROLES:
        found = f"the role {speaker!r}" if speaker else "no 'role'"
        raise InputError(f"{name} has {found}. The roles are system, user, assistant and tool")
    calls = fields.get("tool_calls") or fields.get("function_call")
    if not calls and not fields.keys() & {"content", "value"}:
        raise InputError(f"{name} has no 'content'")
    content = fields.get("content", fields.get("value"))
    if speaker in ("function_call", "tool_call"):
        calls = content
        content = None
    elif _ROLES[speaker] == "tool" and isinstance(content, list | dict) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)

    message = turn(_ROLES[speaker], _content(content, name))
    message |= {key: text_of(fields[key], f"'{key}' in {name}") for key in _PASSED_ON if fields.get(key)}
    reasoning = next(filter(None, map(fields.get, REASONING_KEYS)), None)
    if reasoning:
        message[REASONING] = text_of(reasoning, f"the reasoning in {name}")
    if calls:
        message["tool_calls"] = _tool_calls(calls, name)
    weights = [fields[key] for key in _WEIGHT_KEYS if fields.get(key) is not None]
    if message["role"] == "assistant" and weights:
        if weights[0] not in (0, 1):
            raise InputError(f"{name} has the weight {weights[0]!r}. A turn is trained or not, by 1 or 0")
        if not weights[0]:
            message[UNTRAINED] = True
    return message


def _is_parts(content: Any) -> bool:
    """Return whether a tool's result is a list of typed parts, as opposed to data."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _content(content: Any, name: str) -> str:
    """Return a turn's text, which may come as a list of typed parts."""
    if not isinstance(content, list):
        return text_of(content, f"the content of {name}")
    texts = []
    for part in content:
        if isinstance(part, dict):
            if part.get("type", "text") != "text":
                raise InputError(f"{name} has a part of type {part['type']!r}, and only text can be trained on")
            if not part.keys() & {"text", "value", "content"}:
                raise InputError(f"{name} has a part with no 'text'")
            part = part.get("text") or part.get("value") or part.get("content")
        texts.append(text_of(part, f"a part of {name}"))
    return "".join(texts)


def _tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    """Return calls in OpenAI's form, but with their arguments as objects, which is what templates take."""
    calls = structured(value, f"the call in {name}")
    result = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"the call in {name} has no 'name'")
        arguments = structured(function.get("arguments") or {}, f"the arguments in {name}")
        identity = {"id": call["id"]} if call.get("id") else {}
        result.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return result
