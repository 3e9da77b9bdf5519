"""Resolving `${...}`, while keeping secrets from the environment out of everything that is stored."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from trainctl.config.expansion import check_expansion
from trainctl.config.groups import Config
from trainctl.utils import secrets
from trainctl.utils.errors import InputError

_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:")
_PASSWORD_REFERENCE = re.compile(r"(?<=:)\$\{\s*oc\.env\s*:(?=[^{}]*\}@)")
_SECRET_REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
_RESOLVER = "trainctl.held_env"
_SECRET_RESOLVER = "trainctl.held_secret"
# Placeholders for `${oc.env:`, its `}` and a literal `${`: private-use characters, which OmegaConf passes through.
_OPEN = "\ue000"
_CLOSE = "\ue001"
_LITERAL = "\ue002"


def resolve(config: Config) -> Config:
    """Return the config with its interpolations resolved.

    A secret stays as `${oc.env:NAME}` until `reveal`, and `???` stays until its part is checked.
    """
    check_expansion(config)
    # A resolver sees the variable's name however it was written: quoted, with a default, or itself interpolated.
    OmegaConf.register_new_resolver(_RESOLVER, _read_variable, replace=True)
    OmegaConf.register_new_resolver(_SECRET_RESOLVER, partial(_read_variable, secret=True), replace=True)
    try:
        unresolved = OmegaConf.create(_with_own_resolvers(config))
        resolved = OmegaConf.to_container(unresolved, resolve=True)
    except OmegaConfBaseException as error:
        why = str(error).splitlines()[0].replace(_RESOLVER, "oc.env").replace(_SECRET_RESOLVER, "oc.env")
        if _OPEN in why:
            why = "a secret is read only when its part is built, so another resolver cannot use it."
        raise InputError(f"'{error.full_key}': {why}") from None
    placeholders = str.maketrans({_OPEN: "${oc.env:", _CLOSE: "}", _LITERAL: "${"})
    own_resolvers = re.compile(rf"\$\{{({re.escape(_RESOLVER)}|{re.escape(_SECRET_RESOLVER)}):")
    return _map_text(resolved, lambda text: own_resolvers.sub("${oc.env:", text).translate(placeholders))


def _with_own_resolvers(node: Any, key: str = "") -> Any:
    """Return `node` with `oc.env` replaced by the resolvers that keep secrets unread.

    Any variable is a secret where it gives the value of a key such as `token`, or the password of a URL.
    """
    if isinstance(node, dict):
        return {name: _with_own_resolvers(value, str(name)) for name, value in node.items()}
    if isinstance(node, list):
        return [_with_own_resolvers(value) for value in node]
    if not isinstance(node, str):
        return node
    if secrets.is_secret_key(key):
        return _REFERENCE.sub(f"${{{_SECRET_RESOLVER}:", node)
    return _REFERENCE.sub(f"${{{_RESOLVER}:", _PASSWORD_REFERENCE.sub(f"${{{_SECRET_RESOLVER}:", node))


def _read_variable(name: str, *default: Any, secret: bool = False) -> str | None:
    """Return an environment variable's value, or a placeholder if it is a secret."""
    if name in os.environ and (secret or secrets.is_secret_variable(name)):
        return f"{_OPEN}{name}{_CLOSE}"
    return oc.env(name, *default)


def escape(config: Config) -> Config:
    """Protect any `${` in a stored config from `resolve`. It is already resolved, so that is only text."""
    return _map_text(config, lambda text: text.replace("${", _LITERAL))


def secrets_in(text: str) -> list[str]:
    """Return the environment variables that a resolved value still refers to."""
    return _SECRET_REFERENCE.findall(text)


def reveal(text: str) -> str:
    """Return `text` with its secrets read from the environment, and register them for redaction."""
    for name in secrets_in(text):
        if name not in os.environ and name.startswith(secrets.OWN_PREFIX):
            raise InputError(
                f"The run did not store a secret that it was given. Type its key again, or set the variable {name}."
            )
        if name not in os.environ:
            raise InputError(f"The config needs the environment variable {name}, which is not set.")
        secrets.remember(name, os.environ[name])
        text = text.replace(f"${{oc.env:{name}}}", os.environ[name])
    return text


def _map_text(node: Any, function: Callable[[str], str]) -> Any:
    """Return a copy of `node` with `function` applied to every string value."""
    if isinstance(node, dict):
        return {key: _map_text(value, function) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(value, function) for value in node]
    return function(node) if isinstance(node, str) else node
