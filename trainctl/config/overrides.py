"""The `key=value` arguments of a command, in Hydra's syntax but forgiving about paths."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trainctl.config.groups import TEXT_KEYS
from trainctl.utils import secrets
from trainctl.utils.errors import InputError

_FORM = re.compile(r"(\+\+|\+|~)?([\w$@/.-]+)(?:=(.*))?", re.DOTALL)
_QUOTED = re.compile(r"""'([^'\\]|\\.)*'|"([^"\\]|\\.)*\"""", re.DOTALL)
_BRACES = r"""\{(?:\d+\.\.\d+|[^][{}:,'"]*,[^][{}:'"]*)\}"""  # as a shell expands them: {000..127} or {a,b}
_ITEM_WITH_BRACES = re.compile(
    rf"""{_QUOTED.pattern}|(?P<start>[\[{{,]\s*(?:\w+:(?!//)\s*)?)(?P<item>(?:[^][{{}},'"]*{_BRACES})+[^][{{}},'"]+)"""
)
_PLAIN_TAGS = re.compile(r"""\[(?P<listed>[^][{}'"]+)\]|(?P<single>[^][{}'",()]+)""")


@dataclass(frozen=True)
class Override:
    """One parsed `key=value` argument."""

    prefix: str  # "", "+", "++" or "~"
    key: str
    value: Any
    text: str  # as typed


def parse(text: str) -> Override:
    """Parse an override that gives one value to one key. A sweep has to be expanded first."""
    prefix, key, raw = split(text)
    if raw is None:
        return Override(prefix, key, None, text)
    parsed = parse_value(raw)
    if parsed is not None and parsed.is_sweep_override():
        raise InputError(
            f"'{text}' gives several values. Add -m to sweep over them, write a list as '{key}=[{raw}]', or quote one "
            f"value: \"{key}='{raw}'\"."
        )
    value = raw if parsed is None else parsed.value()
    if key.rpartition(".")[2] in TEXT_KEYS and isinstance(value, int | float):
        value = raw
    return Override(prefix, key, value, text)


def concealed(text: str) -> str:
    """Return an override with a reference in place of any secret, for a record that keeps it as text."""
    prefix, key, raw = split(text)
    if raw is None or secrets.without_secrets([text]) == [text]:
        return text
    parsed = parse_value(raw)
    if parsed is not None and parsed.is_sweep_override():
        raise InputError(f"'{key}' holds a secret, which cannot be swept. Sweep over variables: ${{oc.env:NAME}}.")
    return f"{prefix}{key}={_format_value(secrets.conceal(parse(text).value, key))}"


def _format_value(value: Any) -> str:
    """Return a value in the syntax of an override."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_format_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_value, value)) + "]"
    return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)


def split(text: str) -> tuple[str, str, str | None]:
    """Return an override's prefix, its key, and its value in Hydra's syntax."""
    form = _FORM.fullmatch(text)
    if form is None or (form[3] is None and form[1] != "~"):
        raise InputError(f"'{text}' is not of the form key=value. A value with spaces needs quotes.")
    return form[1] or "", form[2], _quoted_labels(form[2], form[3])


def _quoted_labels(key: str, raw: str | None) -> str | None:
    """Quote a note and each tag, so that a comma in the one starts no sweep, and `1.10` in the other stays text."""
    if raw is None or key not in ("note", "tags"):
        return raw
    if key == "note":
        return raw if raw == "null" or _QUOTED.fullmatch(raw) else _format_value(raw)
    if raw in ("null", ""):
        return "[]"
    if plain := _PLAIN_TAGS.fullmatch(raw):
        tags = (plain["listed"] or plain["single"]).split(",")
        return _format_value([tag.strip() for tag in tags])
    return raw


def parse_value(raw: str) -> Any:
    """Parse a value with Hydra's grammar.

    Return None for one that can only be text, such as a path with `=`, `~` or Chinese in it.
    """
    if ("," in raw or "\\" in raw) and "/" in raw and _is_existing_path(raw):
        return None
    try:
        return OverridesParser.create().parse_overrides([f"key={raw}"])[0]
    except HydraException:
        if raw.startswith(("[", "{")) and raw.endswith(("]", "}")):
            quoted = _ITEM_WITH_BRACES.sub(_quote_item, raw)
            return _parse_with_quoted_items(raw) if quoted == raw else parse_value(quoted)
        if raw.startswith(("[", "{")) and "/" not in raw and not re.match(_BRACES, raw):
            raise InputError(f"'{raw}' has no closing bracket. Quote the whole argument, as in 'key=[a,b]'.") from None
        return None


def _quote_item(match: re.Match[str]) -> str:
    """Quote an item such as `train-{000..127}.tar`, whose braces Hydra would take for a mapping's."""
    return f"{match['start']}'{match['item'].strip()}'" if match["item"] else match[0]


def _parse_with_quoted_items(raw: str) -> Any:
    """Parse a list or a mapping, after quoting the items that Hydra's grammar refuses."""

    def quote(item: re.Match[str]) -> str:
        text = item[0].strip()
        return f"'{text}'" if re.search(r"[^\x00-\x7f]|[~=#()]", text) and not re.search("['\"]", text) else item[0]

    try:
        return OverridesParser.create().parse_overrides(["key=" + re.sub(r"[^\[\]{},:]+", quote, raw)])[0]
    except HydraException:
        raise InputError(f"Cannot read '{raw}'. A list is written [a,b], and a mapping {{a:1,b:2}}.") from None


def _is_existing_path(raw: str) -> bool:
    try:
        return Path(raw).expanduser().exists()
    except (OSError, RuntimeError):
        return False
