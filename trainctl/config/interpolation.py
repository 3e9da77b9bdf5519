"""Resolving `${...}`, while keeping secrets from the environment out of everything that is stored."""

import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainctl.config.groups import Config
from trainctl.core.errors import InputError

_SECRET_NAME = re.compile(r"(?<![A-Z])(\w*KEY|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH)(?![A-Z])")
_REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,[^{}]*)?\}")
_HELD = re.compile(r"\$\{oc\.env:(\w+)\}")
_OPEN, _CLOSE, _LITERAL = "\ue000", "\ue001", "\ue002"  # private-use characters, which OmegaConf passes through


def resolve(config: Config) -> Config:
    """Plain values. A secret stays as `${oc.env:NAME}` until `reveal`, and `???` until a part is checked."""

    def hold(reference: re.Match[str]) -> str:
        secret = _SECRET_NAME.search(reference[1].upper()) and reference[1] in os.environ
        return f"{_OPEN}{reference[1]}{_CLOSE}" if secret else reference[0]

    try:
        held = OmegaConf.create(_map_text(config, lambda text: _REFERENCE.sub(hold, text)))
        resolved = OmegaConf.to_container(held, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"'{error.full_key}': {str(error).splitlines()[0]}") from None
    restored = str.maketrans({_OPEN: "${oc.env:", _CLOSE: "}", _LITERAL: "${"})
    return _map_text(resolved, lambda text: text.translate(restored))


def escape(config: Config) -> Config:
    """A stored config is already resolved, so any `${` left in it is only text."""
    return _map_text(config, lambda text: text.replace("${", _LITERAL))


def secrets_in(text: str) -> list[str]:
    return [name for name in _HELD.findall(text) if _SECRET_NAME.search(name.upper())]


def reveal(text: str) -> str:
    for name in secrets_in(text):
        if name not in os.environ:
            raise InputError(f"The config needs the environment variable {name}, which is not set.")
        text = text.replace(f"${{oc.env:{name}}}", os.environ[name])
    return text


def _map_text(node: Any, function: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_text(value, function) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(value, function) for value in node]
    return function(node) if isinstance(node, str) else node
