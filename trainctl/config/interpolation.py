"""Resolving `${...}`, while keeping secrets from the environment out of everything that is stored."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from trainctl.config.expansion import refuse_vast_expansion
from trainctl.config.groups import Config
from trainctl.utils import secrets
from trainctl.utils.errors import InputError

_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:")
_PASSWORD_REFERENCE = re.compile(r"(?<=:)\$\{\s*oc\.env\s*:(?=[^{}]*\}@)")
_HELD = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
_RESOLVER = "trainctl.held_env"
_SECRET_RESOLVER = "trainctl.held_secret"
_OPEN, _CLOSE, _LITERAL = "\ue000", "\ue001", "\ue002"  # private-use characters, which OmegaConf passes through


def resolve(config: Config) -> Config:
    """Plain values. A secret stays as `${oc.env:NAME}` until `reveal`, and `???` until a part is checked."""
    refuse_vast_expansion(config)
    # A resolver sees the variable's name however it was written: quoted, with a default, or itself interpolated.
    OmegaConf.register_new_resolver(_RESOLVER, _hold, replace=True)
    OmegaConf.register_new_resolver(_SECRET_RESOLVER, partial(_hold, secret=True), replace=True)
    try:
        held = OmegaConf.create(_with_own_resolvers(config))
        resolved = OmegaConf.to_container(held, resolve=True)
    except OmegaConfBaseException as error:
        why = str(error).splitlines()[0].replace(_RESOLVER, "oc.env").replace(_SECRET_RESOLVER, "oc.env")
        if _OPEN in why:
            why = "a secret is read only when its part is built, so another resolver cannot use it."
        raise InputError(f"'{error.full_key}': {why}") from None
    restored = str.maketrans({_OPEN: "${oc.env:", _CLOSE: "}", _LITERAL: "${"})
    own = re.compile(rf"\$\{{({re.escape(_RESOLVER)}|{re.escape(_SECRET_RESOLVER)}):")
    return _map_text(resolved, lambda text: own.sub("${oc.env:", text).translate(restored))


def _with_own_resolvers(node: Any, key: str = "") -> Any:
    """Any variable is a secret where it gives the value of a key such as `token`, or the password of a URL."""
    if isinstance(node, dict):
        return {name: _with_own_resolvers(value, str(name)) for name, value in node.items()}
    if isinstance(node, list):
        return [_with_own_resolvers(value) for value in node]
    if not isinstance(node, str):
        return node
    if secrets.is_secret_key(key):
        return _REFERENCE.sub(f"${{{_SECRET_RESOLVER}:", node)
    return _REFERENCE.sub(f"${{{_RESOLVER}:", _PASSWORD_REFERENCE.sub(f"${{{_SECRET_RESOLVER}:", node))


def _hold(name: str, *default: Any, secret: bool = False) -> str | None:
    if name in os.environ and (secret or secrets.is_secret_variable(name)):
        return f"{_OPEN}{name}{_CLOSE}"
    return oc.env(name, *default)


def escape(config: Config) -> Config:
    """A stored config is already resolved, so any `${` left in it is only text."""
    return _map_text(config, lambda text: text.replace("${", _LITERAL))


def secrets_in(text: str) -> list[str]:
    """The variables that a resolved value still refers to."""
    return _HELD.findall(text)


def reveal(text: str) -> str:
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
    if isinstance(node, dict):
        return {key: _map_text(value, function) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(value, function) for value in node]
    return function(node) if isinstance(node, str) else node
