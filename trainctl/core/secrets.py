"""Keeping the secrets that a config has read out of messages. A library's error often repeats its arguments."""

import json
import re
from urllib.parse import quote, quote_plus

_SHORTEST = 4  # anything shorter would match in ordinary words and numbers
_references: dict[str, str] = {}


def remember(name: str, value: str) -> None:
    """From now on, `redact` hides this value of the environment variable `name`, also where it has been quoted."""
    if len(value := value.strip()) >= _SHORTEST:
        raw = value.encode(errors="surrogateescape")
        spellings = (value, repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1])
        for spelling in (*spellings, quote(raw), quote(raw, safe=""), quote_plus(raw)):
            _references[spelling] = f"${{oc.env:{name}}}"


def redact(text: str) -> str:
    """`text` with `${oc.env:NAME}` in place of each secret."""
    if not _references:
        return text
    # A reference matches as itself, so that doing this twice changes nothing more.
    found = sorted({*_references, *_references.values()}, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, found)), lambda match: _references.get(match[0], match[0]), text)
