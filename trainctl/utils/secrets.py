"""Keeping secrets out of what is stored and shown.

A config holds `${oc.env:NAME}` in place of a secret, until the part that needs it is built. A secret that was typed, or
written in a file, is first moved into a variable of this process that is named after its key. A library's error often
repeats its arguments, so messages are redacted too.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus

OWN_PREFIX = "TRAINCTL_SECRET_"

_SHORTEST = 4  # anything shorter would match in ordinary words and numbers
_SECRET_VARIABLE = re.compile(
    r"(KEY|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|_PWD|(?<![A-Z])(PASS|PAT|CREDS|AUTH(ORIZATION)?))(?![A-Z])"
)
# Narrower, since a config also has a `pad_token`, a `label_key` and `max_tokens`.
_SECRET_KEY = re.compile(
    r"(.*_)?(pass(word|wd|phrase)|pwd|secret|credentials?|authorization|(api|access|secret|private|account|license)_?key)"
    r"|(.*_)?(access|auth|api|bearer|session|refresh|security|sas|bot|secret|hf|hub|huggingface|github|gitlab|wandb"
    r"|slack|db|databricks|kaggle)_?token|token|auth"
)
_NO_SECRET = re.compile(r"[<\[].*[>\]]|true|false|null|none|\?\?\?|", re.IGNORECASE)  # such as the token [CLS]
_IN_TEXT = re.compile(
    r"://[^\s/:@]*:(?P<password>[^\s/]+)@"
    r"|://(?P<user>[\w-]{20,})@"
    r"|(?:^|[?&;\s])(?:[a-z0-9]+[_-])*(?:password|passwd|pwd|secret|token|sig|signature|credential|(?:api|access|account)_?key)"
    r"=(?P<field>[^&;\s]+)"
    r"|(?<![\w/.-])(?P<known>hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{30,})",
    re.IGNORECASE,
)
_references: dict[str, str] = {}


def is_secret_variable(name: str) -> bool:
    """Return whether an environment variable holds a secret, by its name or by credentials in its value."""
    return bool(_SECRET_VARIABLE.search(name.upper())) or bool(_credentials(os.environ.get(name, "")))


def is_secret_key(key: str) -> bool:
    """Return whether a config key's last part names a secret."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key.rpartition(".")[2]).lower()
    return bool(_SECRET_KEY.fullmatch(name))


def conceal(node: Any, key: str = "", replace: bool = True) -> Any:
    """Return a config, or the value of `key`, with a reference to a variable in place of each secret.

    Unless `replace`, a variable that is already set keeps its value.
    """

    def refer(name: str, secret: str) -> str:
        if replace or name not in os.environ:
            os.environ[name] = secret
        remember(name, secret)
        return f"${{oc.env:{name}}}"

    return _substitute(node, key, refer)


def without_secrets(arguments: Iterable[str]) -> list[str]:
    """Return a command line's arguments with `***` in place of each secret."""
    shown = []
    option = ""
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(r"[\w+~@/.-]+", key):
            key = ""
            equals = ""
            value = argument
        # Within braces a value has keys of its own.
        value = re.sub(r"([\w-]+)(\s*:\s*)([^,{}]+)", _hide_field, value) if value.startswith("{") else value
        shown.append(key + equals + _substitute(value, (key or option).lstrip("+-"), lambda name, secret: "***"))
        option = argument if argument.startswith("--") and not equals else ""
    return shown


def remember(name: str, value: str) -> None:
    """Make `redact` hide this value of the environment variable `name`, also in its quoted forms."""
    for secret in (value.strip(), *(value[start:end] for start, end in _credentials(value))):
        if len(secret) >= _SHORTEST:
            raw = secret.encode(errors="surrogateescape")
            spellings = (secret, repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1])
            for spelling in (*spellings, quote(raw), quote(raw, safe=""), quote_plus(raw)):
                _references[spelling] = f"${{oc.env:{name}}}"


def redact(text: str) -> str:
    """Return `text` with `${oc.env:NAME}` in place of each secret."""
    if not _references:
        return text
    # A reference matches as itself, so that doing this twice changes nothing more.
    longest_first = sorted({*_references, *_references.values()}, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda match: _references.get(match[0], match[0]), text)


def _substitute(node: Any, key: str, stand_in: Callable[[str, str], str]) -> Any:
    """Replace each secret by what `stand_in` makes of its variable's name and of the secret."""
    if isinstance(node, dict):
        return {name: _substitute(value, f"{key}.{name}".lstrip("."), stand_in) for name, value in node.items()}
    if isinstance(node, list):
        return [_substitute(value, f"{key}.{index}", stand_in) for index, value in enumerate(node)]
    if not isinstance(node, str | int) or isinstance(node, bool):
        return node
    text = str(node)
    variable = OWN_PREFIX + re.sub(r"[^A-Za-z0-9]", "_", key).upper()
    if is_secret_key(key) and _may_be_secret(text, key):
        return stand_in(variable, text)
    spans = _credentials(text)
    for number, (start, end) in reversed(list(enumerate(spans))):
        name = f"{variable}_{number + 1}" if number else variable
        text = text[:start] + stand_in(name, text[start:end]) + text[end:]
    return text if spans else node


def _may_be_secret(text: str, key: str) -> bool:
    """Return whether the value of a secret key could be a secret.

    A reference is not, nor is the path of a file that holds one. A `token` of a few letters is a tokenizer's.
    """
    if "${" in text or _NO_SECRET.fullmatch(text) or ("/" in text and os.path.exists(os.path.expanduser(text))):  # noqa: PTH110, PTH111
        return False
    return len(text) > 6 or not key.lower().endswith(("token", "auth"))


def _credentials(text: str) -> list[tuple[int, int]]:
    """Return the spans where a URL or a connection string has a password, a token or a signature."""
    spans = [match.span(match.lastgroup or 0) for match in _IN_TEXT.finditer(text[:10_000])]
    return [(start, end) for start, end in spans if "${" not in text[start:end] and text[start:end] != "***"]


def _hide_field(match: re.Match[str]) -> str:
    return match[1] + match[2] + _substitute(match[3], match[1], lambda name, secret: "***")
