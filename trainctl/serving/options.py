"""The server's settings and fixed limits."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from trainctl.config.trust import LOOPBACK
from trainctl.core.schema import PositiveInt, Range
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

PASSWORD_VARIABLE = "TRAINCTL_PASSWORD"
"""The password has no key or flag, so it can reach neither a run's folder nor the list of processes."""

MAX_PIXELS = 50_000_000
MAX_CHARACTERS = 20_000
MAX_PROMPT_TOKENS = 1024
MAX_CHAT_TOKENS = 4096  # of the prompt that a chat's turns give
MAX_EXCHANGES = 100  # of a chat's earlier messages, each with its reply
MAX_ACTIVE_REQUESTS = 4  # the model runs them round-robin, and each generation in progress holds a cache


@dataclass(kw_only=True, eq=False)
class ServerOptions:
    """Where the server listens, who may use it, and the limits on requests. `Serve` describes the fields."""

    host: str = "127.0.0.1"
    port: Annotated[int, Range(0, 65535)] | None = None
    share: bool = False
    require_password: bool = True
    max_queue: PositiveInt = 16
    max_upload_mb: Annotated[float, Range(0, 1000, above=True)] = 20.0
    max_new_tokens: PositiveInt = 256

    def check(self, opt_out: str) -> None:
        """Raise `InputError` if a password is needed and not set, or Gradio is not installed.

        Args:
            opt_out: The flag or key that allows serving without a password, for the error message.
        """
        exposed = self.share or self.host not in LOOPBACK
        if exposed and self.require_password and not os.environ.get(PASSWORD_VARIABLE):
            cause = "A share link" if self.share else f"Listening on '{self.host}'"
            raise InputError(
                f"{cause} opens the model to other machines, so it needs a password.\n"
                f"Set the environment variable {PASSWORD_VARIABLE}, or add {opt_out} to let anyone in."
            )
        if find_spec("gradio") is None:  # only the server process imports it
            require("gradio", "deploy")
