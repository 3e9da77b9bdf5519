"""Resolving `${...}`, while keeping secrets from the environment out of everything that is stored."""

import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from trainctl.config.groups import Config
from trainctl.core import secrets
from trainctl.core.errors import InputError

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|_PWD|(?<![A-Z])(PASS|PAT|CREDS|AUTH(ORIZATION)?))(?![A-Z])"
)
_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:")
_HELD = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
_RESOLVER = "trainctl.held_env"
_OPEN, _CLOSE, _LITERAL = "\ue000", "\ue001", "\ue002"  # private-use characters, which OmegaConf passes through


def resolve(config: Config) -> Config:
    """Plain values. A secret stays as `${oc.env:NAME}` until `reveal`, and `???` until a part is checked."""
    # A resolver sees the variable's name however it was written: quoted, with a default, or itself interpolated.
    OmegaConf.register_new_resolver(_RESOLVER, _hold, replace=True)
    try:
        held = OmegaConf.create(_map_text(config, lambda text: _REFERENCE.sub(f"${{{_RESOLVER}:", text)))
        resolved = OmegaConf.to_container(held, resolve=True)
    except OmegaConfBaseException as error:
        why = str(error).splitlines()[0].replace(_RESOLVER, "oc.env")
        if _OPEN in why:
            why = "a secret is read only when its part is built, so another resolver cannot use it."
        raise InputError(f"'{error.full_key}': {why}") from None
    restored = str.maketrans({_OPEN: "${oc.env:", _CLOSE: "}", _LITERAL: "${"})
    return _map_text(resolved, lambda text: text.replace(f"${{{_RESOLVER}:", "${oc.env:").translate(restored))


def _hold(name: str, *default: Any) -> str | None:
    if name in os.environ and secrets_in(f"${{oc.env:{name}}}"):
        return f"{_OPEN}{name}{_CLOSE}"
    return oc.env(name, *default)


def escape(config: Config) -> Config:
    """A stored config is already resolved, so any `${` left in it is only text."""
    return _map_text(config, lambda text: text.replace("${", _LITERAL))


def secrets_in(text: str) -> list[str]:
    return [name for name in _HELD.findall(text) if _SECRET_NAME.search(name.upper())]


def reveal(text: str) -> str:
    for name in secrets_in(text):
        if name not in os.environ:
            raise InputError(f"The config needs the environment variable {name}, which is not set.")
        secrets.remember(name, os.environ[name])
        text = text.replace(f"${{oc.env:{name}}}", os.environ[name])
    return text


def _map_text(node: Any, function: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_text(value, function) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(value, function) for value in node]
    return function(node) if isinstance(node, str) else node
