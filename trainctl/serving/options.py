"""Where the page listens, who may see it, and how much a visitor may ask for."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from trainctl.config.trust import LOOPBACK
from trainctl.core.schema import PositiveInt, Range
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

PASSWORD = "TRAINCTL_PASSWORD"
"""The password has no key or flag, so it can reach neither a run's folder nor the list of processes."""

MAX_PIXELS = 50_000_000
MAX_CHARACTERS = 20_000
MAX_PROMPT_TOKENS = 1024
AT_ONCE = 4  # requests that the model works on in turns; each reply in progress holds a cache


@dataclass(kw_only=True, eq=False)
class Options:
    host: str = "127.0.0.1"
    port: Annotated[int, Range(0, 65535)] | None = None
    share: bool = False
    require_password: bool = True
    max_queue: PositiveInt = 16
    max_upload_mb: Annotated[float, Range(0, 1000, above=True)] = 20.0
    max_new_tokens: PositiveInt = 256

    def check(self, opt_out: str) -> None:
        """`opt_out` is how the user would say that no password is needed."""
        if (self.share or self.host not in LOOPBACK) and self.require_password and not os.environ.get(PASSWORD):
            what = "A share link" if self.share else f"Listening on '{self.host}'"
            raise InputError(
                f"{what} opens the model to other machines, so it needs a password.\n"
                f"Set the environment variable {PASSWORD}, or add {opt_out} to let anyone in."
            )
        if find_spec("gradio") is None:  # only the page's own process imports it
            require("gradio", "serve")
